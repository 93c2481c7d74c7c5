"""Router: the tensors and options by which a MoE layer chooses its experts."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

# As transformers' routers name them.
_NAMES = ("weight", "bias", "e_score_correction_bias")


class Router:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        top_k: int,
        options: dict[str, Any],
        fp32_logits: bool = False,
    ) -> None:
        """`weight` is [E, H], and `options` are the keywords of `route`."""
        self.top_k, self.fp32_logits = top_k, fp32_logits
        self._options = {name: option for name, option in options.items() if name != "bias"}
        self.holder: Any = types.SimpleNamespace(
            weight=weight, bias=bias, e_score_correction_bias=options.get("bias")
        )

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.holder.weight
        return weight

    @property
    def options(self) -> dict[str, Any]:
        bias = self.holder.e_score_correction_bias
        return self._options if bias is None else {**self._options, "bias": bias.float()}

    def logits(self, x: Tensor) -> Tensor:
        """Rounded as the model rounds them, since near ties decide which experts run."""
        weight, bias = self.holder.weight, self.holder.bias
        if self.fp32_logits and bias is None and x.is_cuda and x.dtype == weight.dtype:
            # Products of 16-bit values are exact in fp32, so the tensor cores accumulate the same result.
            return project(x, weight, out_dtype=torch.float32)
        return project(x.float() if self.fp32_logits else x, weight, bias)

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        return {prefix + name: held for name in _NAMES if (held := getattr(self.holder, name)) is not None}

    def replace(self, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        for name, held in self.tensors().items():
            if (new := tensors[prefix + name]) is not held:
                is_parameter = isinstance(held, nn.Parameter)
                setattr(self.holder, name, nn.Parameter(new, requires_grad=False) if is_parameter else new)

    def keep_in(self, module: nn.Module) -> None:
        """Makes transformers' router the one holder of the tensors, so that any change to its own applies."""
        module.load_state_dict(self.tensors(), assign=True)
        for name in _NAMES:
            if not hasattr(module, name):
                setattr(module, name, None)
        self.holder = module.requires_grad_(False)


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """A linear layer in x's dtype. Autocast would round it in its own way, and so choose other experts."""
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return project(x, weight, bias, out_dtype)
    if out_dtype is not None:
        return torch.mm(x, weight.T, out_dtype=out_dtype)
    return linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
