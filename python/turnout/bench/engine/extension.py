"""What runs in vLLM's workers, which import this as their extension: the loader, and the look at what ran."""

import collections
import json
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_inspection import collect_layer_backends
from vllm.platforms import current_platform

from turnout.bench.engine import weights, witness

LOAD_FORMAT = "turnout_random"


class RandomLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        config = json.loads(Path(model_config.model, "config.json").read_bytes())
        model.load_weights(weights.draw(config, torch.device(current_platform.device_type)))


register_model_loader(LOAD_FORMAT)(RandomLoader)
_COUNTER = witness.CallCounter()


def _is_turnouts(layer: Any) -> bool:
    parts = (getattr(layer, name, None) for name in ("quant_method", "impl"))
    classes = [type(part) for part in parts]
    if hasattr(layer, "get_attn_backend"):
        classes += [type(layer), layer.get_attn_backend()]
    return any(each.__module__.startswith("turnout.") for each in classes)


class Extension:
    def turnout_report(self: Any) -> dict[str, Any]:
        model = self.get_model()
        modules = dict(model.named_modules())
        layers = collections.defaultdict(list)
        for group in collect_layer_backends(model):
            for name in group.modules:
                if group.kind != "linear":
                    layers[group.kind, group.backend, _is_turnouts(modules[name])].append(name)
        return witness.report(torch.device(self.device), layers, _COUNTER)
