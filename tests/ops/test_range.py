"""Values at the edge of what the steps of a layer can hold."""

import math

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw, Problem
from ops.harness import assert_accurate, same_bits
from turnout import Experts, Weight


def _layer(device, tokens, up, down, gate, format="dense", **options):
    """fp16, with weights of these deviations."""
    draw = Draw(device)
    matrices = (draw.normal(4, 512, 256) * up).half(), (draw.normal(4, 256, 256) * down).half()
    weights = (
        Weight.dense(each) if format == "dense" else turnout.quantize(each.float(), format)
        for each in matrices
    )
    gates = draw.uniform(0.5, 1, tokens, 2) * gate
    return Problem(
        draw.normal(tokens, 256).half(), Experts(*weights, **options), draw.ids(tokens, 4, 2), gates
    )


RANGES = {
    "large_intermediate": (9, 5e-4, 1),
    "large_slot_output": (3, 1.5, 0.02),
    "small_intermediate": (3e-5, 100, 1),
    "small_slot_output": (1 / 16, 1e-4, 1),
}


@pytest.mark.parametrize("tokens", [1, pytest.param(19, marks=pytest.mark.sanitize), 300])
@pytest.mark.parametrize("name", RANGES)
def test_fp16_need_hold_only_the_result(target, name, tokens):
    problem = _layer(target.device, tokens, *RANGES[name])
    if name == "small_slot_output":
        problem = problem._replace(x=problem.x / 32, gates=problem.gates * 1e4)
    expected = oracle.moe(*problem)
    assert 1e-4 < expected.abs().amax(1).min() <= expected.abs().max() < 6e4
    target.check(problem, expected)


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "nvfp4", "int4"])
def test_a_large_intermediate_in_each_format(target, format):
    target.check(_layer(target.device, 19, *RANGES["large_intermediate"], format))


def test_a_large_slot_output_under_each_option(target):
    target.check(_layer(target.device, 19, *RANGES["large_slot_output"], "fp8", input_precision="fp8"))
    target.check(_layer(target.device, 19, 9, 5e-4, 1.5), gate_input=True)
    problem = Case("dense", dtype="fp16", activation="relu2", gate_layout="none").build(target.device)
    expert_map = torch.tensor([2, -1, 0, 3], dtype=torch.int32, device=target.device)
    target.check(
        problem._replace(x=problem.x * 200, gates=problem.gates / 100).with_experts(expert_map=expert_map)
    )


def test_one_large_token_in_place_changes_no_other(target):
    problem = _layer(target.device, 19, 1 / 16, 1e-2, 1)
    plain = target.run(problem)
    problem.x[7] *= 300
    problem.x[8] = math.nan
    expected = oracle.moe(*problem.rows(slice(7, 8)))
    out = turnout.moe(*problem, out=problem.x, kernel=target.kernel)
    assert_accurate(out[7:8], expected, problem.experts)
    assert out[8].isnan().all()
    assert same_bits(out[:7], plain[:7])
    assert same_bits(out[9:], plain[9:])


@pytest.mark.parametrize("unusable", [0.0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_an_unusable_static_scale_gives_dynamic_ones(target, format, unusable):
    dynamic = Case(format, tokens=70, top_k=1, input_precision="fp8").build(target.device)
    scales = torch.full((2, 4), 0.02, device=target.device)
    static = dynamic.with_experts(input_scales=tuple(scales))
    expected = oracle.moe(*dynamic).where(dynamic.ids == 1, oracle.moe(*static))
    scales[:, 1] = unusable
    target.check(static, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("input_precision", ["native", "fp8"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_nan_of_all_ones_is_a_value_like_any_other(target, dtype, input_precision):
    """The decode kernel marks with it what has not been written yet."""
    problem = Case("fp8", tokens=5, dtype=dtype, input_precision=input_precision).build(target.device)
    problem.ids[:] = torch.tensor([[0, 1], [1, 2], [2, 3], [3, 0], [0, 3]])
    expected = oracle.moe(*problem)
    for tensor in (problem.x[3], problem.experts.gate_up_bias[1], problem.experts.down_bias[2]):
        tensor.view(torch.int16).fill_(-1)
    out = target.run(problem)
    assert out[:4].isnan().all()
    assert_accurate(out[4:], expected[4:], problem.experts)
