"""AITER's enums, and the refusal of options that Turnout does not apply."""

import enum
from typing import Any, TypeVar

_Enum = TypeVar("_Enum", bound=enum.Enum)


class ActivationType(enum.IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3
    GeluTanh = 4
    Relu2 = 5


class QuantType(enum.IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


class GateMode(enum.StrEnum):
    SEPARATED = "separated"
    MOCK_GATE_ONLY = "mock_gate_only"
    GATE_ONLY = "gate_only"
    INTERLEAVE = "interleave"


def member(name: str, given: Any, allowed: tuple[_Enum, ...]) -> _Enum:
    """By name, so that an installed AITER's members do as well, however it numbers them; or else by value."""
    for each in allowed:
        if each.name == given.name if hasattr(given, "name") else each.value == given:
            return each
    raise ValueError(f"{name} is {given!r}; expected one of {', '.join(each.name for each in allowed)}.")


def refuse(call: str, **is_given: bool) -> None:
    for option, given in is_given.items():
        if given:
            raise ValueError(f"{call}: {option} is set; Turnout does not apply it, so expected its default.")
