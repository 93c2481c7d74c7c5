"""Python arguments in the binding's terms. Only what C++ cannot see is checked here."""

from __future__ import annotations

import enum
import functools
import numbers
import operator
from typing import NoReturn, SupportsIndex, TypeVar

import numpy
import torch
from torch import Tensor

from turnout import _native
from turnout._native import aligned_view as aligned_view
from turnout._native import dense_view as dense_view
from turnout._native import view as view

_Enum = TypeVar("_Enum", bound=enum.Enum)

DTYPES = {
    torch.bfloat16: _native.DType.bf16,
    torch.float16: _native.DType.fp16,
    torch.float32: _native.DType.fp32,
    torch.float64: _native.DType.fp64,
    torch.float8_e4m3fn: _native.DType.e4m3,
    torch.float8_e8m0fnu: _native.DType.e8m0,
    torch.uint8: _native.DType.uint8,
    torch.int32: _native.DType.int32,
    torch.int64: _native.DType.int64,
}

# Stands for the memory of a meta tensor: not null, and aligned as a real allocation is.
_META_ADDRESS = 1 << 20

DEFAULT_MOE_OPTIONS = _native.MoeOptions(False, False, "")


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}; expected {expected}.")


def tensor(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a torch.Tensor")
    return value


def dtype_code(name: str, dtype: torch.dtype) -> _native.DType:
    code = DTYPES.get(dtype)
    if code is None:
        known = ", ".join(str(each).removeprefix("torch.") for each in DTYPES)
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
    raise wrong_type(name, value, "a tensor with memory of its own")


def _contiguous_copy(rows: Tensor) -> Tensor:
    return rows.clone(memory_format=torch.contiguous_format)


def _empty_like(rows: Tensor) -> Tensor:
    return torch.empty_like(rows, memory_format=torch.contiguous_format)


def _empty_bytes(size: int, ordinal: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu" if ordinal < 0 else f"cuda:{ordinal}")


_native.use_tensors(
    Tensor, torch.version.hip is not None, _refuse, _contiguous_copy, _empty_like, _empty_bytes
)


def meta_view(name: str, value: Tensor) -> _native.View:
    """A meta tensor, described as if on GPU 0."""
    _check_describable(name, value)
    if not value.is_meta:
        raise ValueError(f"{name} is on {value.device}; expected meta, like the tensors it goes with.")
    address = _META_ADDRESS + int(value.storage_offset()) * value.itemsize
    return _native.View.described(address, DTYPES[value.dtype], 0, value.shape, value.stride())


def optional_view(name: str, value: Tensor | None, meta: bool = False) -> _native.View | None:
    return None if value is None else (meta_view if meta else view)(name, value)


def integer(name: str, value: SupportsIndex) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, value, "an int") from None
    if not -(2**31) <= number < 2**31:
        raise ValueError(f"{name} is {number}; expected a 32-bit integer.")
    return number


def integer_pair(name: str, value: tuple[int, int], meaning: str) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is {value!r}; expected a pair {meaning}.")
    return integer(f"{name}[0]", value[0]), integer(f"{name}[1]", value[1])


def real(name: str, value: float) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    return float(value)


def flag(name: str, value: bool) -> bool:
    """Not by truth: the string "false" would be true."""
    if type(value) is not bool and not isinstance(value, numbers.Integral | numpy.bool_):
        raise wrong_type(name, value, "a bool")
    return bool(value)


def choice(name: str, value: str, choices: type[_Enum]) -> _Enum:
    members = choices.__members__
    if not isinstance(value, str) or value not in members:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, members))}.")
    return members[value]


def kernel_name(kernel: str | None) -> str:
    if kernel is not None and not isinstance(kernel, str):
        raise wrong_type("kernel", kernel, "a str or None")
    return kernel or ""


def tensor_pair(name: str, value: object, meaning: str) -> tuple[Tensor, Tensor]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise wrong_type(name, value, f"two tensors {meaning}")
    return value[0], value[1]


def moe_options(gate_input: bool, batch_invariant: bool, kernel: str | None) -> _native.MoeOptions:
    if gate_input is False and batch_invariant is False and kernel is None:
        return DEFAULT_MOE_OPTIONS
    fields = flag("gate_input", gate_input), flag("batch_invariant", batch_invariant), kernel_name(kernel)
    return _native.MoeOptions(*fields) if any(fields) else DEFAULT_MOE_OPTIONS


def route_options(
    score: str = "softmax",
    normalize: bool = True,
    epsilon: float = 0.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> _native.RouteOptions:
    try:
        options = _unbiased_route_options(score, normalize, epsilon, groups, top_groups, scale)
    except TypeError:  # It may be the cache's, for what cannot be hashed, which names no argument.
        options = None
    options = options or _unbiased_route_options.__wrapped__(
        score, normalize, epsilon, groups, top_groups, scale
    )
    return options if bias is None else options.with_bias(bias)


@functools.lru_cache(typed=True)
def _unbiased_route_options(
    score: str, normalize: bool, epsilon: float, groups: int, top_groups: int, scale: float
) -> _native.RouteOptions:
    return _native.RouteOptions(
        choice("score", score, _native.Score),
        flag("normalize", normalize),
        real("epsilon", epsilon),
        None,
        integer("groups", groups),
        integer("top_groups", top_groups),
        real("scale", scale),
    )
