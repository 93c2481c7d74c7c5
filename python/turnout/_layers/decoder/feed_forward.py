"""MoE blocks and dense MLPs, as sublayers of a `Decoder`."""

from collections.abc import Callable

import torch
from torch import Tensor

from turnout._layers.decoder.projection import Norm, Projection, as_weight
from turnout._layers.decoder.stack import Step
from turnout._layers.moe import MoeLayer
from turnout._layers.products import Linear
from turnout._layers.routed_token import try_routed_token
from turnout._ops.linear import linear
from turnout._ops.moe import moe, moe_from_logits
from turnout._ops.route import route
from turnout._weights.experts import Experts


class AnyBlock:
    """The norm, and then a module's own forward."""

    sizes = None

    def __init__(self, norm: Norm, block: Callable[[Tensor], Tensor]) -> None:
        self._norm, self._block = norm, block

    def buffers(self, x: Tensor) -> None:
        return None

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None, summed: Tensor | None) -> Tensor:
        return self._block(self._norm(x, step.normed, residual, summed))


class Mlp:
    """With SiLU, in two launches."""

    def __init__(self, gate_up: Projection, down: Linear) -> None:
        self._gate_up, self._down = gate_up, Projection([down])
        self._fused = as_weight(down[0]), down[1]
        self.sizes = "mlp", gate_up.width

    def buffers(self, x: Tensor) -> Tensor:
        return x.new_empty((len(x), self._gate_up.width))

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None, summed: Tensor | None) -> Tensor:
        gate_up = self._gate_up(x, step.buffers[self.sizes], residual, summed)
        if step.tokens <= self._down.few_tokens:
            weight, bias = self._fused
            return linear(gate_up, weight, bias=bias, activation="silu", out=step.update, weight_ready=True)
        gate, up = gate_up.chunk(2, 1)
        return self._down(torch.nn.functional.silu(gate).mul_(up), step.update)


class Moe:
    """The router and the routed experts. A shared expert is in their slots, or on `linear` around them."""

    def __init__(self, norm: Norm, layer: MoeLayer) -> None:
        router = layer.router
        self._layer, self._many = layer, AnyBlock(norm, layer)
        self._norm, self._matrix = norm, (router.weight, router.holder.bias)
        self._router = Projection([self._matrix], norm)
        self._experts, self._shared, self._folded = layer.experts, layer.shared, layer._folded
        self._top_k, self._options = router.top_k, router.options
        self._shared_gate = None if layer._shared_gate is None else as_weight(layer._shared_gate)
        self.sizes = "moe", self._router.width, self._top_k, self._folded, router.fp32_logits

    @staticmethod
    def fits(layer: MoeLayer, dtype: torch.dtype) -> bool:
        router = layer.router
        return (
            not (layer._groups or layer._latent or router.needs)
            and (router.fp32_logits or router.weight.dtype == dtype)
            and (layer._shared_gate is None or layer._shared_gate.dtype == dtype)
        )

    def buffers(self, x: Tensor) -> tuple[Tensor, ...]:
        """The logits; then the slots' ids and gates: all, the routed experts', and the shared one's."""
        dtype = torch.float32 if self._layer.router.fp32_logits else x.dtype
        logits = x.new_empty((len(x), self._router.width), dtype=dtype)
        if not (self._folded or self._shared):
            return (logits,)
        ids, gates = self._layer._blank_slots(len(x))
        top_k = self._top_k
        return logits, ids, gates, ids[:, :top_k], gates[:, :top_k], ids[:, top_k:], gates[:, top_k:]

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None, summed: Tensor | None) -> Tensor:
        if step.tokens > self._router.few_tokens:
            return self._many(step, x, residual, summed)
        buffers, normed, out, shared = step.buffers[self.sizes], step.normed, step.update, self._shared
        is_alone = not self._folded and shared is None
        inputs = x, self._norm, (residual, summed), self._matrix, self._experts, self._top_k
        if not self._folded and self._shared_gate is None:
            outputs = normed, buffers[0], out
            if try_routed_token(*inputs, outputs, shared=shared, **self._options):
                return out
        logits = self._router(x, buffers[0], residual, summed, normed)
        if is_alone:
            return moe_from_logits(normed, self._experts, logits, self._top_k, out=out, **self._options)
        _, ids, gates, routed_ids, routed_gates, shared_ids, shared_gates = buffers
        if self._shared_gate is not None:
            torch.sigmoid(linear(normed, self._shared_gate).expand_as(shared_gates), out=shared_gates)
        if shared is None:
            route(logits, self._top_k, out=(routed_ids, routed_gates), **self._options)
            return moe(normed, self._experts, ids, gates, out=out)
        if self._shared_gate is not None or not _is_plain_silu(shared):
            moe_from_logits(normed, self._experts, logits, self._top_k, out=out, **self._options)
            return out.add_(moe(normed, shared, shared_ids, shared_gates))
        gate_up = linear(normed, shared.gate_up, weight_ready=True)
        moe_from_logits(normed, self._experts, logits, self._top_k, out=out, **self._options)
        return linear(gate_up, shared.down, bias=out, activation="silu", out=out, weight_ready=True)


def _is_plain_silu(experts: Experts) -> bool:
    return (
        (experts.activation, experts.gate_layout, experts.input_precision) == ("silu", "separated", "native")
        and experts.limit is None
        and experts.gate_up_bias is None
        and experts.down_bias is None
    )
