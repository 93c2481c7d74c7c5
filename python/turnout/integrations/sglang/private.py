"""Every reach into a name that SGLang keeps private. Look here first when a release breaks the plugin."""

from typing import Any

import torch


def compressed_tensors_spec(config: Any, layer: torch.nn.Module, prefix: str) -> dict[str, Any] | None:
    """The config group of a layer's experts, or None if they are not quantised."""
    spec: dict[str, Any] | None = config._get_moe_scheme_dict(layer, prefix)
    return spec
