"""The file of kernels' times that `turnout tune` writes."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import torch

from turnout import _arguments, _devices, _native

_T = TypeVar("_T")

FORMAT = "turnout-tuning"
FORMAT_VERSION = 1
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
# A layer's times take about 2 kB.
_MAX_BYTES = 2**22
_MAX_TOKENS = 2**23
_MAX_MICROSECONDS = 1e12

Times = dict[str, float]
"""The microseconds of each kernel that applied."""


@dataclasses.dataclass(frozen=True)
class Shape:
    """Experts that agree in these can use each other's times."""

    experts: int
    global_experts: int
    hidden: int
    intermediate: int
    weights: str
    inputs: str

    def __str__(self) -> str:
        return (
            f"{self.experts} of {self.global_experts} experts with hidden {self.hidden}, intermediate "
            f"{self.intermediate}, {self.weights} weights and {self.inputs} inputs"
        )


@dataclasses.dataclass(frozen=True)
class LayerTimes:
    shape: Shape
    top_k: int
    dtype: str
    microseconds: dict[int, Times]
    """By batch size."""


@dataclasses.dataclass(frozen=True)
class Environment:
    """Where the times were taken. Only the device must match where they are used."""

    turnout: str
    device: str
    kernels: list[str]

    @classmethod
    def of(cls, device: torch.device) -> Environment:
        return cls(_native.__version__, _devices.model_name(device), _devices.kernel_names(device))


@dataclasses.dataclass(frozen=True)
class Tuning:
    name: str
    """The path of its file, for messages."""
    environment: Environment
    layers: list[LayerTimes]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """By position, since the first release's pickles have other names for the fields."""
        Tuning.__init__(self, *state.values())

    @classmethod
    def read(cls, path: str | os.PathLike[str], device: torch.device) -> Tuning:
        """Refuses a file that is damaged, or was timed on another model of device."""
        if not isinstance(path, str | os.PathLike):
            raise _arguments.wrong_type("tuning", path, "the path of a file from `turnout tune`")
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        try:
            tuning = cls(os.fspath(path), *_parse(content))
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} cannot be used as a tuning: {error}") from None
        tuning.check_device(device)
        return tuning

    def check_device(self, device: torch.device) -> None:
        if device.type == "meta":
            raise ValueError(f"{self.name} was given for meta; expected the CPU or a CUDA device.")
        if (then := self.environment.device) != (now := _devices.model_name(device)):
            raise ValueError(
                f"{self.name} is stale: it was timed on {then}, and {device} is {now}. "
                "Run `turnout tune` again."
            )

    def require(self, shape: Shape, top_k: int, dtype: torch.dtype | None) -> None:
        """Refuses a file that has this shape, but not this top-k and dtype. `Choices` checks the shape."""
        timed = [(layer.top_k, DTYPES[layer.dtype]) for layer in self.layers if layer.shape == shape]
        if timed and not any(k == top_k and dtype in (None, each) for k, each in timed):
            wanted = f"top-{top_k}" + ("" if dtype is None else f" in {dtype}")
            held = ", ".join(f"top-{k} in {each}" for k, each in timed)
            raise ValueError(f"{self.name} has no times for {wanted}; it has them for {held}.")

    def to_json(self) -> bytes:
        document = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(self.environment),
            "layers": [dataclasses.asdict(layer) for layer in self.layers],
        }
        return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


def _parse(content: bytes) -> tuple[Environment, list[LayerTimes]]:
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it has more than {_MAX_BYTES} bytes.")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON, or is cut off ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it has no "format": "{FORMAT}"; expected a file from `turnout tune`.')
    if (version := _field(document, "format_version", int)) != FORMAT_VERSION:
        raise ValueError(f"format_version is {version}; this Turnout reads {FORMAT_VERSION}.")
    kernels = [_checked("a kernel", each, str) for each in _field(document, "kernels", list)]
    layers = [_checked("a layer", each, dict) for each in _field(document, "layers", list)]
    environment = Environment(_field(document, "turnout", str), _field(document, "device", str), kernels)
    return environment, [_layer_times(layer) for layer in layers]


def _layer_times(layer: dict[str, Any]) -> LayerTimes:
    stored = _field(layer, "shape", dict)
    shape = Shape(**{name: _field(stored, name, kind) for name, kind in get_type_hints(Shape).items()})
    if not 1 <= (top_k := _field(layer, "top_k", int)) <= _native.max_top_k:
        raise ValueError(f"top_k is {top_k}; expected 1 to {_native.max_top_k}.")
    if (dtype := _field(layer, "dtype", str)) not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}; expected {' or '.join(DTYPES)}.")
    microseconds = {}
    for tokens, times in _field(layer, "microseconds", dict).items():
        if not (tokens.isdecimal() and 1 <= int(tokens) <= _MAX_TOKENS):
            raise ValueError(f"a batch size is {tokens!r:.40}; expected 1 to {_MAX_TOKENS}.")
        for kernel, time in _checked(f"the batch of {tokens}", times, dict).items():
            if type(time) not in (int, float) or not 0 < time < _MAX_MICROSECONDS:
                raise ValueError(f"{kernel} takes {time!r:.40} at {tokens} tokens; expected a positive time.")
        microseconds[int(tokens)] = times
    return LayerTimes(shape, top_k, dtype, microseconds)


def _field(record: dict[str, Any], name: str, kind: type[_T]) -> _T:
    if name not in record:
        raise ValueError(f'"{name}" is missing.')
    return _checked(name, record[name], kind)


def _checked(name: str, value: Any, kind: type[_T]) -> _T:
    if type(value) is not kind or (kind is not int and not value):
        raise ValueError(
            f"{name} is {value!r:.40}; expected {'an' if kind is int else 'a non-empty'} {kind.__name__}."
        )
    return value
