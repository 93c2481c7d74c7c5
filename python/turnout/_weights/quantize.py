"""Round-to-nearest quantisation into each packed format."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from turnout import _arguments
from turnout._weights import codes as _codes
from turnout._weights.weight import Weight

_FORMATS = ("mxfp4", "fp8", "nvfp4", "int4")
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def quantize(
    values: Tensor, format: str, *, block: tuple[int, int] | None = None, group: int | None = None
) -> Weight:
    """Rounds finite bf16, fp16 or fp32 [E, N, K] to a packed format, on its device, one expert at a time.

    Args:
        format: "mxfp4", "fp8", "nvfp4" or "int4".
        block: for "fp8", the (rows, columns) that share a scale. Defaults to (128, 128).
        group: for "int4", the columns that share a scale. Defaults to the largest of 128, 64 and 32 that
            divides K.
    """
    if format not in _FORMATS:
        raise ValueError(f"quantize: format is {format!r}; expected one of {', '.join(map(repr, _FORMATS))}.")
    for name, option, owner in (("block", block, "fp8"), ("group", group, "int4")):
        if option is not None and format != owner:
            raise ValueError(f"quantize: {name} is {option!r}; expected None, since only {owner!r} takes it.")
    if _arguments.tensor("values", values).dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"quantize: values is {values.dtype}; expected bfloat16, float16 or float32.")
    if values.dim() != 3:
        raise ValueError(
            f"quantize: values has {values.dim()} dimensions {list(values.shape)}; "
            "expected [experts, rows, columns]."
        )
    columns = values.shape[2]
    unit = _codes.NVFP4_BLOCK if format == "nvfp4" else _codes.MXFP4_BLOCK
    if columns % unit != 0:
        raise ValueError(
            f"quantize: values has {columns} columns; expected a multiple of {unit} for {format}."
        )
    weight, encode = _prepare(values, format, block, group)
    if values.numel() > 0 and not values.is_meta:
        for expert, matrix in enumerate(values.detach()):
            if not matrix.isfinite().all():
                raise ValueError(f"quantize: values[{expert}] holds NaN or infinity; expected finite values.")
            for held, part in zip(weight._tensors.values(), encode(matrix.float().contiguous()), strict=True):
                held[expert] = part
    return weight


def _prepare(
    values: Tensor, format: str, block: tuple[int, int] | None, group: int | None
) -> tuple[Weight, Callable[[Tensor], tuple[Tensor, ...]]]:
    """A Weight over new memory, and the function that gives its tensors for one expert."""
    experts, rows, columns = values.shape

    def per_row(width: int, dtype: torch.dtype) -> Tensor:
        return values.new_empty((experts, rows, columns // width), dtype=dtype)

    if format == "mxfp4":
        return Weight.mxfp4(per_row(2, torch.uint8), per_row(_codes.MXFP4_BLOCK, torch.uint8)), _mxfp4
    if format == "nvfp4":
        scales = per_row(_codes.NVFP4_BLOCK, torch.float8_e4m3fn)
        return Weight.nvfp4(
            per_row(2, torch.uint8), scales, values.new_empty(experts, dtype=torch.float32)
        ), _nvfp4
    if format == "int4":
        width = math.gcd(columns, 128) if group is None else _arguments.integer("group", group)
        if width <= 0 or width % 32 != 0 or columns % width != 0:
            raise ValueError(f"quantize: group is {width}; expected a multiple of 32 that divides {columns}.")
        weight = Weight.int4(per_row(8, torch.int32), per_row(width, values.dtype))
        return weight, lambda matrix: _int4(matrix, width, values.dtype)
    tile = (128, 128) if block is None else _arguments.integer_pair("block", block, "(rows, columns)")
    if min(tile) <= 0:
        raise ValueError(f"quantize: block is {tile}; expected positive sizes.")
    scales = values.new_empty(
        (experts, math.ceil(rows / tile[0]), math.ceil(columns / tile[1])), dtype=torch.float32
    )
    return Weight.fp8(per_row(1, torch.float8_e4m3fn), scales, tile), lambda matrix: _fp8(matrix, tile)


def _mxfp4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    blocks = matrix.unflatten(1, (-1, _codes.MXFP4_BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    # The scale puts the largest value in [3.5, 7), which rounds to 4 or 6: adding a quarter to the mantissa
    # carries into the exponent from 7 upwards. The cap keeps 6 * scale finite.
    exponents = ((largest.view(torch.int32) + (1 << 21)) >> 23) - 2
    scales = exponents.clamp_(0, _codes.E8M0_BIAS + 125).to(torch.uint8)
    codes = _codes.e2m1_codes(blocks / _codes.scale_values(scales))
    return _codes.pack_nibbles(codes.flatten(1)), scales.squeeze(-1)


def _nvfp4(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    blocks = matrix.unflatten(1, (-1, _codes.NVFP4_BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    global_scale = (largest.max() / (_codes.E2M1_MAX * _codes.E4M3_MAX)).clamp_(min=_SMALLEST_SCALE)
    scales = _codes.e4m3_codes(largest / _codes.E2M1_MAX / global_scale)
    codes = _codes.e2m1_codes(blocks / (scales.float() * global_scale).clamp_(min=_SMALLEST_SCALE))
    return _codes.pack_nibbles(codes.flatten(1)), scales.squeeze(-1), global_scale


def _int4(matrix: Tensor, group: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    groups = matrix.unflatten(1, (-1, group))
    # 7.5 spreads the sixteen codes evenly over the group's range. The cap keeps -8 * scale finite.
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp_(max=torch.finfo(dtype).max / 8).to(dtype)
    steps = (groups / scales.float().clamp(min=_SMALLEST_SCALE)).round_().clamp_(-8, 7)
    codes = (steps + _codes.INT4_OFFSET).to(torch.uint8).flatten(1)
    return _codes.pack_nibbles(codes).view(torch.int32), scales.squeeze(-1)


def _fp8(matrix: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    rows, columns = matrix.shape
    block = (min(block[0], rows), min(block[1], columns))
    padded = torch.nn.functional.pad(matrix.abs(), (0, -columns % block[1], 0, -rows % block[0]))
    largest = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3))
    scales = (largest / _codes.E4M3_MAX).clamp_(min=_SMALLEST_SCALE)
    return _codes.e4m3_codes(matrix / _codes.spread(scales, block, (rows, columns))), scales
