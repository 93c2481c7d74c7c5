"""Tensors as the binding's views. Importing this tells the binding how to read, copy and allocate them."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from turnout import _native
from turnout._arguments import dtype_name, tensor, wrong_type
from turnout._native import view as view

DTYPES = {
    torch.bfloat16: _native.DType.bf16,
    torch.float16: _native.DType.fp16,
    torch.float32: _native.DType.fp32,
    torch.float64: _native.DType.fp64,
    torch.float8_e4m3fn: _native.DType.e4m3,
    torch.float8_e4m3fnuz: _native.DType.e4m3fnuz,
    torch.float8_e8m0fnu: _native.DType.e8m0,
    torch.uint8: _native.DType.uint8,
    torch.int32: _native.DType.int32,
    torch.int64: _native.DType.int64,
}

# Stands for the memory of a meta tensor: not null, and aligned as a real allocation is.
_META_ADDRESS = 1 << 20


def dtype_code(name: str, dtype: torch.dtype) -> _native.DType:
    code = DTYPES.get(dtype)
    if code is None:
        known = ", ".join(map(dtype_name, DTYPES))
        raise TypeError(f"{name} is {dtype!r}; expected one of the dtypes that Turnout reads: {known}.")
    return code


def _check_describable(name: str, value: Tensor) -> None:
    shape = tensor(name, value).shape
    if len(shape) > _native.max_rank:
        raise ValueError(
            f"{name} has {len(shape)} dimensions {list(shape)}; expected at most {_native.max_rank}."
        )
    dtype_code(name, value.dtype)
    if value.layout is not torch.strided:
        raise ValueError(f"{name} has layout {value.layout}; expected torch.strided.")


def _refuse(name: str, value: Tensor) -> NoReturn:
    """Says why the binding could not read `value`."""
    _check_describable(name, value)
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on {value.device}; expected the CPU or a CUDA device.")
    if type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        steps = zip(value.shape, value.stride(), strict=True)
        needed = (
            value.storage_offset() + 1 + sum((size - 1) * step for size, step in steps)
        ) * value.itemsize
        if (held := value.untyped_storage().nbytes()) < needed:
            raise ValueError(
                f"{name} has a storage of {held} bytes, so it was freed or shrunk; expected {needed}."
            )
    raise wrong_type(name, value, "a tensor with memory of its own")


def _contiguous_copy(rows: Tensor) -> Tensor:
    return rows.clone(memory_format=torch.contiguous_format)


def _empty(like: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _empty_like(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def _empty_bytes(size: int, ordinal: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu" if ordinal < 0 else f"cuda:{ordinal}")


def _mark_written(written: list[Tensor]) -> None:
    """Tells autograd that a kernel filled these: what it saved of them is stale, and so is their history."""
    increment_version(written)
    for each in written:
        # Under no_grad, PyTorch's own writes leave the history too.
        if (
            each.requires_grad
            and torch.is_grad_enabled()
            and (each if each._base is None else each._base).grad_fn
        ):
            each.copy_(each.detach())


_native.use_tensors(
    Tensor,
    torch.version.hip is not None,
    DTYPES,
    _refuse,
    _contiguous_copy,
    _empty,
    _empty_like,
    _empty_bytes,
    _mark_written,
)


def meta_view(name: str, value: Tensor) -> _native.View:
    """A meta tensor, described as if on GPU 0."""
    _check_describable(name, value)
    if not value.is_meta:
        raise ValueError(f"{name} is on {value.device}; expected meta, like the tensors it goes with.")
    address = _META_ADDRESS + int(value.storage_offset()) * value.itemsize
    return _native.View.described(address, DTYPES[value.dtype], 0, value.shape, value.stride())


def check_readable(name: str, value: Tensor) -> None:
    """PyTorch's own operations do not check that a storage is still there."""
    if not value.is_meta:
        view(name, value)


def optional_view(name: str, value: Tensor | None, meta: bool = False) -> _native.View | None:
    return None if value is None else (meta_view if meta else view)(name, value)
