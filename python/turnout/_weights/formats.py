"""What the Python package knows of each weight format. No other module of it branches on a format's name."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from turnout._weights import codes

Format = Literal["dense", "mxfp4", "fp8", "nvfp4", "int4"]
Block = tuple[int, int]
"""The rows and columns that share a scale."""

_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class Quantizer(NamedTuple):
    """How `quantize` makes a format."""

    encode: Callable[[Tensor, Block, torch.dtype], tuple[Tensor, ...]]
    """Takes one expert's fp32 matrix, the block and the scales' dtype, and gives its part of each tensor."""
    value_dtype: torch.dtype
    scale_dtype: torch.dtype | None
    """None: that of the matrix before it was converted to fp32."""
    column_multiple: int = 32


class FormatTraits(NamedTuple):
    tensors: tuple[str, ...]
    """The tensor arguments of its constructor, in order. The first holds the values."""
    columns_per_element: int = 1
    block: Block | Literal["block", "group"] = (1, 1)
    """The block, or the keyword of `quantize` that chooses it.

    A "block" is also an argument of the constructor, and may be partial at a matrix's edge. A "group" is one
    row high and divides the row, so the shape of the scales tells its size.
    """
    quantizer: Quantizer | None = None
    optional: tuple[str, ...] = ()
    """Further tensor arguments, which may be None."""


def _quantize_mxfp4(matrix: Tensor, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    blocks = matrix.unflatten(1, (-1, block[1]))
    largest = blocks.abs().amax(-1, keepdim=True)
    # The scale puts the largest value in [3.5, 7), which rounds to 4 or 6: adding a quarter to the mantissa
    # carries into the exponent from 7 upwards. The cap keeps 6 * scale finite.
    exponents = ((largest.view(torch.int32) + (1 << 21)) >> 23) - 2
    scales = exponents.clamp_(0, codes.E8M0_BIAS + 125).to(torch.uint8)
    nibbles = codes.e2m1_codes(blocks / codes.scale_values(scales))
    return codes.pack_nibbles(nibbles.flatten(1)), scales.squeeze(-1)


def _quantize_nvfp4(matrix: Tensor, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    blocks = matrix.unflatten(1, (-1, block[1]))
    largest = blocks.abs().amax(-1, keepdim=True)
    global_scale = (largest.max() / (codes.E2M1_MAX * codes.E4M3_MAX)).clamp_(min=_SMALLEST_SCALE)
    scales = codes.e4m3_codes(largest / codes.E2M1_MAX / global_scale)
    nibbles = codes.e2m1_codes(blocks / (scales.float() * global_scale).clamp_(min=_SMALLEST_SCALE))
    return codes.pack_nibbles(nibbles.flatten(1)), scales.squeeze(-1), global_scale


def _quantize_int4(matrix: Tensor, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    groups = matrix.unflatten(1, (-1, block[1]))
    # 7.5 spreads the sixteen codes evenly over the group's range. The cap keeps -8 * scale finite.
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp_(max=torch.finfo(dtype).max / 8).to(dtype)
    steps = (groups / scales.float().clamp(min=_SMALLEST_SCALE)).round_().clamp_(-8, 7)
    nibbles = (steps + codes.INT4_OFFSET).to(torch.uint8).flatten(1)
    return codes.pack_nibbles(nibbles).view(torch.int32), scales.squeeze(-1)


def _quantize_fp8(matrix: Tensor, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = matrix.shape
    block = (min(block[0], rows), min(block[1], columns))
    padded = torch.nn.functional.pad(matrix.abs(), (0, -columns % block[1], 0, -rows % block[0]))
    largest = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3))
    scales = (largest / codes.E4M3_MAX).clamp_(min=_SMALLEST_SCALE)
    return codes.e4m3_codes(matrix / codes.expand_scales(scales, block, (rows, columns))), scales


FORMATS: dict[Format, FormatTraits] = {
    "dense": FormatTraits(("values",)),
    "mxfp4": FormatTraits(
        ("blocks", "scales"),
        columns_per_element=2,
        block=(1, 32),
        quantizer=Quantizer(_quantize_mxfp4, torch.uint8, torch.uint8),
    ),
    "fp8": FormatTraits(
        ("values", "scales"),
        block="block",
        quantizer=Quantizer(_quantize_fp8, torch.float8_e4m3fn, torch.float32),
    ),
    "nvfp4": FormatTraits(
        ("blocks", "scales", "global_scale"),
        columns_per_element=2,
        block=(1, 16),
        quantizer=Quantizer(_quantize_nvfp4, torch.uint8, torch.float8_e4m3fn, column_multiple=16),
    ),
    "int4": FormatTraits(
        ("packed", "scales"),
        columns_per_element=8,
        block="group",
        quantizer=Quantizer(_quantize_int4, torch.int32, None),
        optional=("zeros",),
    ),
}
