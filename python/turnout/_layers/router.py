"""Router: the tensors and options by which a MoE layer chooses its experts."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from turnout._layers.products import dense_product, is_few, product
from turnout._ops.operators import TensorPair
from turnout._ops.route import route


class Router:
    # As transformers' routers name them.
    _NAMES: ClassVar[tuple[str, ...]] = ("weight", "bias", "e_score_correction_bias")
    needs: ClassVar[str | None] = None
    """The argument that a call of the layer must have. Without one, `route` of `logits` is the choice."""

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
        if torch.is_autocast_enabled(x.device.type):  # It would send few tokens to another GEMM.
            with torch.autocast(x.device.type, enabled=False):
                return Router.logits(self, x)
        weight, bias = self.holder.weight, self.holder.bias
        if self.fp32_logits and is_few(x, weight, bias):
            return dense_product(x, weight[None], bias, fp32_out=True)
        if self.fp32_logits and bias is None and x.is_cuda and x.dtype == weight.dtype:
            # Products of 16-bit values are exact in fp32, so the tensor cores accumulate the same result.
            return project(x, weight, out_dtype=torch.float32)
        return project(x.float() if self.fp32_logits else x, weight, bias)

    def choose(self, x: Tensor, token_ids: Tensor | None) -> TensorPair:
        """(ids, gates), as from `route`."""
        return route(self.logits(x), self.top_k, **self.options)

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        held = {prefix + name: getattr(self.holder, name) for name in self._NAMES}
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    def replace(self, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        for name, held in self.tensors().items():
            if (new := tensors[prefix + name]) is not held:
                is_parameter = isinstance(held, nn.Parameter)
                setattr(self.holder, name, nn.Parameter(new, requires_grad=False) if is_parameter else new)

    def keep_in(self, module: nn.Module) -> None:
        """Makes transformers' router the one holder of the tensors, so that any change to its own applies."""
        module.load_state_dict(self.tensors(), assign=True)
        for name in self._NAMES:
            if not hasattr(module, name):
                setattr(module, name, None)
        self.holder = module.requires_grad_(False)


class HashRouter(Router):
    """DeepSeek-V4's first layers: the token's id chooses the experts, and the logits only weigh them."""

    _NAMES = (*Router._NAMES, "tid2eid")
    needs = "token_ids"

    def __init__(self, *arguments: Any, table: Tensor) -> None:
        """`table` is int32 [vocabulary, top_k]."""
        super().__init__(*arguments)
        self.holder.tid2eid = table

    @property
    def vocabulary(self) -> int:
        return len(self.holder.tid2eid)

    def choose(self, x: Tensor, token_ids: Tensor | None) -> TensorPair:
        assert token_ids is not None
        rows = token_ids.clamp(0, self.vocabulary - 1)
        ids = self.holder.tid2eid.index_select(0, rows)
        logits = self.logits(x).gather(1, ids.long())
        order, gates = route(logits, self.top_k, **self.options)
        # Only the host could refuse an id outside the vocabulary. Like a padded token, it gets no expert.
        return ids.gather(1, order.long()).masked_fill((rows != token_ids)[:, None], -1), gates


class ScaledRouter(Router):
    """Gemma 4's: it normalises and scales an input of its own, and scales each expert's gate."""

    _NAMES = (*Router._NAMES, "scale", "per_expert_scale")
    needs = "router_input"

    def __init__(self, *arguments: Any, scale: Tensor, per_expert_scale: Tensor, epsilon: float) -> None:
        super().__init__(*arguments)
        self.holder.scale, self.holder.per_expert_scale = scale, per_expert_scale
        self._epsilon = epsilon

    def logits(self, x: Tensor) -> Tensor:
        hidden = x.shape[1]
        normed = rms_norm(x.float(), (hidden,), eps=self._epsilon).to(x.dtype)
        return super().logits(normed * self.holder.scale.to(x.dtype) * hidden**-0.5)

    def choose(self, x: Tensor, token_ids: Tensor | None) -> TensorPair:
        ids, gates = super().choose(x, token_ids)
        return ids, gates * self.holder.per_expert_scale[ids]


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """A linear layer in x's dtype. Autocast would round it in its own way, and so choose other experts."""
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return project(x, weight, bias, out_dtype)
    if out_dtype is not None:
        return torch.mm(x, weight.T, out_dtype=out_dtype)
    return product(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
