"""Typed reading of a JSON object, with errors that name the key."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeVar

_T = TypeVar("_T")


class Settings:
    """`where` opens every message. A key that is null counts as absent."""

    def __init__(self, values: object, where: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{where.rstrip(':. ')} is {_brief(values)}; expected a JSON object.")
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        self.where = where

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, expected: str) -> ValueError:
        found = _brief(self.values[key]) if key in self else "missing"
        return ValueError(f"{self.where}{key} is {found}; expected {expected}.")

    def section(self, key: str) -> Self:
        return type(self)(self.values.get(key, {}), f"{self.where}{key}.")

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = 2**31 - 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self.error(key, f"an integer from {low} to {high}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if type(value) not in (int, float) or math.isnan(value):
            raise self.error(key, "a number")
        return float(value)

    def items(self, key: str, kind: type[_T]) -> list[_T]:
        value = self.values.get(key, [])
        if not isinstance(value, list) or not all(isinstance(each, kind) for each in value):
            raise self.error(key, f"a list of {kind.__name__}")
        return value

    def choice(self, key: str, choices: Collection[_T], default: _T | None = None) -> _T:
        value = self.values.get(key, default)
        for each in choices:
            if each == value:
                return each
        raise self.error(key, ("one of " if len(choices) > 1 else "") + ", ".join(map(repr, choices)))

    def refuse(self, *keys: str) -> None:
        """Refuses these keys, unless they are empty, false or zero."""
        for key in keys:
            if self.values.get(key):
                raise ValueError(
                    f"{self.where}{key} is {_brief(self.values[key])}, which Turnout does not apply."
                )

    def refuse_others(self, known: Collection[str]) -> None:
        self.refuse(*(key for key in self.values if key not in known))


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
