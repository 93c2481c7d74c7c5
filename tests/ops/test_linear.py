"""The values of `linear`, on every kernel."""

import itertools
import math

import pytest
import torch

import oracle
import turnout
from ops.cases import DTYPES, FORMATS, VARIANTS, Draw
from ops.harness import LAYOUTS, POISON, Guarded, assert_same, captured, inside_poison
from ops.linear_harness import STEPS, LinearCase, LinearTarget, assert_product, axes_of
from turnout import Weight

BASE = LinearCase()
KINDS = (*FORMATS, "transposed")
every_kind = pytest.mark.parametrize("format", KINDS)
three_kinds = pytest.mark.parametrize("format", ["dense", "transposed", "mxfp4"])


def _sized(target, on_cpu, on_gpu):
    return on_cpu if target.device == "cpu" else on_gpu


def test_the_oracle_agrees_with_pytorch():
    call = BASE.but(format="int4", step="add_norm", bias=True).build("cpu")
    functional, matrix = torch.nn.functional, call["weight"].dequantize()[0].double()
    total = call["x"].float() + call["residual"].float()
    normed = functional.rms_norm(total.double(), [160], call["norm"].double(), 0.01)
    expected = functional.linear(normed, matrix, call["bias"].double())
    torch.testing.assert_close(oracle.linear(**call)[0], expected)
    x = Draw("cpu").normal(3, 320).double()
    expected = functional.linear(functional.silu(x[:, :160]) * x[:, 160:], matrix)
    torch.testing.assert_close(oracle.linear(x, call["weight"], activation="silu")[0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [*KINDS, *VARIANTS])
def test_every_format(linear_target, format, dtype):
    case = LinearCase(format, dtype=dtype, rows=_sized(linear_target, 136, 392), bias=True)
    for tokens, columns in _sized(linear_target, [(1, 384), (9, 160)], [(1, 2880), (13, 1152), (40, 4096)]):
        linear_target.check_case(case.but(tokens=tokens, columns=columns))


@pytest.mark.sanitize
@every_kind
def test_one_of_each(linear_target, format):
    case = LinearCase(format, rows=_sized(linear_target, 37, 211), columns=_sized(linear_target, 96, 1184))
    linear_target.check_case(case.but(tokens=3, step="add_norm", bias=True))
    linear_target.check_case(case.but(tokens=1, step="silu", dtype="fp16", fp32_out=True))
    linear_target.check_case(case.but(tokens=35, matrices=2))


@every_kind
def test_token_counts(linear_target, format):
    case = LinearCase(format, rows=_sized(linear_target, 19, 200), columns=_sized(linear_target, 64, 1056))
    for tokens in (1, 2, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, _sized(linear_target, 70, 333)):
        linear_target.check_case(case.but(tokens=tokens, bias=True))


@every_kind
def test_row_counts(linear_target, format):
    case = LinearCase(format, columns=_sized(linear_target, 32, 288), bias=True)
    for rows in (1, 2, 7, 8, 15, 16, 17, 47, 48, 49, 127, 128, 129, 257, _sized(linear_target, 263, 2111)):
        linear_target.check_case(case.but(rows=rows, tokens=(1, 3, 19)[rows % 3]))


@every_kind
def test_column_counts(linear_target, format):
    """From less than one step of one warp, through each depth of the pipeline, to many turns of it."""
    counts = [32, 64, 96, 128, 160, 480, 512, 544, 1024, 1056]
    counts += _sized(linear_target, [4128], [2016, 2048, 3104, 4096, 7168, 8224, 16384, 65568])
    # Last, since a kernel that may refuse one ends the test.
    counts += {"dense": [8, 24, 72, 520], "transposed": [8, 24, 72, 520], "nvfp4": [16, 48]}.get(format, [])
    case = LinearCase(format, rows=_sized(linear_target, 9, 72))
    for index, columns in enumerate(counts):
        linear_target.check_case(case.but(columns=columns, tokens=(1, 10, 4, 18)[index % 4]))


@every_kind
def test_several_work_tiles_for_each_block(linear_target, format):
    """With short K, the pipeline holds stages of several tiles at once."""
    on_gpu = [(1, 50021, 160), (16, 20011, 1056), (70, 40009, 96), (4, 6337, 2880)]
    for tokens, rows, columns in _sized(linear_target, [(2, 3001, 32)], on_gpu):
        step = "add_norm" if tokens <= 4 else None
        linear_target.check_case(LinearCase(format, tokens, rows, columns, bias=True, step=step))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "transposed", "fp8", "mxfp4"])
@pytest.mark.parametrize(("rows", "columns"), [(128, 2880), (2048, 4096), (5120, 2880), (2112, 7168)])
def test_the_plans_choice_for_the_shapes_of_models(format, rows, columns):
    for tokens in (1, 16, 17, 64):
        LinearTarget("cuda").check_case(LinearCase(format, tokens, rows, columns))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "fp8", "nvfp4", "int4_zeros"])
def test_the_largest_tiles(format):
    """On Hopper, the cluster's last block has fewer steps, and the partial sums may replace the stages."""
    for tokens, rows, columns in ((9, 9203, 3872), (32, 7601, 3872), (64, 5603, 3872), (12, 4700, 7200)):
        LinearTarget("cuda").check_case(LinearCase(format, tokens, rows, columns, bias=True))


@pytest.mark.parametrize("format", ["dense", "fp8", "mxfp4"])
def test_inputs_that_repeat_by_a_stride_of_zero(linear_target, format):
    call = BASE.but(format=format, tokens=19, matrices=3).build(linear_target.device)
    x = call["x"]
    for each in (x[:1], x[:, :1], x[:1, :1]):
        linear_target.check(call | {"x": each.expand_as(x)})


@pytest.mark.parametrize("block", [(24, 96), (5, 160), (128, 384)], ids=str)
def test_fp8_blocks_that_straddle_tiles(linear_target, block):
    rows, columns = _sized(linear_target, (29, 480), (1500, 9120))
    call = LinearCase("fp8", 11, rows, columns).build(linear_target.device)
    grid = (math.ceil(size / each) for size, each in zip((rows, columns), block, strict=True))
    scales = Draw(linear_target.device, 1).uniform(0.5, 1.5, 1, *grid) / 4096
    linear_target.check(call | {"weight": Weight.fp8(call["weight"].values, scales, block)})


@every_kind
def test_batched_weights(linear_target, format):
    """As MLA's two absorbing products are, with a matrix for each head."""
    on_gpu = [(1, 16, 512, 128), (5, 128, 128, 512), (37, 5, 51, 1056), (2, 1, 40, 64)]
    for tokens, matrices, rows, columns in _sized(linear_target, [(5, 3, 21, 64), (2, 1, 8, 32)], on_gpu):
        linear_target.check_case(LinearCase(format, tokens, rows, columns, matrices=matrices))


@pytest.mark.parametrize("tokens", [2, 20])
def test_both_halves_of_one_projection_by_head(linear_target, tokens):
    """MLA's kv_b_proj: each head's first rows serve transposed, and the rest as they lie."""
    draw = Draw(linear_target.device)
    both = (draw.normal(4, 32 + 48, 64) / 8).bfloat16()
    for values in (both[:, 32:], both[:, :32].mT):
        _, rows, columns = values.shape
        x = inside_poison(draw.normal(tokens, 4, columns).bfloat16(), 0, 16)[0]
        out, wide = inside_poison(x.new_zeros(tokens, 4, rows), 0, 8)
        linear_target.check({"x": x, "weight": Weight.dense(values)}, out=out)
        assert wide[..., rows:].isnan().all()


def test_a_global_scale_for_each_half_of_the_rows(linear_target):
    call = BASE.but(format="nvfp4", rows=106, matrices=2).build(linear_target.device)
    weight = call["weight"]
    halves = weight.global_scale[:, None] * torch.tensor([1.0, 3.0], device=weight.device)
    linear_target.check(call | {"weight": Weight.nvfp4(weight.values, weight.scales, halves)})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", FORMATS)
def test_strided_weights(linear_target, format, layout):
    call = BASE.but(format=format, matrices=2, rows=24, columns=96).build(linear_target.device)
    expected, parts = oracle.linear(**call), call["weight"]._parts()
    for name in reversed(parts):
        part = parts[name].flatten(2) if parts[name].dim() > 3 else parts[name]
        if name != "global_scale":
            strided = call["weight"]._with(parts | {name: LAYOUTS[layout](part)})
            linear_target.check(call | {"weight": strided}, expected, name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [3, 18])
def test_strided_inputs_and_output(linear_target, tokens, layout):
    call = BASE.but(tokens=tokens, rows=35, step="add_norm", bias=True).build(linear_target.device)
    call |= {name: LAYOUTS[layout](call[name]) for name in ("x", "residual", "norm", "bias")}
    out, wide = inside_poison(call["x"].new_zeros(tokens, 35), 1, 2)
    linear_target.check(call, out=out)
    assert wide[:, [0, -2, -1]].isnan().all()
    linear_target.check({"x": call["x"], "weight": call["weight"]})
    linear_target.check({"x": call["x"][:1].expand(tokens, -1), "weight": call["weight"]})


@three_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_biases(linear_target, format, dtype):
    for tokens in (2, 21):
        call = BASE.but(format=format, tokens=tokens, rows=53).build(linear_target.device)
        bias = Draw(linear_target.device, 1).normal(tokens, 53).to(dtype)
        for each in (bias[0], bias, LAYOUTS["transposed"](bias)):
            linear_target.check(call | {"bias": each}, label=f"bias with strides {each.stride()}")


@three_kinds
@pytest.mark.parametrize("fp32_out", [False, True])
def test_adding_to_the_output_in_place(linear_target, format, fp32_out):
    case = LinearCase(format, rows=_sized(linear_target, 53, 531), columns=_sized(linear_target, 96, 4096))
    for tokens in (1, 12, 40):
        call = case.but(tokens=tokens, fp32_out=fp32_out).build(linear_target.device)
        out = Draw(linear_target.device, 1).normal(tokens, case.rows)
        out = out if fp32_out else out.bfloat16()
        linear_target.check(call | {"bias": out}, out=out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["dense", "transposed", "mxfp4"])
def test_fp32_output_is_never_rounded_to_16_bits(linear_target, format, dtype):
    case = LinearCase(format, dtype=dtype, columns=_sized(linear_target, 160, 2880), bias=True, fp32_out=True)
    for tokens in (1, 24):
        call = case.but(tokens=tokens).build(linear_target.device)
        assert_product(linear_target.run(call), oracle.linear(**call), DTYPES[dtype], tolerance=2e-5)


@pytest.mark.parametrize("step", STEPS[1:])
@every_kind
def test_input_steps(linear_target, format, step):
    """On each side of the sizes up to which Hopper fuses them."""
    on_gpu = [(1, 8192), (1, 8224), (2, 4096), (2, 2880), (3, 2048), (3, 2080), (4, 32), (5, 1024), (33, 736)]
    case = LinearCase(format, rows=_sized(linear_target, 33, 300), step=step, bias=True)
    for index, (tokens, columns) in enumerate(_sized(linear_target, [(1, 288), (5, 32)], on_gpu)):
        linear_target.check_case(case.but(tokens=tokens, columns=columns, dtype=list(DTYPES)[index % 2]))


SIDE_OUTPUTS = [
    {"summed": None},
    {"normed": None},
    {"summed": None, "normed": None},
    {"summed": "residual"},
    {"summed": "x"},
    {"summed": "pending"},
    {"normed": "x"},
    {"summed": "residual", "normed": "x"},
    {"summed": "x", "normed": "residual"},
]


@pytest.mark.parametrize("places", SIDE_OUTPUTS, ids=str)
@pytest.mark.parametrize("format", ["dense", "int4"])
def test_the_norms_side_outputs(linear_target, format, places):
    """Each goes over the named input, or to memory of its own. Other inputs stay as they were."""
    on_gpu = [(1, 9001, 2880), (4, 1, 2048), (3, 700, 96), (19, 100, 1024)]
    for tokens, rows, columns in _sized(linear_target, [(3, 20, 96)], on_gpu):
        case = LinearCase(format, tokens, rows, columns, step="add_two_norm")
        call = case.build(linear_target.device)
        kept = {
            name: call[name].clone() for name in ("x", "residual", "pending") if name not in places.values()
        }
        own = {name: Guarded((tokens, columns + 8), torch.bfloat16, linear_target.device) for name in places}
        call |= {name: call[at] if at else own[name].tensor[:, :columns] for name, at in places.items()}
        linear_target.check(call, label=str(case))
        for name, each in own.items():
            each.assert_intact(name)
            assert each.tensor[:, columns:].isnan().all(), f"a kernel wrote beyond a row of {name}"
        for name, before in kept.items():
            assert_same(name, call[name], before, ("tokens", "columns"))


def test_silu_far_from_zero(linear_target):
    call = BASE.but(step="silu").build(linear_target.device)
    call["x"][:, :8] = call["x"].new_tensor([-3e38, -1e4, -100, -88, -20, 0, 20, 100])
    linear_target.check(call)


def _packed(codes):
    return codes[..., 0::2] + 16 * codes[..., 1::2]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [*FORMATS[1:], "fp8_fnuz"])
def test_every_code_is_exact(linear_target, format, dtype):
    """The tokens are the identity, so a wrong token here is a wrong column of the weight."""
    device, size = linear_target.device, _sized(linear_target, 64, 256)
    order = torch.randperm(64 * size, generator=torch.Generator().manual_seed(0)).view(1, 64, size)
    codes = (order % (256 if format.startswith("fp8") else 16)).to(device, torch.uint8)
    ones = torch.ones(1, 64, size // 32, device=device)
    if format == "fp8":
        weight = Weight.fp8(codes.where(codes % 128 != 127, 0).view(torch.float8_e4m3fn), ones, (1, 32))
    elif format == "fp8_fnuz":
        weight = Weight.fp8(codes.where(codes != 128, 0).view(oracle.FNUZ), ones, (1, 32))
    elif format == "mxfp4":
        weight = Weight.mxfp4(_packed(codes), (ones * 127).byte())
    elif format == "nvfp4":
        weight = Weight.nvfp4(_packed(codes), ones.repeat(1, 1, 2).to(torch.float8_e4m3fn), ones[0, 0, :1])
    else:
        zeros = Draw(device).bytes(*ones.shape) if format == "int4_zeros" else None
        weight = Weight.int4(_packed(codes).view(torch.int32), ones.bfloat16(), zeros)
    actual = linear_target.run({"x": torch.eye(size, dtype=DTYPES[dtype], device=device), "weight": weight})
    assert_same("out", actual.double(), oracle.matrix(weight, 0).T, axes_of(actual))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_mx"])
def test_every_scale_byte(linear_target, format, dtype):
    """Row n has byte n, NaN included. The tokens' size keeps the tested rows' results within fp32."""
    call = LinearCase(format, 2, 256, 64, dtype, fp32_out=True).build(linear_target.device)
    weight, x = call["weight"], call["x"]
    weight.scales.view(torch.uint8)[0] = torch.arange(256, device=x.device)[:, None]
    if format == "mxfp4":
        # With the two largest scales, only values below 2 stay within fp32.
        weight.values[0, 253:] &= 0b10111011
    weight.refresh()
    if format == "nvfp4":
        parts = [(1.0, slice(None))]
    else:
        top = 256 if format == "mxfp4" else 245
        parts = (
            [(2.0**30, slice(128)), (2.0**-30, slice(128, top))]
            if dtype == "bf16"
            else [(1.0, slice(20, 235))]
        )
    for size, rows in parts:
        scaled = call | {"x": x * size}
        actual, expected = linear_target.run(scaled), oracle.linear(**scaled)
        label = f"rows count from scale byte {rows.start or 0}: "
        assert_product(actual[:, rows], [each[:, rows] for each in expected], x.dtype, label)
        assert actual[:, 255].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_scales_far_apart_within_a_row(linear_target, dtype):
    """Every other block has a huge scale and zero codes, so the small blocks decide the result."""
    call = BASE.but(format="mxfp4", columns=256, dtype=dtype).build(linear_target.device)
    call["weight"].scales[..., 1::2] = 200
    call["weight"].values[:, :, 1::2] = 0
    call["weight"].refresh()
    linear_target.check(call)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
@pytest.mark.parametrize("format", ["fp8", "fp8_row", "int4", "int4_row_zeros", "nvfp4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_floating_scales_beyond_fp16(linear_target, format, size, dtype):
    call = BASE.but(format=format, dtype=dtype, fp32_out=True).build(linear_target.device)
    parts, name = call["weight"]._parts(), "global_scale" if format == "nvfp4" else "scales"
    linear_target.check(call | {"weight": call["weight"]._with(parts | {name: parts[name].float() * size})})


@pytest.mark.parametrize("size", [2.0**-40, 2.0**20])
@pytest.mark.parametrize("format", [*KINDS, "other_half"])
def test_bf16_never_passes_through_fp16(linear_target, format, size):
    call = BASE.but(format=format).build(linear_target.device)
    call["x"].mul_(size)
    linear_target.check(call)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_code_spoils_only_its_own_row(linear_target, code):
    call = BASE.but(format="fp8").build(linear_target.device)
    call["weight"].values.view(torch.uint8)[0, 9, 21] = code
    call["weight"].refresh()
    assert linear_target.check(call).isnan().sum() == 3


@pytest.mark.parametrize("step", STEPS)
@three_kinds
def test_nan_in_one_token_reaches_no_other(linear_target, format, step):
    for tokens, spoiled in ((3, 0), (4, 3), (19, 18)):
        call = BASE.but(format=format, tokens=tokens, step=step, columns=96).build(linear_target.device)
        call["x"][spoiled, 5] = math.nan
        assert linear_target.check(call).isnan().sum() == BASE.rows


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("format", ["dense", "transposed", "fp8", "int4"])
def test_batch_invariant(linear_target, format, step):
    rows, columns, tokens = _sized(linear_target, (24, 160, 20), (600, 2048, 140))
    call = LinearCase(format, tokens, rows, columns, step=step, bias=True, fp32_out=True)
    call = call.build(linear_target.device) | {"batch_invariant": True}
    whole = linear_target.check(call)
    for part in (slice(1), slice(7, 9), slice(3, 7), slice(5, 13), slice(2, 18), slice(1, 33), slice(9, 70)):
        fewer = call | {name: call[name][part] for name in call.keys() & {"x", "residual", "pending"}}
        assert_same(f"{part} alone", linear_target.run(fewer), whole[part], axes_of(whole))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "mxfp4", "nvfp4"])
def test_batch_invariant_where_the_batch_changes_the_tiles_rows(format):
    call = LinearCase(format, 70, 8700, 2048, bias=True).build("cuda") | {"batch_invariant": True}
    if format == "mxfp4":
        # A scale above 1 sends its whole warp down another path.
        call["weight"].scales[0, ::37, 5] = 129
        call["weight"].refresh()
    whole = LinearTarget("cuda").check(call)
    for tokens in (1, 16, 30, 64):
        fewer = LinearTarget("cuda").run(call | {"x": call["x"][:tokens]})
        assert_same(f"{tokens} tokens alone", fewer, whole[:tokens], axes_of(whole))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "case",
    [
        LinearCase(tokens=2000, rows=2880, columns=4096, bias=True),
        LinearCase(tokens=1729, rows=5120, columns=2880, dtype="fp16", step="add_norm"),
        LinearCase(tokens=193, rows=8712, columns=520),
        LinearCase(tokens=1700, rows=1001, columns=2048, bias=True),
        LinearCase(tokens=13000, rows=128, columns=2880, bias=True, fp32_out=True),
    ],
    ids=str,
)
def test_many_tokens_take_large_tiles_with_the_same_bits(case):
    target, call = LinearTarget("cuda"), case.build("cuda")
    assert "128 rows by 192 tokens" in str(target.plan(call))
    target.check(call)
    call["batch_invariant"] = True
    whole = target.check(call)
    for part in (slice(1), slice(100, 164), slice(-30, None)):
        fewer = call | {name: call[name][part] for name in call.keys() & {"x", "residual"}}
        assert_same(f"{part} alone", target.run(fewer), whole[part], axes_of(whole))


@pytest.mark.gpu
@pytest.mark.sanitize
def test_many_tokens_with_a_bias_each_or_one_input():
    target, call = LinearTarget("cuda"), LinearCase(tokens=400, rows=4200, columns=200).build("cuda")
    target.check(call | {"x": call["x"][:1].expand(400, -1)})
    out = Draw("cuda", 1).normal(400, 4200).bfloat16()
    target.check(call | {"bias": out}, out=out)


@every_kind
def test_the_same_bits_whatever_the_workspace_held(linear_target, format):
    rows, columns = _sized(linear_target, (24, 160), (1000, 4096))
    for tokens in (2, 40):
        call = LinearCase(format, tokens, rows, columns, step="norm", fp32_out=True).build(
            linear_target.device
        )
        first = linear_target.check(call)
        for poison in (0, POISON, 0x3C):
            assert_same("a later run", linear_target.run(call, poison=poison), first, axes_of(first))


@pytest.mark.parametrize("writer", ["copy", "rms_norm", "linear"])
@pytest.mark.parametrize("tokens", [1, 24])
def test_weights_written_by_the_launch_just_before(linear_target, tokens, writer):
    """A kernel may start before that launch ends, and Turnout's own launches let it."""
    device, (rows, columns) = linear_target.device, _sized(linear_target, (8, 32), (256, 2048))
    call = LinearCase("dense", tokens, rows, columns).build(device)
    source = LinearCase("dense", rows, columns, columns, step="norm").build(device, 1)
    values, out = call["weight"].values[0], call["x"].new_empty(tokens, rows)
    linear_target.plan(call)
    write = {
        "copy": lambda: torch.neg(source["x"], out=values),
        "rms_norm": lambda: turnout.rms_norm(source["x"], source["norm"], out=values),
        "linear": lambda: turnout.linear(**source, out=values),
    }[writer]

    def both():
        values.fill_(math.nan)
        write()
        turnout.linear(**call, out=out, kernel=linear_target.kernel)

    both()
    for run in (both, *[captured(both).replay] * 3) if device == "cuda" else (both,):
        run()
        assert_product(out, oracle.linear(**call), out.dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("step", [None, "add_norm", "silu"])
@every_kind
def test_a_ready_weight_changes_no_bits(linear_target, format, step):
    """The pipeline holds all of the first weight, a part of the second's rows, and a few of the third's."""
    for tokens, rows, columns in _sized(
        linear_target, [(2, 24, 160)], [(1, 136, 384), (3, 1064, 4224), (20, 13000, 640)]
    ):
        call = LinearCase(format, tokens, rows, columns, step=step, bias=True).build(linear_target.device)
        assert_same(
            "out",
            linear_target.run(call | {"weight_ready": True}),
            linear_target.run(call),
            axes_of(call["x"]),
        )


def test_a_ready_weight_does_not_hurry_the_read_of_x(linear_target):
    """Each product's input is the last one's output, and all of them may be resident at once."""
    device, size = linear_target.device, _sized(linear_target, 32, 1024)
    call = LinearCase("dense", 2, size, size).build(device)
    linear_target.plan(call)
    rows = call["x"].new_empty(9, 2, size)

    def chain(ready=True):
        rows.fill_(math.nan)[0] = call["x"]
        for x, out in itertools.pairwise(rows):
            turnout.linear(x, call["weight"], out=out, weight_ready=ready, kernel=linear_target.kernel)

    chain(ready=False)
    expected = rows.clone()
    assert expected.isfinite().all()
    for run in (chain, *[captured(chain).replay] * 3) if device == "cuda" else (chain,):
        run()
        assert_same("the chain", rows, expected, ("calls", "tokens", "rows"))


@pytest.mark.parametrize("format", FORMATS[1:])
def test_packed_weights_overwritten_just_before(linear_target, format):
    rows, columns = _sized(linear_target, (8, 32), (2048, 2048))
    call, other = (LinearCase(format, 2, rows, columns).build(linear_target.device, seed) for seed in (0, 1))
    linear_target.check(call)
    out, expected = call["x"].new_empty(2, rows), oracle.linear(call["x"], other["weight"])
    for part, new in zip(call["weight"]._parts().values(), other["weight"]._parts().values(), strict=True):
        part.copy_(new)
    call["weight"].refresh()
    assert_product(turnout.linear(**call, out=out, kernel=linear_target.kernel), expected, out.dtype)


def test_empty_sizes(device):
    call = BASE.but(step="add_norm", bias=True).build(device)
    x, residual, values = call["x"], call["residual"], call["weight"].values
    assert turnout.linear(**call | {"x": x[:0], "residual": residual[:0]}).shape == (0, BASE.rows)
    no_columns = turnout.linear(x[:, :0], Weight.dense(values[..., :0]), bias=call["bias"])
    assert torch.equal(no_columns, call["bias"].expand(3, -1))
    summed = torch.zeros_like(x)
    no_rows = turnout.linear(**call | {"weight": Weight.dense(values[:, :0]), "bias": None}, summed=summed)
    assert no_rows.shape == (3, 0)
    assert torch.equal(summed, x + residual)


@pytest.mark.parametrize("fp32_out", [False, True])
def test_the_call_allocates_what_it_is_not_given(device, fp32_out):
    for case in (BASE.but(step="silu", tokens=9), BASE.but(matrices=2)):
        call = case.but(fp32_out=fp32_out).build(device)
        out = turnout.linear(**call)
        assert out.dtype == (torch.float32 if fp32_out else torch.bfloat16)
        assert_product(out, oracle.linear(**call), torch.bfloat16)
