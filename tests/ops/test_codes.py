"""Every code and every scale byte, read back through each GEMM of each kernel."""

import math

import pytest
import torch

import oracle
from ops.cases import DTYPES, Case, Draw, Problem
from ops.harness import assert_accurate
from turnout import Experts, Weight

SIZE = 64
ZERO_AND_ONE = {"mxfp4": (0, 2), "nvfp4": (0, 2), "fp8": (0, 0x38), "fnuz": (0, 0x40), "int4": (8, 9)}
FP8_CODES = {"fp8": "e4m3", "fnuz": "e4m3fnuz"}
UNIT_SCALE = {"mxfp4": 127, "nvfp4": 0x38, "fp8": 127, "fnuz": 127, "int4": 1}


def _weight(format, codes, scale_bytes):
    """`codes`: one uint8 per value. `scale_bytes`: [experts, rows], for every block of that row."""
    scales = scale_bytes[..., None].repeat(1, 1, SIZE // (16 if format == "nvfp4" else 32))
    if format in FP8_CODES:
        per_row = scale_bytes[..., None].contiguous().view(torch.float8_e8m0fnu)
        return Weight.fp8(codes.view(oracle.FP8[FP8_CODES[format]]), per_row, (1, SIZE))
    packed = codes[..., 0::2] + 16 * codes[..., 1::2]
    if format == "mxfp4":
        return Weight.mxfp4(packed, scales)
    if format == "nvfp4":
        return Weight.nvfp4(
            packed, scales.view(torch.float8_e4m3fn), torch.ones(len(codes), device=codes.device)
        )
    return Weight.int4(packed.view(torch.int32), scales.bfloat16())


def _linear(format, projection, codes, scale_bytes=None):
    """Experts that compute just `codes @ x`: the gate is 1, and the other projection is the identity."""
    zero, one = ZERO_AND_ONE[format]
    unit = torch.full(codes.shape[:2], UNIT_SCALE[format], dtype=torch.uint8, device=codes.device)
    zeros = torch.full_like(codes, zero)
    identity = zeros + (one - zero) * torch.eye(SIZE, dtype=torch.uint8, device=codes.device)
    tested = (codes, unit if scale_bytes is None else scale_bytes[:, None].expand(unit.shape))
    up, down = (tested, (identity, unit)) if projection == "gate_up" else ((identity, unit), tested)
    bias = torch.zeros(len(codes), 2 * SIZE, device=codes.device)
    bias[:, :SIZE] = 1
    gate_up = _weight(format, torch.cat((zeros, up[0]), dim=1), torch.cat((unit, up[1]), dim=1))
    return Experts(gate_up, _weight(format, *down), activation="relu2", gate_up_bias=bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("projection", ["gate_up", "down"])
@pytest.mark.parametrize("format", ZERO_AND_ONE)
def test_every_code_is_exact(target, format, projection, dtype):
    values = range(-8, 8) if format == "int4" else oracle.CODES[FP8_CODES.get(format, "e2m1")]
    values = torch.tensor(values, dtype=torch.float64)
    order = torch.randperm(SIZE * SIZE, generator=torch.Generator().manual_seed(0))
    codes = (order % len(values)).to(torch.uint8).view(1, SIZE, SIZE)
    codes[values[codes.long()].isnan()] = 0
    expected = values[codes[0].long()].T
    x = torch.eye(SIZE, dtype=DTYPES[dtype], device=target.device)
    ids = torch.zeros(SIZE, 1, dtype=torch.int32, device=target.device)
    actual = target.run(
        Problem(x, _linear(format, projection, codes.to(target.device)), ids, (ids + 1).float())
    )
    assert torch.equal(actual.cpu().double(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("projection", ["gate_up", "down"])
@pytest.mark.parametrize("groups", [1, 2])
def test_every_code_under_every_zero_point_is_exact(target, groups, projection, dtype):
    draw = Draw(target.device)
    codes = (torch.arange(SIZE * SIZE, device=target.device) % 16).to(torch.uint8).view(1, SIZE, SIZE)
    zeros = draw.bytes(SIZE, groups)
    zeros[:16] = zeros[:16] // 16 * 16 + torch.arange(16, device=target.device)[:, None]
    experts = _linear("int4", projection, codes)
    weights = {}
    for name in ("gate_up", "down"):
        plain = getattr(experts, name)
        scales = plain.scales[..., :groups].contiguous()
        weights[name] = Weight.int4(plain.values, scales, torch.full_like(scales, 8, dtype=torch.uint8))
    weights[projection].zeros[0, -SIZE:] = zeros
    x = torch.eye(SIZE, dtype=DTYPES[dtype], device=target.device)
    ids = torch.zeros(SIZE, 1, dtype=torch.int32, device=target.device)
    actual = target.run(Problem(x, experts, ids, (ids + 1).float()).with_experts(**weights))
    expected = codes[0].double() - (zeros % 16).repeat_interleave(SIZE // groups, 1)
    assert torch.equal(actual.double(), expected.T)


@pytest.mark.parametrize(("format", "code"), [("fp8", 0x7F), ("fp8", 0xFF), ("fnuz", 0x80)])
def test_fp8_nan_codes(target, format, code):
    codes = torch.full((1, SIZE, SIZE), ZERO_AND_ONE[format][1], dtype=torch.uint8, device=target.device)
    codes[0, 9, 21] = code
    x = torch.ones(1, SIZE, dtype=torch.bfloat16, device=target.device)
    ids = torch.zeros(1, 1, dtype=torch.int32, device=target.device)
    actual = target.run(Problem(x, _linear(format, "down", codes), ids, (ids + 1).float()))
    assert actual[0].nan_to_num(nan=-1).tolist() == [-1 if row == 9 else SIZE for row in range(SIZE)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("projection", ["gate_up", "down"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_every_scale_byte(target, format, projection, dtype):
    """Each byte has its own expert and token. The token's size and its gate undo the scale between them."""
    device = target.device
    scales = torch.tensor(
        oracle.CODES["e4m3" if format == "nvfp4" else "e8m0"], dtype=torch.float64, device=device
    )
    sizes = torch.where(scales.abs() > 0, scales.abs(), 1.0)
    # fp16 tokens cannot undo every scale, so the bytes that would leave its range are left out.
    reach, spare = (2.0**100, 2.0**27) if dtype == "bf16" else (2.0**10, 2.0**8)
    scale_bytes = ((sizes <= reach * spare) & (sizes >= 1 / reach / spare)).nonzero().flatten()
    scales, sizes, count = scales[scale_bytes], sizes[scale_bytes, None], len(scale_bytes)
    draw = Draw(device)
    codes = draw.bytes(count, SIZE, SIZE, high=16)
    # With the two largest E8M0 scales, only values below 2 stay within fp32.
    codes = torch.where(sizes[..., None] >= 2.0**126, codes & 0b1011, codes)
    if format == "fp8":
        codes = (
            torch.tensor(oracle.CODES["e2m1"])
            .to(torch.float8_e4m3fn)
            .view(torch.uint8)
            .to(device)[codes.long()]
        )
    undone = sizes.clamp(1 / reach, reach)
    x = (draw.normal(count, SIZE) / undone).to(DTYPES[dtype])
    experts = _linear(format, projection, codes, scale_bytes.to(torch.uint8))
    problem = Problem(x, experts, torch.arange(count, device=device)[:, None], (undone / sizes).float())
    actual = target.run(problem).double()
    values = torch.tensor(
        oracle.CODES["e4m3" if format == "fp8" else "e2m1"], dtype=torch.float64, device=device
    )
    expected = (values[codes.long()] @ x.double()[..., None])[..., 0] * scales[:, None] * problem.gates
    is_nan = scales.isnan()
    assert actual[is_nan].isnan().all()
    assert_accurate(actual[~is_nan], expected[~is_nan], experts, x.dtype)


@pytest.mark.parametrize("projection", ["gate_up", "down"])
def test_scales_far_apart_within_a_row(target, projection):
    """Every other block has a huge scale and zero codes, so the small blocks decide the result."""
    problem = Case(hidden=256, intermediate=256).build(target.device)
    weight = getattr(problem.experts, projection)
    weight.scales[..., 1::2] = 200
    weight.values[:, :, 1::2] = 0
    weight.refresh()
    target.check(problem)


@pytest.mark.parametrize("spread", [1, 7, 8, 12, 70])
@pytest.mark.parametrize("projection", ["gate_up", "down"])
def test_scales_apart_under_fp8_inputs(target, projection, spread):
    """As above, on each side of the spread that e4m3 codes can absorb, and in some rows only."""
    problem = Case(hidden=256, intermediate=256, bias=False, input_precision="fp8").build(target.device)
    weight = getattr(problem.experts, projection)
    weight.scales[:] = weight.scales[..., :1].clone()
    weight.scales[:, 5:40, 1:4:2] += spread
    weight.values[:, 5:40, 1:4:2] = 0
    weight.refresh()
    target.check(problem)


@pytest.mark.parametrize("byte", [0, 15, 255])
@pytest.mark.parametrize("block", [0, 5])
def test_the_ends_of_the_scale_bytes_under_fp8_inputs(target, block, byte):
    case = Case(experts=2, top_k=1, hidden=64, intermediate=384, bias=False, input_precision="fp8")
    problem = case.build(target.device)
    weight = problem.experts.down
    weight.scales[:, 7, block] = byte % 255
    weight.refresh()
    expected = target.check(problem).clone()
    if byte == 255:
        weight.scales[:, 7, block] = byte
        weight.refresh()
        expected[:, 7] = math.nan
        torch.testing.assert_close(target.run(problem), expected, rtol=2e-2, atol=2e-2, equal_nan=True)


@pytest.mark.parametrize("step", [-100, -9, 3, 5, 8])
@pytest.mark.parametrize("blocks", [slice(0, 4), slice(9, 10), slice(12, None), slice(24, None)], ids=str)
def test_scales_that_step_along_a_row_under_fp8_inputs(target, blocks, step):
    """6.5 K tiles, so that a kernel which follows a row's scale must leave its range and return."""
    case = Case(experts=2, top_k=1, hidden=64, intermediate=832, bias=False, input_precision="fp8")
    problem = case.build(target.device)
    scales = problem.experts.down.scales[:, 3:50, blocks]
    scales.copy_(scales.int() + step)
    problem.experts.down.refresh()
    target.check(problem)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**20])
@pytest.mark.parametrize("format", ["dense", "other_half", "mxfp4", "fp8", "nvfp4", "int4", "int4_zeros"])
def test_bf16_never_passes_through_fp16(target, format, size):
    problem = Case(format, bias=False).build(target.device)
    problem.x.mul_(size)
    actual = target.check(problem)
    assert not 2.0**-24 < float(actual.abs().max()) < 65504


def test_a_nan_scale_spoils_only_its_own_row(target):
    problem = Case(top_k=1).build(target.device)
    problem.experts.down.scales[2, 17, 3] = 255
    problem.experts.down.refresh()
    actual, expected = target.run(problem), oracle.moe(*problem)
    assert expected.isnan().any()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_accurate(actual.nan_to_num(0, math.inf), expected.nan_to_num(0), problem.experts)
