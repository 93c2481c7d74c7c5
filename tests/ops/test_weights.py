"""Weight, `dequantize` and `quantize`, against the oracle's decoders and outside ones."""

import copy
import gc
import io

import ml_dtypes
import numpy as np
import pytest
import torch

import oracle
import turnout
from ops.cases import FORMATS, VARIANTS, Case, Draw, random_weight
from ops.harness import same_bits
from turnout import Weight, quantize

BYTES = torch.arange(256, dtype=torch.uint8)
ML_DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}


def _outside(name, codes):
    return torch.from_numpy(codes.contiguous().numpy().view(ML_DTYPES[name]).astype(np.float64))


def _assert_same(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def _every_pair():
    """Packed bytes [1, 256, 256], and scale bytes [1, 256, 1]: each byte beside each scale."""
    return BYTES.repeat(1, 256, 1), BYTES.view(1, 256, 1)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_the_oracles_tables_agree_with_ml_dtypes(name):
    table = torch.tensor(oracle.CODES[name], dtype=torch.float64)
    _assert_same(table, _outside(name, BYTES[: len(table)]))


def test_every_code_and_scale_agrees_with_ml_dtypes(device):
    blocks, scales = _every_pair()
    nibbles = _outside("e2m1", torch.stack((blocks % 16, blocks // 16), dim=-1).flatten(2))
    e4m3, e8m0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
    pairs = [
        (Weight.mxfp4(blocks, scales.repeat(1, 1, 16)), nibbles * _outside("e8m0", scales)),
        (
            Weight.nvfp4(blocks, scales.repeat(1, 1, 32).view(e4m3), torch.tensor([0.375])),
            nibbles * _outside("e4m3", scales) * 0.375,
        ),
        (
            Weight.fp8(blocks.view(e4m3), scales.view(e8m0), (1, 256)),
            _outside("e4m3", blocks) * _outside("e8m0", scales),
        ),
        (
            Weight.fp8(blocks.view(oracle.FNUZ), scales.view(e8m0), (1, 256)),
            _outside("e4m3fnuz", blocks) * _outside("e8m0", scales),
        ),
    ]
    for weight, expected in pairs:
        _assert_same(weight.to(device).dequantize().cpu(), expected)
        _assert_same(oracle.matrix(weight, 0), expected[0])


def test_mxfp4_agrees_with_transformers():
    """It reads byte 255 as 2^128, where the specification has NaN, so that row is left out."""
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = _every_pair()
    blocks, scales = blocks[:, :255].unflatten(2, (16, 16)), scales[:, :255].repeat(1, 1, 16)
    theirs = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    _assert_same(Weight.mxfp4(blocks, scales).dequantize(), theirs.mT.cpu())


def test_int4_agrees_with_compressed_tensors():
    library = pytest.importorskip("compressed_tensors.compressors")
    steps = ((torch.arange(16)[:, None] + torch.arange(64)) % 16 - 8).to(torch.int8)
    scales = Draw("cpu").uniform(0.5, 2, 1, 16, 2)
    weight = Weight.int4(library.pack_to_int32(steps, 4)[None], scales)
    expected = steps.double() * scales.double().repeat_interleave(32, dim=2)
    _assert_same(weight.dequantize(), expected)
    _assert_same(oracle.matrix(weight, 0), expected[0])


def test_nvfp4_agrees_with_compressed_tensors():
    library = pytest.importorskip("compressed_tensors.compressors")
    weight = Weight.nvfp4(BYTES.view(1, 16, 16), torch.ones(1, 16, 2).to(torch.float8_e4m3fn), torch.ones(1))
    _assert_same(weight.dequantize()[0], library.unpack_fp4_from_uint8(weight.values[0], 16, 32))


@pytest.mark.parametrize("format", FORMATS + VARIANTS)
def test_dequantize(device, format):
    weight = random_weight(Draw(device), format, (2, 200, 352))
    expected = torch.stack([oracle.matrix(weight, expert) for expert in range(2)])
    torch.testing.assert_close(weight.dequantize(), expected.float(), rtol=2e-7, atol=0)
    assert weight.shape == (2, 200, 352)


def _nearest(exact, dtype):
    """PyTorch converts float64 through fp32, which rounds twice."""
    info = torch.finfo(dtype)
    spacing = torch.exp2(exact.abs().clamp(min=info.tiny).log2().floor()) * info.eps
    return ((exact / spacing).round() * spacing).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS + VARIANTS)
def test_dequantize_gives_the_nearest_value(device, format, dtype):
    weight = random_weight(Draw(device), format, (2, 37, 352))
    exact = torch.stack([oracle.matrix(weight, expert) for expert in range(2)]).cpu()
    _assert_same(weight.dequantize(dtype=dtype).cpu(), _nearest(exact, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dequantize_rounds_once(device, dtype):
    """A code of 3 times each scale is so near a tie of `dtype` that fp32 rounds many of them onto it."""
    ties = 1.5 + (torch.arange(64, dtype=torch.float64) + 0.5) * torch.finfo(dtype).eps
    scales = (torch.cat((ties, -ties)) / 1.5).float().view(1, -1, 1)
    codes = torch.full((1, 128, 33), 3.0).to(device, torch.float8_e4m3fn)
    exact = 3 * scales.double().expand(1, 128, 32)
    assert not torch.equal(exact.float().to(dtype), _nearest(exact, dtype))
    weight = Weight.fp8(codes[..., 1:], scales.to(device), (1, 32))
    _assert_same(weight.dequantize(dtype=dtype).cpu(), _nearest(exact, dtype))


def test_dequantize_refuses_other_dtypes():
    with pytest.raises(TypeError, match=r"dtype is torch.int8; expected torch.float32"):
        Weight.dense(torch.ones(1, 8, 8)).dequantize(dtype=torch.int8)


def test_dequantize_with_two_global_scales():
    weight = random_weight(Draw("cpu"), "nvfp4", (2, 6, 32))
    weight = Weight.nvfp4(weight.values, weight.scales, torch.tensor([[1.0, 2.0], [4.0, 8.0]]))
    _assert_same(weight.dequantize()[1], oracle.matrix(weight, 1))


# The RMS error of rounding normal values to each grid, with a little room.
QUANTISED = [
    ("mxfp4", {}, 0.116),
    ("nvfp4", {}, 0.098),
    ("int4", {}, 0.105),
    ("int4", {"group": 352}, 0.128),
    ("fp8", {}, 0.028),
    ("fp8", {"block": (1, 352)}, 0.028),
    ("fp8", {"block": (200, 352)}, 0.028),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("format", "options", "limit"), QUANTISED, ids=str)
def test_quantize(device, format, options, limit, dtype):
    sizes = torch.tensor([1e-3, 1, 300], device=device)[:, None, None]
    values = (Draw("cpu").normal(3, 352, 200).to(device) * sizes).to(dtype).mT
    before = values.clone()
    weight = quantize(values, format, **options)
    assert (weight.format, weight.shape, weight.device) == (format, values.shape, values.device)
    assert same_bits(values, before)
    for expert, matrix in enumerate(values.double()):
        assert (oracle.matrix(weight, expert) - matrix).norm() / matrix.norm() < limit


def test_mxfp4_rounds_as_ml_dtypes_does():
    values = torch.arange(-7 * 64 + 1, 7 * 64).repeat_interleave(32).view(1, -1, 32) / 64
    values[..., 0] = 6
    expected = values.clamp(-6, 6).numpy().astype(ML_DTYPES["e2m1"]).astype(np.float32)
    _assert_same(quantize(values, "mxfp4").dequantize(), torch.from_numpy(expected))


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_quantising_twice_changes_nothing(format):
    once = quantize(Draw("cpu").normal(2, 130, 160), format).dequantize()
    torch.testing.assert_close(quantize(once, format).dequantize(), once, rtol=3e-7, atol=0)


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "nvfp4", "int4"])
def test_quantize_extremes(format):
    sizes = torch.tensor([0, 1e-42, 1e-30, 1e30, torch.finfo(torch.bfloat16).max])[:, None, None]
    values = Draw("cpu").uniform(-1, 1, 5, 4, 64) * sizes
    values[:, 0] = 0
    values[:, 1, :2] = sizes[:, 0] * torch.tensor([1, -1])
    result = quantize(values, format).dequantize()
    assert (result[:, 0] == 0).all()
    assert ((result.double() - values).abs() <= 0.26 * sizes + 1e-37).all()
    assert quantize(values[:0], format).dequantize().shape == (0, 4, 64)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_borrows_its_tensors(format):
    made = random_weight(Draw("cpu"), format, (2, 8, 64))
    tensors = [each for each in (made.values, made.scales, made.global_scale, made.zeros) if each is not None]
    weight = getattr(Weight, made.format)(*tensors)
    assert weight.values.data_ptr() == tensors[0].data_ptr()
    assert weight.nbytes == sum(each.nbytes for each in tensors)
    assert weight.to("cpu") is weight


def test_experts_outlive_their_parameters(auto):
    problem = Case("dense").build(auto.device)
    expected = oracle.moe(*problem)
    values, bias = (
        torch.nn.Parameter(each.clone()) for each in (problem.experts.down.values, problem.experts.down_bias)
    )
    problem = problem.with_experts(down=Weight.dense(values), down_bias=bias)
    addresses = values.data_ptr(), bias.data_ptr()
    values.data, bias.data = torch.zeros_like(values), torch.zeros_like(bias)
    gc.collect()
    assert (problem.experts.down.values.data_ptr(), problem.experts.down_bias.data_ptr()) == addresses
    auto.check(problem, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_copies_are_independent(auto, format):
    problem = Case(format, input_precision="fp8").build("cpu")
    scales = (torch.tensor([0.01]), torch.full((4,), 0.02))
    experts = problem.with_experts(input_scales=scales).experts.shard(ep=(1, 2))
    expected = oracle.moe(*problem._replace(experts=experts)).to(auto.device)
    saved = io.BytesIO()
    torch.save(experts, saved)
    copies = [copy.deepcopy(experts), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    experts.down.values.view(torch.uint8).zero_()
    experts.down_bias.zero_()
    for each in copies:
        moved = type(problem)(*(part.to(auto.device) for part in problem._replace(experts=each)))
        auto.check(moved, expected)


def test_the_public_names_load():
    assert all(getattr(turnout, name) for name in turnout.__all__)
