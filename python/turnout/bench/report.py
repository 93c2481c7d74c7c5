"""A run's results, and their JSON."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from turnout import _native
from turnout._arguments import dtype_name
from turnout.bench.attention_measure import AttentionResult
from turnout.bench.files import write_whole
from turnout.bench.linear_measure import LinearResult
from turnout.bench.machine import Machine
from turnout.bench.measure import Bench, Result

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class LayerReport:
    name: str
    weights: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: str
    dtype: str
    input_precision: str
    batch_invariant: bool
    method: str
    weight_bytes: int
    copies: int
    notes: list[str]
    results: list[Result]

    @classmethod
    def of(cls, bench: Bench, results: list[Result]) -> "LayerReport":
        layer, experts = bench.layer, bench.layer.experts
        return cls(
            name=layer.name,
            weights=layer.weights,
            experts=experts.count,
            top_k=layer.top_k,
            hidden=experts.hidden,
            intermediate=experts.intermediate,
            format=experts.gate_up.format,
            dtype=dtype_name(bench.dtype),
            input_precision=experts._shape().inputs,
            batch_invariant=bench.batch_invariant,
            method=bench.method,
            weight_bytes=experts.nbytes,
            copies=len(bench.copies),
            notes=list(dict.fromkeys(bench.notes)),
            results=results,
        )


def write_json(
    path: Path,
    machine: Machine,
    layers: list[LayerReport],
    attention: list[AttentionResult],
    models: Sequence[Any] = (),
    linear: Sequence[LinearResult] = (),
) -> None:
    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in fields}

    document = {
        "format_version": FORMAT_VERSION,
        "turnout": _native.__version__,
        "torch": torch.__version__,
        "machine": dataclasses.asdict(machine),
        "layers": [dataclasses.asdict(layer, dict_factory=finite) for layer in layers],
        "attention": [dataclasses.asdict(result, dict_factory=finite) for result in attention],
        "linear": [dataclasses.asdict(result, dict_factory=finite) for result in linear],
        "models": [dataclasses.asdict(model, dict_factory=finite) for model in models],
    }
    write_whole(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")
