"""Ids out of range, repeated ids, and data that no real row uses."""

import math

import pytest
import torch

import oracle
from ops.cases import FORMATS, Case, Draw, solved
from ops.harness import POISON, assert_accurate, same_bits


@pytest.mark.sanitize
@pytest.mark.parametrize("gate_input", [False, True])
@pytest.mark.parametrize(
    ("dtype", "outside"),
    [
        (torch.int32, [-1, 4, 2**31 - 1, -(2**31), 260, 65537]),
        (torch.int64, [-1, 4, 2**32, 2**32 + 1, -(2**63), 2**40]),
    ],
    ids=["int32", "int64"],
)
def test_an_id_out_of_range_adds_nothing(target, dtype, outside, gate_input):
    problem = Case(top_k=3).build(target.device)
    ids = problem.ids.to(dtype)
    for place, value in enumerate(outside):
        ids[2 * place, place % 3] = value
        problem.gates[2 * place, place % 3] = math.nan if place % 2 else math.inf
    ids[[1, -1]] = -1
    actual = target.check(problem._replace(ids=ids), gate_input=gate_input)
    assert (actual[[1, -1]] == 0).all()


@pytest.mark.sanitize
def test_no_id_in_range(target):
    problem, _ = solved(Case(), target.device)
    assert (target.run(problem._replace(ids=torch.full_like(problem.ids, 4))) == 0).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 5, 60])
def test_each_repeat_of_an_id_counts(target, tokens):
    """An expert then holds more slots than there are tokens, and top_k may exceed the experts."""
    problem = Case(tokens=tokens, experts=2).build(target.device)
    draw = Draw(target.device)
    ids = (draw.uniform(0, 1, tokens, 8) < 0.8).int()
    target.check(problem._replace(ids=ids, gates=draw.uniform(0.1, 1, tokens, 8)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_gates_of_any_sign_and_dtype(target, dtype):
    problem = Case().build(target.device)
    problem.gates[::3] *= -4
    problem.gates[1, 0] = 0
    target.check(problem._replace(gates=problem.gates.to(dtype)))


@pytest.mark.sanitize
def test_expert_map(target):
    problem, _ = solved(Case(), target.device)
    expert_map = torch.tensor([-1, 3, 4, 0, -7, 2, 2, 1000, 1], dtype=torch.int32, device=target.device)
    ids = Draw(target.device).ids(19, 11, 2) - 1
    target.check(problem.with_experts(expert_map=expert_map)._replace(ids=ids))


@pytest.mark.sanitize
@pytest.mark.parametrize("input_precision", ["native", "fp8"])
@pytest.mark.parametrize("format", ["dense", "mxfp4", "fp8"])
def test_nan_in_spare_rows_reaches_no_real_row(target, format, input_precision):
    problem, expected = solved(Case(format, input_precision=input_precision), target.device)
    clean = target.check(problem, expected)
    x, gates = problem.x.clone(), problem.gates.clone()
    x[[0, 7, 18]] = math.nan
    x[11, 3] = math.inf
    gates[12] = math.nan
    real = [row for row in range(19) if row not in (0, 7, 11, 12, 18)]
    actual = target.run(problem._replace(x=x, gates=gates))
    assert same_bits(actual[real], clean[real])
    assert actual[[0, 7, 12, 18]].isnan().all()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("input_precision", ["native", "fp8"])
def test_a_nan_of_all_ones_is_only_a_nan(target, input_precision, dtype):
    """Hopper's decode waits for as long as the intermediate holds those bits."""
    problem = Case("fp8", dtype=dtype, input_precision=input_precision).build(target.device)
    problem = problem._replace(ids=problem.ids % 3)
    problem.ids[2, 0] = 3
    clean = target.check(problem, gate_input=True)
    for spoilt in (problem.x[0], problem.gates[1], problem.experts.gate_up_bias[3]):
        spoilt.view(torch.uint8).fill_(POISON)
    actual = target.run(problem, gate_input=True)
    assert actual[:3].isnan().all()
    assert same_bits(actual[3:], clean[3:])


@pytest.mark.sanitize
def test_nan_logits_in_a_spare_row(target):
    problem, _ = solved(Case(experts=16, top_k=4), target.device)
    logits = Draw(target.device).normal(19, 16)
    logits[5] = 0
    clean = target.run(problem, logits)
    logits[5] = math.nan
    real = [row for row in range(19) if row != 5]
    actual = target.run(problem, logits)[real]
    assert same_bits(actual, clean[real])
    ids, gates, _ = oracle.route(logits[real], 4)
    assert_accurate(actual, oracle.moe(problem.x[real], problem.experts, ids, gates), problem.experts)


@pytest.mark.parametrize("format", FORMATS)
def test_nan_in_unchosen_experts_reaches_no_row(target, format):
    """Tiles at the edge of one expert's matrix must not mix in its neighbour's."""
    problem = Case(format, experts=5, hidden=96, intermediate=160).build(target.device)
    experts = problem.experts
    for weight in (experts.gate_up, experts.down):
        for held in (weight.values, weight.scales):
            if held is not None:
                held.view(torch.uint8)[0::2] = POISON
    experts.gate_up_bias[0::2] = experts.down_bias[0::2] = math.nan
    target.check(problem._replace(ids=problem.ids % 2 * 2 + 1))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("input_precision", ["native", "fp8"])
@pytest.mark.parametrize(("activation", "gate_layout"), [("silu", "separated"), ("relu2", "none")])
def test_a_nan_with_every_bit_set(gpu_target, dtype, input_precision, activation, gate_layout):
    """Decode waits for as long as its intermediate holds those bits, so no input may put them there."""
    options = {"dtype": dtype, "activation": activation, "gate_layout": gate_layout, "bias": True}
    problem = Case("mxfp4", input_precision=input_precision, **options).build("cuda")
    ids = (torch.arange(len(problem.x), device="cuda")[:, None] % 4).int()
    problem = problem._replace(ids=ids, gates=problem.gates[:, :1])
    clean = gpu_target.check(problem)
    problem.x[0].view(torch.int16).fill_(-1)
    problem.experts.gate_up_bias[1].view(torch.uint8).fill_(255)
    actual = gpu_target.run(problem)
    spoilt = ids[:, 0] == 1
    spoilt[0] = True
    assert actual[spoilt].isnan().all()
    assert same_bits(actual[~spoilt], clean[~spoilt])
