"""Python arguments in the binding's terms. Only what C++ cannot see is checked here."""

from __future__ import annotations

import enum
import functools
import numbers
import operator
from typing import SupportsIndex, TypeVar

import numpy
import torch
from torch import Tensor

from turnout import _native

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

_read = _native.Reader(Tensor).read
_DEFAULT_MOE_OPTIONS = _native.MoeOptions(False, False, "")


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


def view(name: str, value: Tensor, meta: bool = False) -> _native.View:
    """`value` as a C++ TensorView. With `meta` it must be a meta tensor, and is described as if on GPU 0."""
    return (None if meta else _read(value)) or _described(name, value, meta)


def _described(name: str, value: Tensor, meta: bool) -> _native.View:
    """A meta tensor's view, or else the reason that `_read` gave none."""
    shape = tensor(name, value).shape
    if len(shape) > _native.max_rank:
        raise ValueError(
            f"{name} has {len(shape)} dimensions {list(shape)}; expected at most {_native.max_rank}."
        )
    dtype = dtype_code(name, value.dtype)
    if value.layout is not torch.strided:
        raise ValueError(f"{name} has layout {value.layout}; expected torch.strided.")
    if meta and value.is_meta:
        address = _META_ADDRESS + int(value.storage_offset()) * value.itemsize
        return _native.View.described(address, dtype, 0, shape, value.stride())
    if meta or not (value.is_cuda or value.is_cpu):
        expected = "meta, like the tensors it goes with" if meta else "the CPU or a CUDA device"
        raise ValueError(f"{name} is on {value.device}; expected {expected}.")
    raise wrong_type(name, value, "a tensor with memory of its own")


def optional_view(name: str, value: Tensor | None, meta: bool = False) -> _native.View | None:
    return None if value is None else view(name, value, meta)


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


@functools.cache
def _members(choices: type[_Enum]) -> dict[str, _Enum]:
    return dict(choices.__members__)


def choice(name: str, value: str, choices: type[_Enum]) -> _Enum:
    members: dict[str, _Enum] = _members(choices)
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
        return _DEFAULT_MOE_OPTIONS
    return _native.MoeOptions(
        flag("gate_input", gate_input), flag("batch_invariant", batch_invariant), kernel_name(kernel)
    )


def route_options(
    score: str = "softmax",
    normalize: bool = True,
    epsilon: float = 0.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> _native.RouteOptions:
    return _native.RouteOptions(
        choice("score", score, _native.Score),
        flag("normalize", normalize),
        real("epsilon", epsilon),
        optional_view("bias", bias),
        integer("groups", groups),
        integer("top_groups", top_groups),
        real("scale", scale),
    )


def current_stream(on: _native.View) -> int:
    ordinal = on.ordinal
    # What torch.compile's own launchers call; torch.cuda.current_stream builds an object on every call.
    return 0 if ordinal < 0 else torch._C._cuda_getCurrentRawStream(ordinal)
