"""Scratch, addresses and strides. Every run here is in guarded, poisoned memory of the planned size."""

import pytest
import torch

import oracle
import turnout
from ops.cases import FORMATS, Case, Draw, Problem, solved
from ops.harness import POISON, Target, assert_accurate, inside_poison, same_bits
from turnout import Weight

FEW_SLOTS = [(1, 8, 256), (2, 8, 256), (4, 8, 256), (16, 8, 256), (1, 4, 64), (3, 6, 128)]


@pytest.mark.sanitize
@pytest.mark.parametrize(("format", "activation"), [("mxfp4", "silu"), ("dense", "gelu")])
@pytest.mark.parametrize(("tokens", "top_k", "experts"), FEW_SLOTS)
def test_few_slots_among_many_experts(target, tokens, top_k, experts, format, activation):
    """Too little work to fill a GPU, so the decode kernel splits K."""
    sizes = {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": 512, "intermediate": 64}
    target.check_case(Case(format, **sizes, activation=activation))


def _with_counts(format, counts, device):
    problem = Case(
        format, tokens=sum(counts), experts=len(counts), top_k=1, hidden=96, intermediate=160
    ).build(device)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    shuffled = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    return problem._replace(ids=shuffled[:, None].to(device))


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["dense", "mxfp4"])
@pytest.mark.parametrize(
    "counts",
    [(9, 0, 1), (0, 9, 8), (1, 0, 127), (8, 0, 129), (0, 0, 300), (300, 0, 0), (0, 1, 8, 9, 127, 0, 300, 0)],
    ids=str,
)
def test_tokens_per_expert(target, format, counts):
    target.check(_with_counts(format, counts, target.device))


@pytest.mark.parametrize("format", FORMATS)
def test_every_width_of_a_tile(gpu_target, format):
    gpu_target.check(_with_counts(format, range(150), "cuda"))


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4", "int4_zeros"])
def test_tokens_per_expert_in_other_formats(target, format):
    problem = _with_counts(format, (0, 1, 8, 9, 0, 129), target.device)
    target.check(problem)


@pytest.mark.sanitize
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_tokens_per_expert_under_fp8_inputs(target, format, static):
    problem = _with_counts(format, (0, 1, 8, 9, 0, 129), target.device)
    scales = (torch.linspace(0.01, 0.06, 6, device=target.device),) * 2 if static else None
    target.check(problem.with_experts(input_precision="fp8", input_scales=scales))


@pytest.mark.parametrize("format", ["dense", "mxfp4", "fp8"])
def test_workspace_may_hold_anything(target, format):
    problem, expected = solved(Case(format), target.device)
    first = target.check(problem, expected)
    for poison in (0x00, 0x01, 0x7F, 0x80):
        assert same_bits(target.run(problem, poison=poison), first)


def test_one_workspace_serves_every_smaller_batch(targets):
    problem, expected = solved(Case("mxfp4", tokens=1000), targets[0].device)
    for target in targets:
        most = 256 if target.kernel == "decode" else 1000
        if target.refusal(problem.experts, most, 2, problem.x.dtype):
            continue
        size = target.plan(problem.rows(slice(most))).workspace_bytes
        workspace = torch.full((size,), POISON, dtype=torch.uint8, device=target.device)
        for tokens in (most, 1, 200, 9, most - 1, 33, 2):
            actual = turnout.moe(*problem.rows(slice(tokens)), workspace=workspace, kernel=target.kernel)
            assert_accurate(actual, expected[:tokens], problem.experts)


def test_planned_workspace_never_shrinks(auto):
    experts = Case(experts=32).build(auto.device).experts
    sizes = [turnout.explain(experts, tokens, 4).workspace_bytes for tokens in [*range(600), 4096, 40_000]]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize(
    "auto",
    [
        pytest.param(Target("cpu"), marks=pytest.mark.slow),
        pytest.param(Target("cuda"), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_offsets_past_two_billion(targets):
    """40,000 tokens x 8 slots x 7168 channels."""
    device = targets[0].device
    case = Case(tokens=997, experts=8, top_k=8, hidden=7168, intermediate=32, gate_layout="none")
    problem = case.build(device).rows(torch.arange(40_000, device=device) % case.tokens)
    ends = torch.cat((torch.arange(16), torch.arange(40_000 - 48, 40_000))).to(device)
    expected = oracle.moe(*problem.rows(ends))
    if device == "cpu":
        targets = targets[:1]
    for target in targets:
        if not target.refusal(problem.experts, 40_000, 8, problem.x.dtype):
            assert_accurate(target.run(problem)[ends], expected, problem.experts)


def _far_apart(values):
    """A copy whose two leading slices lie more than 4 GiB apart. On a CPU the gap is never touched."""
    stride = (2**32 + 2**20) // values.itemsize
    memory = values.new_empty(stride + values[0].numel())
    return memory.as_strided(values.shape, (stride, *values.stride()[1:])).copy_(values)


@pytest.mark.gpu
@pytest.mark.parametrize("from_logits", [False, True])
def test_a_batch_that_runs_in_chunks(from_logits):
    target = Target("cuda", "prefill")
    problem = Case(tokens=17_000, experts=32, top_k=32, hidden=8192, intermediate=32).build("cuda")
    assert "in chunks of 16384 tokens" in str(target.plan(problem))
    logits = Draw("cuda").normal(17_000, 32) if from_logits else None
    if from_logits:
        ids, gates = turnout.route(logits, 32)
        problem = problem._replace(ids=ids, gates=gates)
    actual = target.run(problem, logits)
    for rows in (slice(0, 8), slice(16_376, 16_392), slice(-8, None)):
        assert_accurate(actual[rows], oracle.moe(*problem.rows(rows)), problem.experts)


@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_experts_four_gigabytes_apart(target, format):
    problem, expected = solved(Case(format, experts=2), target.device)
    for name in ("gate_up", "down"):
        weight = getattr(problem.experts, name)
        spread = getattr(Weight, format)(_far_apart(weight.values), *([weight.scales] * (format == "mxfp4")))
        target.check(problem.with_experts(**{name: spread}), expected)


def test_tokens_four_gigabytes_apart(target):
    problem, expected = solved(Case(tokens=2), target.device)
    x = _far_apart(problem.x)
    target.plan(problem)
    turnout.moe(*problem._replace(x=x), out=x, kernel=target.kernel)
    assert_accurate(x, expected, problem.experts)


def _transposed(values):
    return values.mT.contiguous().mT


STRIDES = {
    "padded": lambda values: inside_poison(values, 16, 48)[0],
    "misaligned": lambda values: inside_poison(values, 1, 2)[0],
    "transposed": _transposed,
}


@pytest.mark.sanitize
@pytest.mark.parametrize("strides", STRIDES)
def test_strided_arguments(target, strides):
    problem, expected = solved(Case(), target.device)
    change = STRIDES[strides]
    strided = Problem(
        change(problem.x), problem.experts, change(problem.ids), change(problem.gates)
    ).with_experts(
        gate_up_bias=change(problem.experts.gate_up_bias), down_bias=change(problem.experts.down_bias)
    )
    target.check(strided, expected)


@pytest.mark.parametrize(("before", "after"), [(16, 48), (1, 2)])
def test_strided_out(target, before, after):
    problem, expected = solved(Case(), target.device)
    target.plan(problem)
    out, wide = inside_poison(problem.x, before, after)
    assert turnout.moe(*problem, out=out, kernel=target.kernel) is out
    assert_accurate(out, expected, problem.experts)
    assert wide[:, :before].isnan().all()
    assert wide[:, -after:].isnan().all()


def test_broadcast_arguments(target):
    problem, _ = solved(Case(), target.device)
    x, gates = problem.x[:1].expand(problem.x.shape), problem.gates[:1, :1].expand(problem.gates.shape)
    target.check(problem._replace(x=x, gates=gates))


def _restride(weight, change):
    tensors = [
        change(each.flatten(2)) for each in (weight.values, weight.scales, weight.zeros) if each is not None
    ]
    extra = {"fp8": [weight.block], "nvfp4": [weight.global_scale]}.get(weight.format, [])
    return getattr(Weight, weight.format)(*tensors, *extra)


@pytest.mark.sanitize
@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("format", FORMATS)
def test_strided_weights(target, format, strides):
    problem, expected = solved(Case(format), target.device)
    gate_up, down = (
        _restride(each, STRIDES[strides]) for each in (problem.experts.gate_up, problem.experts.down)
    )
    target.check(problem.with_experts(gate_up=gate_up, down=down), expected)


@pytest.mark.parametrize("tokens", [3, 200])
def test_out_may_be_x(target, tokens):
    problem, expected = solved(Case(tokens=tokens), target.device)
    target.plan(problem)
    x = problem.x.clone()
    turnout.moe(*problem._replace(x=x), out=x, kernel=target.kernel)
    assert_accurate(x, expected, problem.experts)


def test_inputs_are_left_alone(target):
    problem = Case().build(target.device)
    logits = Draw(target.device).normal(19, 4)
    inputs = (problem.x, problem.ids, problem.gates, logits, problem.experts.gate_up.values)
    before = [each.clone() for each in inputs]
    target.check(problem)
    target.run(problem, logits)
    assert all(map(same_bits, inputs, before))
