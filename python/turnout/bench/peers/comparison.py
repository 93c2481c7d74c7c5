"""A peer's configurations, timed one against another."""

import dataclasses
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from turnout.bench.timing import Step, Timing, time_steps
from turnout.bench.workload import Call

Variants = Iterator[tuple[str, Step]]
"""Each configuration's name and calls. A setting made before a yield holds while those calls are timed."""
Prepared = Callable[[list[Call]], Variants]
"""A MoE peer that holds its own copies of the weights, ready for any batch."""

# Far above any peer's rounding, and far below the error of a layer that was set up wrongly.
_MAX_ERROR = 0.15


@dataclasses.dataclass(frozen=True)
class PeerResult:
    name: str
    version: str
    variant: str
    """The fastest configuration."""
    microseconds: float
    error: float
    weight_bytes: int
    """One copy of its weights, or of the keys that it reads."""
    routes: bool = False
    """Whether its time includes routing."""


def rotating(run: Callable[[Any, Call], Tensor], copies: list[Any], calls: list[Call]) -> Step:
    return lambda number: run(copies[number % len(copies)], calls[number])


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def version_of(module: str) -> str:
    return f"from {module} {importlib.import_module(module).__version__}"


def outcome_of(failure: Exception) -> str:
    if isinstance(failure, torch.OutOfMemoryError):
        return "ran out of memory."
    first_line = str(failure).strip().partition("\n")[0]
    return f"failed: {type(failure).__name__}: {first_line[:200]}"


def fastest(
    name: str,
    variants: Variants,
    steps: int,
    device: torch.device,
    error_of: Callable[[Timing], float],
    where: str,
    notes: list[str],
    method: str = "burst",
) -> tuple[str, float, float] | None:
    """The name, microseconds and error of the fastest variant that is correct. A failure becomes a note."""
    best: tuple[str, float, float] | None = None
    try:
        for label, step in variants:
            try:
                limit = best[1] / 1e6 if best else math.inf
                timing = time_steps(step, steps, device, give_up_above=limit, method=method)
            except Exception as failure:
                notes.append(f"{where}, {label} of {name} {outcome_of(failure)}")
                continue
            if best is None or timing.median * 1e6 < best[1]:
                if (error := error_of(timing)) <= _MAX_ERROR:
                    best = label, timing.median * 1e6, error
                else:
                    notes.append(f"{where}, {label} of {name} was left out: its error is {error:.1e}.")
    except Exception as failure:
        notes.append(f"{where}, {name} {outcome_of(failure)}")
    return best
