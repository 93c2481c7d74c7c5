"""Turnout's block in a transformers model, and the `HfQuantizer` that puts it there.

That takes the stock blocks out while the model is still on meta, so they never hold memory and can never run.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from turnout._layers.moe import MoeLayer
from turnout._layers.state import CheckedModule, check_state, foreign_key, is_assigning, load_checked
from turnout.checkpoint.encodings import KV_SCALES
from turnout.integrations.transformers import private, probe
from turnout.integrations.transformers.gradients import refusing_gradients

OUTSIDE_TEXT = r"^(?!model\.(layers|embed_tokens|norm)\.|lm_head\.)"
_METHOD = "turnout"


class TurnoutBlock(CheckedModule):
    """Stands where the model's own MoE block stood."""

    layer: MoeLayer
    router: nn.Module
    """transformers' own, since it records `router_logits` by a hook on that. It holds the layer's tensors."""

    def __init__(self, stock: nn.Module, config: transformers.PreTrainedConfig) -> None:
        super().__init__()
        self._stock_class: Any = type(stock)
        self._config = config
        self._returns_scores = False

    def stock(self) -> Any:
        """The block that this one replaces, on meta."""
        with torch.device("meta"):
            return self._stock_class(self._config)

    def attach(self, layer: MoeLayer, returns_scores: bool) -> None:
        stock = self.stock()
        self.layer, self._returns_scores = layer, returns_scores
        self.router = stock.router if hasattr(stock, "router") else stock.gate
        layer.router.keep_in(self.router)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        router = self.router
        if self._is_router_altered():
            # (logits, gates, ids), but Granite's is the other way round in the earlier releases.
            first, gates, last = self._call_router(x)
            out = self.layer._run_chosen(x, last if first.is_floating_point() else first, gates.detach())
        else:
            if router._forward_hooks:
                self._call_router(x)
            out = self.layer(x)
        if torch.is_grad_enabled():
            out = refusing_gradients(out, x, *router.parameters())
        return (out, None) if self._returns_scores else out

    def _is_router_altered(self) -> bool:
        """Whether a user's code may change its choices. transformers' own hooks only record."""
        router = self.router
        if (
            router is not self.layer.router.holder
            or router._forward_pre_hooks
            or "forward" in router.__dict__
        ):
            return True
        return not all(map(private.is_recorder, router._forward_hooks.values()))

    def _call_router(self, x: Tensor) -> Any:
        ours, rows = self.layer.router, x.flatten(0, -2)
        if self.router is not ours.holder or ours.fp32_logits or ours.weight.dtype == x.dtype:
            return self.router(rows)
        # The model has been cast, which leaves its layers as they are.
        cast = {name: tensor.to(x.dtype) for name, tensor in ours.tensors().items()}
        return torch.func.functional_call(self.router, cast, rows)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The layer moves the router's tensors, and keeps their dtypes."""
        for child in self.children() if recurse else ():
            if child is not self.layer.router.holder:
                child._apply(fn)
        return self

    def state_dict(self, *args: Any, prefix: str = "", **options: Any) -> Any:
        """With the router's tensors only once."""
        state = super().state_dict(*args, prefix=prefix, **options)
        for name in self._router_tensors():
            del state[f"{prefix}layer.{name}"]
        return state

    def _router_tensors(self) -> dict[str, Tensor]:
        return self.layer.router.tensors("router.") if hasattr(self, "layer") else {}

    def _router_for_layer(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {
            f"{prefix}layer.{name}": state_dict.get(prefix + name, held)
            for name, held in self._router_tensors().items()
        }

    def _check_state(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> None:
        """Refuses the keys of the stock block, or of an adapter on it, with `strict=False` too."""
        held = self.state_dict(prefix=prefix)
        given = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        for key in given:
            if key not in held:
                raise foreign_key(key, held, given)
        self.layer._check_state(given | self._router_for_layer(given, prefix), f"{prefix}layer.", assign)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *others: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)
        self._check_state(state_dict, prefix, is_assigning(local_metadata))
        state_dict |= self._router_for_layer(state_dict, prefix)


def check_loads(model: Any) -> None:
    """Makes a state dict that is refused change nothing, also where the model is part of another module."""
    for module in (model, model.base_model):
        # A hook is not told of `strict`.
        module.load_state_dict = functools.partial(load_checked, module)
        module.register_load_state_dict_pre_hook(_check_before_loading)


def _check_before_loading(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *_: Any
) -> None:
    check_state(module, state_dict, prefix, is_assigning(local_metadata), strict=False)


@register_quantization_config(_METHOD)
class TurnoutConfig(QuantizationConfigMixin):
    def __init__(
        self,
        blocks: list[str],
        linears: list[str],
        wrapped: bool = False,
        experts: Sequence[str] = (),
        **_: Any,
    ) -> None:
        """Each list names modules whose matrices Turnout reads."""
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.blocks = blocks
        self.linears = linears
        self.wrapped = wrapped
        self.experts = list(experts)

    def get(self, key: str, default: Any = None) -> Any:
        """transformers reads a model's own quantisation config as a dict."""
        return getattr(self, key, default)


@register_quantizer(_METHOD)
class _TurnoutQuantizer(HfQuantizer):
    quantization_config: TurnoutConfig

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        # Otherwise transformers leaves a tensor that it renames in its stored dtype.
        self.pre_quantized = not (config.wrapped or config.experts)
        for name in config.blocks:
            model.set_submodule(name, TurnoutBlock(model.get_submodule(name), model.config))
        modules = dict(model.named_modules())
        for module in map(modules.__getitem__, config.experts):
            # No longer parameters, so they are not loaded. The model's own initialiser still finds them.
            for name in probe.tensor_names(module)[:2]:
                vars(module)[name] = module._parameters.pop(name).detach()
        for name in list(model.all_tied_weights_keys):
            if name.rpartition(".")[0] in config.experts:
                del model.all_tied_weights_keys[name]
        for name in config.linears:
            if not isinstance(modules.get(name), nn.Linear | nn.Embedding):
                raise ValueError(
                    f"{name} is quantised; Turnout reads only quantised experts, linears and embeddings."
                )
            # transformers neither loads this nor misses it, and a model's own code can still initialise it.
            empty = modules[name].weight.detach()[:, :0]
            del modules[name].weight
            modules[name].register_buffer("weight", empty, persistent=False)
        ours = (rf"^{re.escape(name)}\." for name in (*config.blocks, *config.linears))
        others = [OUTSIDE_TEXT] if config.wrapped else []
        private.ignore_unexpected_keys(model, (*ours, *others, KV_SCALES))

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
