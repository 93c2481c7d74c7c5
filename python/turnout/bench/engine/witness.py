"""What ran in the process that holds an engine's model."""

import collections
import hashlib
from collections.abc import Callable
from typing import Any

import torch

from turnout import _devices, _native

_OPERATIONS = (
    "moe",
    "moe_from_logits",
    "attention",
    "mla",
    "sparse_mla",
    "index_top_k",
    "linear",
    "rope_attention",
)


class CallCounter:
    """Counts calls of the binding. It starts before the engine does, since graphs replay without Python."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._originals = {name: getattr(_native, name) for name in _OPERATIONS}
        for name in _OPERATIONS:
            setattr(_native, name, self._counted(name))

    def _counted(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._counts[name] += 1
            return self._originals[name](*args, **kwargs)

        return call

    def stop(self) -> dict[str, int]:
        for name, function in self._originals.items():
            setattr(_native, name, function)
        return dict(self._counts)


def report(
    device: torch.device, layers: dict[tuple[str, str, bool], list[str]], counter: CallCounter
) -> dict[str, Any]:
    """`layers` has their names by kind, back end and whether that is Turnout's.

    This ends the counting, so that it costs the timed calls nothing.
    """
    uuid = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else ""
    return {
        "device": _devices.model_name(device),
        "card": hashlib.sha256(str(uuid).encode()).hexdigest()[:8],
        "layers": [[*key, names] for key, names in layers.items()],
        "calls": counter.stop(),
    }
