"""The `Experts` behind a `fused_moe` call, which brings all its weights anew each time.

They are cached by address, own no memory, and hold nothing that was computed from it. An entry is used only
by a call that brings live tensors at those very addresses, so it never goes stale, and it keeps no unloaded
model alive.
"""

import functools
import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from turnout import Experts, Weight
from turnout.integrations.aiter._enums import QuantType
from turnout.integrations.aiter._fp8 import FP8_DTYPES

# Layers that one process can run without building any twice.
CACHED_LAYERS = 4096


@functools.lru_cache
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last in memory."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 1 + sum(steps) if all(shape) else 0


def check_in_storage(name: str, tensor: Tensor) -> None:
    """An offloader may have freed the storage, which an alias of the tensor would not show."""
    extent, held = _extent(tensor.shape, tensor.stride()), tensor.untyped_storage().nbytes()
    if extent and held < (needed := (int(tensor.storage_offset()) + extent) * tensor.itemsize):
        raise ValueError(f"fused_moe: {name} has a storage of {held} bytes; expected at least {needed}.")


class Activation(NamedTuple):
    """As `Experts` takes it."""

    name: str
    limit: float | None = None
    alpha: float | None = None


class Place(NamedTuple):
    """Where a tensor lies."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        return cls(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def alias(self) -> Tensor:
        nbytes = _extent(self.shape, self.strides) * self.dtype.itemsize
        storage = torch._C._construct_storage_from_data_pointer(self.address, self.device, nbytes)
        dtype = torch.uint8 if self.dtype == torch.float4_e2m1fn_x2 else self.dtype
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, self.shape, self.strides)


def _scale_grid(name: str, scales: Tensor, *shapes: tuple[int, int, int]) -> Tensor:
    """AITER reads scales as flat memory, so engines pass them in any shape."""
    for shape in shapes:
        if scales.numel() == math.prod(shape):
            return scales.view(shape)
    expected = " or ".join(str(list(shape)) for shape in shapes)
    raise ValueError(f"fused_moe: {name} has shape {list(scales.shape)}; expected the size of {expected}.")


def _weight(name: str, place: Place, scale_place: Place | None, quant_type: QuantType) -> Weight:
    values, scale_name = place.alias(), f"{name}_scale"
    if values.dim() != 3:
        raise ValueError(
            f"fused_moe: {name} has shape {list(values.shape)}; expected [experts, rows, columns]."
        )
    if (scale_place is None) != (quant_type == QuantType.No):
        state, expected = ("None", "scales") if scale_place is None else ("given", "None")
        raise ValueError(f"fused_moe: {scale_name} is {state}; expected {expected} with {quant_type.name}.")
    if scale_place is None:
        return Weight.dense(values)
    scales, (experts, rows, columns) = scale_place.alias(), values.shape
    if quant_type == QuantType.per_1x32 and values.dtype == torch.uint8:
        return Weight.mxfp4(values, _scale_grid(scale_name, scales, (experts, rows, columns // 16)))
    if values.dtype not in FP8_DTYPES:
        also = " or MXFP4" if quant_type == QuantType.per_1x32 else ""
        raise TypeError(
            f"fused_moe: {name} is {values.dtype}; expected torch.float8_e4m3fn or e4m3fnuz{also}."
        )
    if quant_type == QuantType.per_Tensor:
        # Engines may also give the gate and the up half a scale each.
        scales = _scale_grid(scale_name, scales, (experts, 1, 1), (experts, 2, 1))
        return Weight.fp8(values, scales, (rows // scales.shape[1], columns))
    block = {QuantType.per_Token: (1, columns), QuantType.per_1x32: (1, 32)}.get(quant_type, (128, 128))
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    grid = experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])
    return Weight.fp8(values, _scale_grid(scale_name, scales, grid), block)


@functools.lru_cache(maxsize=CACHED_LAYERS)
def experts_at(
    w1: Place,
    w2: Place,
    w1_scale: Place | None,
    w2_scale: Place | None,
    a1_scale: Place | None,
    a2_scale: Place | None,
    bias1: Place | None,
    bias2: Place | None,
    quant_type: QuantType,
    activation: Activation,
    input_precision: Literal["native", "fp8"],
    prefix: str,
) -> Experts:
    """`prefix` is that of the weights' names, for messages."""
    gate_up = _weight(f"{prefix}w1", w1, w1_scale, quant_type)
    down = _weight(f"{prefix}w2", w2, w2_scale, quant_type)
    is_gated = gate_up.shape[1] != down.shape[2]
    if not is_gated and activation.limit is not None:
        name = "linear_beta" if activation.name == "situ" else "swiglu_limit"
        raise ValueError(f"fused_moe: {name} is set; expected None, since w1 has no gate rows.")
    input_scales = None
    if a1_scale is not None and a2_scale is not None:
        input_scales = a1_scale.alias().view(-1), a2_scale.alias().view(-1)
    return Experts(
        gate_up,
        down,
        activation=activation.name,
        gate_layout="separated" if is_gated else "none",
        limit=activation.limit,
        alpha=activation.alpha,
        gate_up_bias=None if bias1 is None else bias1.alias(),
        down_bias=None if bias2 is None else bias2.alias(),
        input_precision=input_precision,
        input_scales=input_scales,
    )
