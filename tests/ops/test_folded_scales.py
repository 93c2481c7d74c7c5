"""Scales on each side of the range that a kernel can put into its operands, in tiles of every width."""

import math

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw
from ops.harness import assert_accurate, captured
from turnout import Weight

# One expert for each width of Hopper's prefill tile.
COUNTS = (3, 30, 40, 64, 70, 96, 100, 128, 140)


def _problem(format, device, **options):
    """Small inputs pass through its activation in proportion. int4's scales are fp32, which has the range."""
    sizes = {"tokens": sum(COUNTS), "experts": len(COUNTS), "top_k": 1, "intermediate": 256}
    hidden = {"int4_64": 704, "int4_128_zeros": 768}.get(format, 736)
    case = Case(format, **sizes, hidden=hidden, gate_layout="none", activation="gelu", bias=False, **options)
    problem = case.build(device)
    problem.ids[:, 0] = torch.arange(len(COUNTS)).repeat_interleave(torch.tensor(COUNTS))
    if format == "mxfp4":
        return problem
    weight = problem.experts.gate_up
    return problem.with_experts(gate_up=Weight.int4(weight.values, weight.scales.float(), weight.zeros))


def _shift(problem, columns, by):
    """Multiplies these columns' scales by 2^by. Their inputs undo that, so every block still counts."""
    weight = problem.experts.gate_up
    group = weight.shape[2] // weight.scales.shape[2]
    scales = weight.scales[..., columns.start // group : columns.stop // group]
    scales.copy_(scales.int() + by if weight.format == "mxfp4" else scales.double() * 2.0**by)
    weight.refresh()
    x = problem.x.double()
    x[:, columns] *= 2.0**-by
    problem.x.copy_(x * min(1, torch.finfo(problem.x.dtype).max / float(x.abs().max()) / 1024 ** (by < -99)))


@pytest.mark.parametrize("columns", [slice(128, 256), slice(640, 768)], ids=["inner", "last"])
@pytest.mark.parametrize(
    ("format", "dtype", "by"),
    [
        *(("mxfp4", "fp16", by) for by in (-18, -9, 15, 17)),
        *(("int4_zeros", "fp16", by) for by in (-17, 13)),
        ("int4_64", "fp16", -17),
        ("int4_128_zeros", "fp16", 13),
        ("int4_zeros", "bf16", -119),
        ("int4_64", "bf16", 127),
    ],
)
def test_scales_at_the_ends_of_a_16_bit_operand(gpu_target, format, dtype, by, columns):
    problem = _problem(format, "cuda", dtype=dtype)
    _shift(problem, columns, by)
    gpu_target.check(problem)


@pytest.mark.parametrize(
    ("dtype", "by"), [*(("bf16", by) for by in (-40, -7, 0, 4, 9, 40)), ("fp16", 0), ("fp16", -13)]
)
def test_scales_at_the_ends_of_an_fp8_operand(gpu_target, by, dtype):
    problem = _problem("mxfp4", "cuda", dtype=dtype, input_precision="fp8")
    _shift(problem, slice(256, 384), by)
    gpu_target.check(problem)


@pytest.mark.parametrize("rows", [slice(None), slice(5, 6)], ids=["every_row", "one_row"])
@pytest.mark.parametrize("blocks", [slice(None, None, 3), slice(9, 10)], ids=["every_stage", "one_stage"])
def test_scales_far_apart_within_an_fp8_operand(gpu_target, blocks, rows):
    """The blocks with large scales meet inputs of zero, so the result comes from the others alone."""
    problem = _problem("mxfp4", "cuda", input_precision="fp8")
    problem.experts.gate_up.scales[:, rows, blocks] += 25
    problem.experts.gate_up.refresh()
    problem.x.unflatten(1, (-1, 32))[:, blocks] = 0
    gpu_target.check(problem)


@pytest.mark.parametrize("input_precision", ["native", "fp8"])
def test_a_nan_scale_does_not_reach_the_ragged_row_before_it(gpu_target, input_precision):
    problem = Case(intermediate=1120, input_precision=input_precision).build("cuda")
    problem.experts.down.scales[:, 1::2, 0] = 255
    problem.experts.down.refresh()
    actual = gpu_target.run(problem)
    assert actual[:, 1::2].isnan().all()
    assert_accurate(actual[:, ::2], oracle.moe(*problem)[:, ::2], problem.experts)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", ["int4_zeros", "int4_64", "int4_128_zeros"])
def test_int4_scales_that_are_zero_negative_or_nan(gpu_target, format, dtype):
    problem = _problem(format, "cuda", dtype=dtype)
    for weight in (problem.experts.gate_up, problem.experts.down):
        weight.scales.mul_(Draw("cuda").bytes(*weight.scales.shape, high=3).int() - 1)
    problem.experts.down.scales[1:, 17, 1] = math.nan
    problem.experts.gate_up.refresh()
    problem.experts.down.refresh()
    actual, expected = gpu_target.run(problem), oracle.moe(*problem)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_accurate(actual.nan_to_num(0, math.inf), expected.nan_to_num(0), problem.experts)


@pytest.mark.parametrize(
    "options", [{"input_precision": "fp8"}, {"dtype": "fp16"}], ids=["fp8_inputs", "fp16"]
)
@pytest.mark.parametrize("byte", [0, 254])
def test_blocks_of_zeros_may_have_any_scale(gpu_target, byte, options):
    problem = _problem("mxfp4", "cuda", **options)
    weight = problem.experts.gate_up
    for blocks in (slice(5, 7), slice(22, None)):
        weight.values[:, 3::2, blocks] = 0
        weight.scales[:, 3::2, blocks] = byte
    weight.refresh()
    gpu_target.check(problem)


def test_long_fp8_sums_of_one_sign(gpu_target):
    """FP8 tensor cores truncate their sums to 14 bits, which would lose several percent of these."""
    sizes = {"tokens": 140, "experts": 1, "top_k": 1, "hidden": 16384, "intermediate": 128}
    problem = Case(**sizes, bias=False, input_precision="fp8").build("cuda")
    problem.experts.gate_up.values.bitwise_and_(0x77)
    problem.experts.gate_up.refresh()
    problem.x.abs_()
    gpu_target.check(problem)


@pytest.mark.parametrize(
    ("format", "options", "by"),
    [
        ("mxfp4", {"input_precision": "fp8"}, -30),
        ("mxfp4", {"dtype": "fp16"}, 17),
        ("int4_64", {"dtype": "fp16"}, 15),
    ],
    ids=["fp8_inputs", "fp16", "int4"],
)
def test_a_graph_follows_scales_out_of_the_range(gpu_target, format, options, by):
    problem = _problem(format, "cuda", **options)
    workspace = torch.empty(gpu_target.plan(problem).workspace_bytes, dtype=torch.uint8, device="cuda")
    out = torch.empty_like(problem.x)
    graph = captured(lambda: turnout.moe(*problem, out=out, workspace=workspace, kernel=gpu_target.kernel))
    for each in (0, by):
        _shift(problem, slice(128, 256), each)
        graph.replay()
        assert_accurate(out, oracle.moe(*problem), problem.experts)
