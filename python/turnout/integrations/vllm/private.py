"""Every reach into a name that vLLM keeps private, and every patch of vLLM. Look here first on a new release."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts


def cache_scale(layer: Any, kind: str) -> Tensor:
    """An attention layer's "k_scale" or "v_scale", on its device."""
    scale: Tensor = getattr(layer, f"_{kind}")
    return scale


def choose_moe_method_first(choose: Callable[[RoutedExperts], Any]) -> None:
    """vLLM chooses where `choose` gives None. A registered subclass would miss those of models, as gpt-oss's."""
    stock = RoutedExperts._get_quant_method
    RoutedExperts._get_quant_method = lambda layer, *arguments: choose(layer) or stock(layer, *arguments)
