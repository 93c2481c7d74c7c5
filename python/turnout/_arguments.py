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

DEFAULT_MOE_OPTIONS = _native.MoeOptions(False, False, "")


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}; expected {expected}.")


def tensor(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a torch.Tensor")
    return value


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
