"""What runs in vLLM's workers, which import this as their extension: the loader, and the look at what ran."""

import collections
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_inspection import collect_layer_backends
from vllm.platforms import current_platform

from turnout import _devices, _native
from turnout.bench.engine import weights

LOAD_FORMAT = "turnout_random"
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


class RandomLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        config = json.loads(Path(model_config.model, "config.json").read_bytes())
        model.load_weights(weights.draw(config, torch.device(current_platform.device_type)))


class _CallCounter:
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


register_model_loader(LOAD_FORMAT)(RandomLoader)
_COUNTER = _CallCounter()


def _is_turnouts(layer: Any) -> bool:
    parts = (getattr(layer, name, None) for name in ("quant_method", "impl"))
    classes = [type(part) for part in parts]
    if hasattr(layer, "get_attn_backend"):
        classes += [type(layer), layer.get_attn_backend()]
    return any(each.__module__.startswith("turnout.") for each in classes)


class Extension:
    def turnout_report(self: Any) -> dict[str, Any]:
        """Ends the counting, so that it costs the timed calls nothing."""
        model = self.get_model()
        modules = dict(model.named_modules())
        layers = collections.defaultdict(list)
        for group in collect_layer_backends(model):
            for name in group.modules:
                if group.kind != "linear":
                    layers[group.kind, group.backend, _is_turnouts(modules[name])].append(name)
        device = torch.device(self.device)
        uuid = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else ""
        return {
            "device": _devices.model_name(device),
            "card": hashlib.sha256(str(uuid).encode()).hexdigest()[:8],
            "layers": [[*key, names] for key, names in layers.items()],
            "calls": _COUNTER.stop(),
        }
