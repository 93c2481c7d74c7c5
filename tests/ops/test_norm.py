"""The values of `rms_norm`."""

import math

import pytest

import oracle
import turnout
from ops.cases import DTYPES, Draw
from ops.harness import LAYOUTS, Guarded, assert_rounded_once, assert_same, inside_poison
from ops.linear_harness import TOKENS_BY_COLUMNS, among_nan


def _call(device, tokens=5, columns=264, dtype="bf16", terms=3):
    draw = Draw(device)
    sizes = 2 ** draw.uniform(-6, 6, tokens, 1)
    call = {"x": draw.normal(tokens, columns) * sizes, "weight": draw.normal(columns)}
    call |= {name: draw.normal(tokens, columns) * sizes for name in ("residual", "pending")[: terms - 1]}
    return {name: among_nan(each.to(DTYPES[dtype])) for name, each in call.items()} | {"epsilon": 1e-3}


def _check(call, **outputs):
    x, (exact, summed) = call["x"], oracle.rms_norm(**call)
    own = {name: Guarded(x.shape, x.dtype, x.device) for name in ["out"] + ["summed"] * ("residual" in call)}
    outputs = {name: each.tensor for name, each in own.items()} | outputs
    assert turnout.rms_norm(**call, **outputs) is outputs["out"]
    assert_rounded_once("out", outputs["out"], exact, x.dtype, TOKENS_BY_COLUMNS)
    if outputs.get("summed") is not None:
        assert_same("summed", outputs["summed"], summed, TOKENS_BY_COLUMNS)
    for name, each in own.items():
        each.assert_intact(name)
    return outputs["out"]


@pytest.mark.sanitize
@pytest.mark.parametrize("terms", [1, 2, 3])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [8, 24, 256, 264, 2048, 2880, 4104, 8192, 8200, 40_008])
def test_row_lengths(device, columns, dtype, terms):
    _check(_call(device, 3, columns, dtype, terms))


@pytest.mark.parametrize("tokens", [1, 33, 70_001])
def test_token_counts(device, tokens):
    _check(_call(device, tokens, 8))


@pytest.mark.parametrize("columns", [264, 40_008])
@pytest.mark.parametrize(
    ("out", "summed"),
    [
        ("x", "residual"),
        ("residual", "x"),
        ("x", "pending"),
        ("x", None),
        ("residual", None),
        ("pending", None),
    ],
)
def test_in_place(device, out, summed, columns):
    call = _call(device, columns=columns)
    _check(call, out=call[out], summed=call.get(summed))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_arguments(device, layout):
    call = _call(device)
    call |= {name: LAYOUTS[layout](call[name]) for name in ("x", "weight", "residual", "pending")}
    (out, out_rows), (summed, summed_rows) = (inside_poison(call["x"], 8, after) for after in (8, 24))
    _check(call, out=out, summed=summed)
    for rows in (out_rows, summed_rows):
        assert rows.isnan().sum() == rows.numel() - out.numel()


@pytest.mark.parametrize(("dtype", "size"), [("bf16", 2.0**-40), ("bf16", 2.0**40), ("fp16", 100.0)])
def test_squares_beyond_the_range_of_fp16(device, dtype, size):
    call = _call(device, dtype=dtype, terms=1)
    call["x"].mul_(size)
    _check(call | {"epsilon": 0.0})


def test_a_row_of_zeros_and_a_row_with_nan_keep_to_themselves(device):
    call = _call(device, terms=1)
    call["x"][1], call["x"][3, 200] = 0, math.nan
    out = _check(call)
    assert (out[1] == 0).all()
    assert out.isnan().any(1).tolist() == [False, False, False, True, False]


def test_a_tokens_bits_do_not_depend_on_its_batch(device):
    call = _call(device, 300, 2880, "fp16", terms=1)
    whole = turnout.rms_norm(**call)
    for part in (slice(1), slice(5, 9), slice(100, 140)):
        alone = turnout.rms_norm(**call | {"x": call["x"][part]})
        assert_same(f"{part} alone", alone, whole[part], TOKENS_BY_COLUMNS)


def test_no_tokens(device):
    assert turnout.rms_norm(**_call(device, 0)).shape == (0, 264)
