"""Nothing that PyTorch does to a borrowed tensor makes a call read freed memory."""

import copy
import pickle

import pytest
import torch

import oracle
import turnout
from ops.attention_cases import ATTENTION
from ops.cases import Case
from ops.harness import same_bits
from ops.linear_harness import LinearCase, LinearTarget

TENSORS = {
    "gate_up's blocks": lambda experts: experts.gate_up.values,
    "gate_up's scales": lambda experts: experts.gate_up.scales,
    "gate_up's global_scale": lambda experts: experts.gate_up.global_scale,
    "down's blocks": lambda experts: experts.down.values,
    "down's scales": lambda experts: experts.down.scales,
    "down's global_scale": lambda experts: experts.down.global_scale,
    "gate_up_bias": lambda experts: experts.gate_up_bias,
    "down_bias": lambda experts: experts.down_bias,
    "input_scales.0.": lambda experts: experts.input_scales[0],
    "input_scales.1.": lambda experts: experts.input_scales[1],
    "expert_map": lambda experts: experts.expert_map,
}


def _problem(device):
    """It borrows a tensor of every kind."""
    return (
        Case("nvfp4", input_precision="fp8")
        .build(device)
        .with_experts(
            input_scales=tuple(torch.full((4,), 0.02, device=device) for _ in range(2)),
            expert_map=torch.tensor([2, 0, 3, 1], dtype=torch.int32, device=device),
        )
    )


def _grow(tensor):
    tensor.view(-1).resize_(tensor.numel() * 8)


def _free_and_refill(tensor):
    """As FSDP and offloading do."""
    saved, size = tensor.clone(), tensor.untyped_storage().nbytes()
    tensor.untyped_storage().resize_(0)
    squatter = torch.full((size,), 255, dtype=torch.uint8, device=tensor.device)
    tensor.untyped_storage().resize_(size)
    tensor.copy_(saved)
    return squatter


@pytest.mark.parametrize("move", [_grow, _free_and_refill, torch.Tensor.share_memory_])
@pytest.mark.parametrize("name", TENSORS)
def test_a_storage_that_moves_is_followed(auto, name, move):
    """The new memory is changed, so reading the old cannot pass."""
    problem = _problem(auto.device)
    before, tensor = auto.check(problem), TENSORS[name](problem.experts)
    _kept = move(tensor)
    assert same_bits(auto.run(problem), before)
    tensor.view(torch.uint8).copy_(
        tensor.view(torch.uint8).view(4, -1).roll(1, 0).view_as(tensor.view(torch.uint8))
    )
    if name.startswith("input_scales"):
        tensor /= 8
    assert not same_bits(auto.check(problem), before)


@pytest.mark.parametrize("left", [0, 8])
@pytest.mark.parametrize("name", TENSORS)
def test_a_storage_that_was_freed_is_refused(device, name, left):
    problem = _problem(device)
    experts = problem.experts
    TENSORS[name](experts).untyped_storage().resize_(left)
    for use in (
        lambda: turnout.moe(*problem),
        lambda: turnout.moe_from_logits(problem.x, experts, problem.x[:, :4], 2),
        lambda: experts.shard(tp=(0, 2)),
        lambda: experts.to("meta"),
        lambda: copy.deepcopy(experts),
    ):
        with pytest.raises(ValueError, match=f"{name} has a storage of {left} bytes"):
            use()


def test_a_weight_whose_storage_was_freed_is_refused(device):
    values = torch.ones(2, 8, 16, device=device)
    weight = turnout.Weight.dense(values[1:])
    values.untyped_storage().resize_(0)
    for use in (weight.dequantize, weight.refresh, lambda: weight.to("meta"), lambda: pickle.dumps(weight)):
        with pytest.raises(ValueError, match="values has a storage of 0 bytes"):
            use()


LINEAR_PARTS = [("dense", "values"), ("nvfp4", "scales"), ("nvfp4", "global_scale"), ("int4_zeros", "zeros")]


def _linear_call(device, format):
    """Each of the weight's tensors is the whole of its storage."""
    call = LinearCase(format, matrices=2).build(device)
    return call | {"weight": call["weight"]._map(torch.clone)}


@pytest.mark.parametrize("move", [_grow, _free_and_refill, torch.Tensor.share_memory_])
@pytest.mark.parametrize(("format", "name"), LINEAR_PARTS)
def test_linear_follows_a_storage_that_moves(device, format, name, move):
    call, target = _linear_call(device, format), LinearTarget(device)
    before, tensor = target.check(call), getattr(call["weight"], name)
    _kept = move(tensor)
    tensor.view(torch.uint8).view(2, -1).copy_(tensor.view(torch.uint8).view(2, -1).flip(0))
    assert not same_bits(target.check(call), before)


@pytest.mark.parametrize(("format", "name"), LINEAR_PARTS)
def test_linear_refuses_a_weight_whose_storage_was_freed(device, format, name):
    call = _linear_call(device, format)
    turnout.linear(**call)
    getattr(call["weight"], name).untyped_storage().resize_(0)
    for use in (turnout.linear, turnout.explain_linear):
        with pytest.raises(ValueError, match=f"weight's {name} has a storage of 0 bytes"):
            use(**call)


def test_a_copy_of_a_weight_that_linear_has_used_reads_its_own_memory(device):
    call = _linear_call(device, "dense")
    expected, copied = turnout.linear(**call), copy.deepcopy(call["weight"])
    call["weight"].values.zero_()
    assert expected.any()
    assert same_bits(turnout.linear(**call | {"weight": copied}), expected)


def test_an_argument_whose_storage_was_freed_is_refused(device):
    problem, call = Case().build(device), ATTENTION.but(requests="short").build(device)
    rows = problem.rows(slice(3, 9))
    problem.x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x has a storage of 0 bytes"):
        turnout.moe(*rows)
    call["v_cache"].untyped_storage().resize_(8192)
    with pytest.raises(ValueError, match="v_cache has a storage of 8192 bytes"):
        turnout.attention(**call)


def test_experts_put_on_a_queue_go_on_working():
    """Large enough that the memory they leave is unmapped."""
    problem = Case("dense", hidden=512, intermediate=1024).build("cpu")
    expected = turnout.moe(*problem)
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(problem.experts)
    received = queue.get()
    assert problem.experts.down.values.is_shared()
    assert same_bits(turnout.moe(*problem), expected)
    assert same_bits(turnout.moe(*problem._replace(experts=received)), expected)
    assert oracle.row_errors(expected, oracle.moe(*problem)).max() < 6e-3
