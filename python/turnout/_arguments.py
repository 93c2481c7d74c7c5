"""Checks of the types of Python arguments. The binding calls these too, for any value of an unusual type."""

from __future__ import annotations

import enum
import numbers
import operator
from typing import SupportsIndex, TypeVar

import numpy
import torch
from torch import Tensor

_Enum = TypeVar("_Enum", bound=enum.Enum)


def wrong_type(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}; expected {expected}.")


def tensor(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a torch.Tensor")
    return value


def mask(name: str, value: Tensor | None) -> Tensor | None:
    """As the bytes that C++ takes."""
    if value is None:
        return None
    if tensor(name, value).dtype != torch.bool:
        raise TypeError(f"{name} has dtype {dtype_name(value.dtype)}; expected bool.")
    return value.view(torch.uint8)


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
    if not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    return float(value)


def flag(name: str, value: bool) -> bool:
    """Not by truth: the string "false" would be true."""
    if not isinstance(value, numbers.Integral | numpy.bool_):
        raise wrong_type(name, value, "a bool")
    return bool(value)


def choice(name: str, value: str, choices: type[_Enum]) -> _Enum:
    members = choices.__members__
    if not isinstance(value, str) or value not in members:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, members))}.")
    return members[value]


def string(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a str or None")
    return value.encode(errors="backslashreplace").decode()  # C++ takes UTF-8, which has no lone surrogates.


def tensor_pair(name: str, value: object, meaning: str) -> tuple[Tensor, Tensor]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise wrong_type(name, value, f"two tensors {meaning}")
    return value[0], value[1]
