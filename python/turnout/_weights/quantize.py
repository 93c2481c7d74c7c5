"""Round-to-nearest quantisation into each packed format."""

import math
from typing import cast

import torch
from torch import Tensor

from turnout import _arguments
from turnout._weights.formats import FORMATS, Block, FormatTraits, Quantizer
from turnout._weights.weight import Weight


def quantize(
    values: Tensor, format: str, *, block: tuple[int, int] | None = None, group: int | None = None
) -> Weight:
    """Quantises finite bf16, fp16 or fp32 [E, N, K] to a packed format, on its device, one expert at a time.

    Args:
        format: "mxfp4", "fp8", "nvfp4" or "int4".
        block: for "fp8", the (rows, columns) that share a scale. Defaults to (128, 128).
        group: for "int4", the columns that share a scale. Defaults to the largest of 128, 64 and 32 that
            divides K.
    """
    packed = [name for name, traits in FORMATS.items() if traits.quantizer]
    if format not in packed:
        raise ValueError(f"quantize: format is {format!r}; expected one of {', '.join(map(repr, packed))}.")
    traits = FORMATS[format]
    quantizer = cast(Quantizer, traits.quantizer)
    for keyword, given in (("block", block), ("group", group)):
        if given is not None and traits.block != keyword:
            takers = " or ".join(repr(each) for each in packed if FORMATS[each].block == keyword)
            raise ValueError(
                f"quantize: {keyword} is {given!r}; expected None, since only {takers} takes it."
            )
    if _arguments.tensor("values", values).dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"quantize: values is {values.dtype}; expected bfloat16, float16 or float32.")
    if values.dim() != 3:
        raise ValueError(
            f"quantize: values has {values.dim()} dimensions {list(values.shape)}; "
            "expected [experts, rows, columns]."
        )
    experts, rows, columns = values.shape
    if columns % quantizer.column_multiple != 0:
        raise ValueError(
            f"quantize: values has {columns} columns; expected a multiple of {quantizer.column_multiple} "
            f"for {format}."
        )
    block, scale_dtype = _block_of(traits, columns, block, group), quantizer.scale_dtype or values.dtype
    weight = Weight(
        format,
        values.new_empty((experts, rows, columns // traits.columns_per_element), dtype=quantizer.value_dtype),
        values.new_empty(
            (experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])), dtype=scale_dtype
        ),
        values.new_empty(experts, dtype=torch.float32) if "global_scale" in traits.tensors else None,
        block,
    )
    if values.numel() > 0 and not values.is_meta:
        for expert, matrix in enumerate(values.detach()):
            if not matrix.isfinite().all():
                raise ValueError(f"quantize: values[{expert}] holds NaN or infinity; expected finite values.")
            parts = quantizer.encode(matrix.float().contiguous(), block, scale_dtype)
            for held, part in zip(weight._tensors.values(), parts, strict=True):
                held[expert] = part
    return weight


def _block_of(traits: FormatTraits, columns: int, block: Block | None, group: int | None) -> Block:
    if isinstance(traits.block, tuple):
        return traits.block
    if traits.block == "group":
        width = math.gcd(columns, 128) if group is None else _arguments.integer("group", group)
        if width <= 0 or width % 32 != 0 or columns % width != 0:
            raise ValueError(f"quantize: group is {width}; expected a multiple of 32 that divides {columns}.")
        return 1, width
    block = (128, 128) if block is None else _arguments.integer_pair("block", block, "(rows, columns)")
    if min(block) <= 0:
        raise ValueError(f"quantize: block is {block}; expected positive sizes.")
    return block
