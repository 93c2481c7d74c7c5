"""What a call writes overlaps nothing that it reads, and autograd learns of it."""

import pytest
import torch

import turnout
from ops.attention_cases import ATTENTION, MLA, SPARSE_MLA, IndexerCase
from ops.attention_harness import output_shape
from ops.cases import Case
from ops.harness import inside_poison


def _bytes(size, device):
    return torch.zeros(size, dtype=torch.uint8, device=device)


def _moved_into(memory, tensor):
    """The same values, at the start of `memory`."""
    inside = memory.view(-1).view(torch.uint8)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
    return inside.copy_(tensor)


@pytest.mark.parametrize("shift", [1, -1])
def test_an_out_that_straddles_x(device, shift):
    problem = Case().build(device)
    rows = torch.cat((problem.x, problem.x[:1]))
    x, out = (rows[:-1], rows[1:])[::shift]
    with pytest.raises(ValueError, match="out overlaps x in part"):
        turnout.moe(*problem._replace(x=x), out=out)


def test_an_out_between_the_rows_of_x(target):
    problem = Case().build(target.device)
    expected = target.check(problem)
    x, both = inside_poison(problem.x, 0, 160)
    assert torch.equal(turnout.moe(*problem._replace(x=x), out=both[:, 160:], kernel=target.kernel), expected)


def test_an_out_between_rows_that_lie_farther_apart(auto):
    problem = Case().build(auto.device)
    tokens = len(problem.x)
    rows = problem.x.repeat_interleave(4, 0)
    out = turnout.moe(*problem._replace(x=rows[::4]), out=rows[1 : 2 * tokens : 2])
    assert torch.equal(out, auto.check(problem))


@pytest.mark.parametrize("written", ["out", "workspace"])
@pytest.mark.parametrize(
    "name", ["ids", "gates", "logits", "bias", "down_bias", "expert_map", "a tensor of gate_up"]
)
def test_a_layer_that_would_write_over_what_it_reads(device, name, written):
    x, experts, ids, gates = problem = Case().build(device)
    outputs = {
        "out": torch.zeros_like(x),
        "workspace": _bytes(turnout.explain(experts, 19, 2).workspace_bytes, device),
    }
    given = {
        "ids": ids,
        "gates": gates,
        "logits": x[:, :4].float(),
        "bias": gates[:4, 0],
        "down_bias": experts.down_bias,
        "expert_map": torch.arange(4, dtype=torch.int32, device=device),
        "a tensor of gate_up": experts.gate_up.scales[:, :1],
    }
    given[name] = _moved_into(outputs[written], given[name])
    experts = problem.with_experts(
        gate_up=turnout.Weight.mxfp4(
            experts.gate_up.values, given["a tensor of gate_up"].expand(-1, 384, -1)
        ),
        down_bias=given["down_bias"],
        expert_map=given["expert_map"],
    ).experts
    if name in ("logits", "bias"):
        call = lambda: turnout.moe_from_logits(x, experts, given["logits"], 2, bias=given["bias"], **outputs)  # noqa: E731
    else:
        call = lambda: turnout.moe(x, experts, given["ids"], given["gates"], **outputs)  # noqa: E731
    with pytest.raises(ValueError, match=f"{written} overlaps {name}"):
        call()


def test_a_router_that_would_write_over_what_it_reads(device):
    logits, bias = torch.randn(9, 8, device=device), torch.zeros(18, device=device)
    ids, gates = turnout.route(logits, 2)
    for out, message in (
        ((ids, logits.view(-1)[8:26].view(9, 2)), "gates overlaps logits"),
        ((ids, bias.view(9, 2)), "gates overlaps bias"),
        ((gates.view(torch.int32), gates), "ids overlaps gates"),
    ):
        with pytest.raises(ValueError, match=message):
            turnout.route(logits, 2, bias=bias[:8], out=out)


@pytest.mark.parametrize(
    ("case", "name"),
    [(ATTENTION, "k_scale"), (ATTENTION, "v_scale"), (MLA, "cache_scale"), (SPARSE_MLA, "cache_scale")],
)
def test_attention_that_would_write_over_a_scale(device, case, name):
    call = case.but(requests="short", format="e4m3").build(device)
    out = call["q"].new_zeros(output_shape(call))
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        getattr(turnout, case.operation)(**call | {name: _moved_into(out, call[name])}, out=out)


def test_an_out_that_is_filled_by_a_copy_and_overlaps_lse(device):
    call = ATTENTION.but(requests="short").build(device)
    part = turnout.attention(**call, return_lse=True)
    out, memory = inside_poison(part[0], 1, 3)
    lse = _moved_into(memory, part[1])
    with pytest.raises(ValueError, match="out overlaps lse"):
        turnout.attention(**call, out=(out, lse), return_lse=True)
    with pytest.raises(ValueError, match="out overlaps lse"):
        turnout.merge_attention(part, part, out=(out, lse))


def test_a_cache_write_that_would_write_over_its_scale(device):
    caches = torch.zeros(2, 1, 4, 1, 32, dtype=torch.float8_e4m3fn, device=device)
    rows, slots = torch.ones(2, 1, 32, dtype=torch.bfloat16, device=device), torch.arange(2, device=device)
    scale = _moved_into(caches, torch.ones(1, device=device))
    with pytest.raises(ValueError, match="k_cache overlaps v_scale"):
        turnout.write_kv_cache(rows, rows, *caches, slots, v_scale=scale)
    with pytest.raises(ValueError, match="cache overlaps cache_scale"):
        turnout.write_mla_cache(*rows[:, 0].split(16, 1), caches[0, :, :, 0], slots, cache_scale=scale)


def _writes(device):
    """Each operation's call, and the tensors that it writes."""
    x, experts, ids, gates = Case().build(device)
    workspace = _bytes(1 << 24, device)
    yield lambda: turnout.moe(x, experts, ids, gates, out=x, workspace=workspace), x, workspace
    yield (
        lambda: turnout.moe_from_logits(x, experts, x[:, :4].clone(), 2, out=x, workspace=workspace),
        x,
        workspace,
    )
    yield lambda: turnout.route(x, 2, out=(ids, gates)), ids, gates
    call = ATTENTION.but(requests="short").build(device)
    part = turnout.attention(**call, return_lse=True)
    yield lambda: turnout.attention(**call, out=part, workspace=workspace, return_lse=True), *part, workspace
    yield lambda: turnout.merge_attention(part, part, out=part), *part
    caches, slots = [call[name].clone() for name in ("k_cache", "v_cache")], ids[:1, 0]
    rows = torch.ones(1, 2, 64, dtype=torch.bfloat16, device=device)
    yield lambda: turnout.write_kv_cache(rows, rows, *caches, slots), *caches
    yield lambda: turnout.write_mla_cache(rows[:, 0], rows[:, 1], caches[0].flatten(2), slots), caches[0]
    index = IndexerCase("short", key_dtype="e4m3").build(device)
    keys, scales = index["cache"].clone(), index["scales"].clone()
    yield lambda: turnout.write_index_cache(rows.flatten(1), keys, slots, scales=scales), keys, scales
    scores, chosen = turnout.index_scores(**index), turnout.index_top_k(**index, top_k=4)
    yield lambda: turnout.index_scores(**index, out=scores), scores
    yield lambda: turnout.index_top_k(**index, top_k=4, out=chosen, workspace=workspace), chosen, workspace


def test_every_write_moves_the_version_counter(device):
    for number, (call, *written) in enumerate(_writes(device)):
        before = [each._version for each in written]
        call()
        assert all(each._version > version for each, version in zip(written, before, strict=True)), number


def test_a_saved_x_that_is_overwritten_gives_no_gradient(device):
    problem = Case().build(device)
    weight = torch.ones_like(problem.x, requires_grad=True)
    loss = (weight * problem.x).sum()
    turnout.moe(*problem, out=problem.x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_gradient_reaches_what_out_held_before(device):
    problem = Case().build(device)
    leaf = problem.x.clone().requires_grad_()
    x = leaf + 0
    out = turnout.moe(*problem._replace(x=x), out=x)
    assert torch.equal(out, turnout.moe(*problem))
    (out.sum() + leaf.sum()).backward()
    assert (leaf.grad == 1).all()


@pytest.mark.parametrize(
    "part", [lambda y: y[1:].flatten(0, 1), lambda y: y.unbind()[1]], ids=["view", "unbind"]
)
def test_a_view_of_a_tensor_with_history_under_no_grad(device, part):
    problem = Case().build(device)
    both = torch.stack((problem.x, problem.x)).requires_grad_() + 0
    with torch.no_grad():
        x = part(both)
        assert torch.equal(turnout.moe(*problem._replace(x=x), out=x), turnout.moe(*problem))


def test_a_cache_write_leaves_the_other_slots_their_gradient(device):
    leaf = torch.ones(1, 8, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    cache = leaf + 0
    turnout.write_mla_cache(*leaf.detach()[0, :1].split(16, 1), cache, torch.tensor([5], device=device))
    cache[0, 0].sum().backward()
    assert (leaf.grad[0, 0] == 1).all()


def test_inference_tensors_have_no_counter_to_move(device):
    with torch.inference_mode():
        problem = Case().build(device)
        expected = turnout.moe(*problem)
    assert torch.equal(turnout.moe(*problem, out=problem.x), expected)
