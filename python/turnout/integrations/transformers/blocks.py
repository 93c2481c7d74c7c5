"""Turnout's block in a transformers model, and the quantizer that puts it there.

That takes the stock blocks out while the model is still on meta, so they never hold memory and can never run.
"""

import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from turnout.checkpoint.encodings import KV_SCALES
from turnout.layer import MoeLayer

OUTSIDE_TEXT = r"^(?!model\.(layers|embed_tokens|norm)\.|lm_head\.)"
_METHOD = "turnout"


class _NoGradient(torch.autograd.Function):
    """Without this, a backward pass would quietly go round the block by its residual connection."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: MoeLayer) -> Tensor:
        return layer.forward(x, out=torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("Turnout is for inference: no gradient flows through its MoE layers.")


class TurnoutBlock(nn.Module):
    """Stands where the model's own MoE block stood."""

    layer: MoeLayer
    router: nn.Module

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self._router_class: Any = type(stock.router if hasattr(stock, "router") else stock.gate)
        self._returns_scores = False

    def attach(self, layer: MoeLayer, config: transformers.PreTrainedConfig, returns_scores: bool) -> None:
        self.layer = layer
        self._returns_scores = returns_scores
        # transformers records `router_logits` by a hook on its own router, so one stays, on the same tensors.
        with torch.device("meta"):
            router: Any = self._router_class(config)
        ours = layer.router
        tensors = {
            "weight": ours.weight,
            "bias": ours.bias,
            "e_score_correction_bias": ours.options.get("bias"),
        }
        router.load_state_dict({name: tensors[name] for name in router.state_dict()}, assign=True)
        self.router = router.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        if self.router._forward_hooks:
            self.router(x.flatten(0, -2))
        out = _NoGradient.apply(x, self.layer) if x.requires_grad else self.layer(x)  # type: ignore[no-untyped-call]
        return (out, None) if self._returns_scores else out


@register_quantization_config(_METHOD)
class TurnoutConfig(QuantizationConfigMixin):
    def __init__(self, blocks: list[str], linears: list[str], wrapped: bool = False, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.blocks = blocks
        self.linears = linears
        self.wrapped = wrapped

    def get(self, key: str, default: Any = None) -> Any:
        """transformers reads a model's own quantisation config as a dict."""
        return getattr(self, key, default)


@register_quantizer(_METHOD)
class _TurnoutQuantizer(HfQuantizer):
    quantization_config: TurnoutConfig

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        # Otherwise transformers leaves a tensor that it renames in its stored dtype.
        self.pre_quantized = not config.wrapped
        for name in config.blocks:
            model.set_submodule(name, TurnoutBlock(model.get_submodule(name)))
        modules = dict(model.named_modules())
        for name in config.linears:
            if not isinstance(modules.get(name), nn.Linear):
                raise ValueError(
                    f"{name} is quantised; Turnout reads quantised experts and linear layers only."
                )
            modules[name].weight = None
        ours = (rf"^{re.escape(name)}\." for name in (*config.blocks, *config.linears))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        others = [OUTSIDE_TEXT] if config.wrapped else []
        model._keys_to_ignore_on_load_unexpected = {*ignored, *ours, *others, KV_SCALES}

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
