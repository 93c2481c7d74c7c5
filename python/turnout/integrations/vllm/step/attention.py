"""vLLM's attention modules on Turnout's fused calls, from the norm before them to the output projection."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding

import turnout
from turnout._layers.joining import is_hooked, join_parameters
from turnout._layers.mla.short import try_short_mla
from turnout.integrations.vllm.mla import copy_rows
from turnout.integrations.vllm.step.products import (
    Norm,
    Product,
    expect,
    expect_class,
    is_dense,
    ready_linear,
)

_TABLE_LOOKUPS = (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native)


def _rope_options(module: Any) -> dict[str, Any]:
    """They hold the table, which vLLM may replace by a copy in another dtype while graphs still read it."""
    is_lookup = type(module).forward_native in _TABLE_LOOKUPS and not is_hooked(module)
    expect(is_lookup, f"its RoPE is {type(module).__name__}")
    expect(module.rotary_dim % 16 == 0, f"its RoPE rotates {module.rotary_dim} channels")
    return {"cos_sin": module.cos_sin_cache, "interleaved": not module.is_neox_style}


def _expect_impl(layer: Any, name: str) -> None:
    kind = type(layer.impl)
    expect(
        kind.__name__ == name and kind.__module__.startswith("turnout."), "its attention is not on Turnout"
    )
    expect(not is_hooked(layer), "its attention has a hook")


class GroupedAttention:
    """Three launches."""

    def __init__(self, module: Any) -> None:
        self.layer = module.attn
        _expect_impl(self.layer, "PagedImpl")
        self._qkv, self._output = Product(module.qkv_proj), Product(module.o_proj)
        self._rope = _rope_options(module.rotary_emb)
        self._norms = [Norm(getattr(module, name)) for name in ("q_norm", "k_norm") if hasattr(module, name)]
        self.max_tokens = min(self._qkv.max_tokens, self._output.max_tokens)

    def __call__(self, x: Tensor, positions: Tensor, norm: Norm, **residuals: Tensor) -> Tensor:
        qkv, impl = self._qkv(x, norm, **residuals), self.layer.impl
        mixed = qkv.new_empty((len(x), impl.num_heads, impl.head_size))
        self._attend(qkv.unflatten(1, (-1, impl.head_size)), positions, mixed)
        return self._output.reduce(self._output(mixed.flatten(1)))

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _attend(self, qkv: Tensor, positions: Tensor, out: Tensor) -> None:
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        impl = layer.impl
        options: dict[str, Any] = self._rope | {"positions": positions, "out": out}
        q, k, v = qkv.split_with_sizes((impl.num_heads, impl.num_kv_heads, impl.num_kv_heads), 1)
        if self._norms:
            q_norm, k_norm = self._norms
            options |= {"q_norm": q_norm.weight, "k_norm": k_norm.weight, "epsilon": q_norm.epsilon}
        keys, values, scales = impl.caches(layer, cache)
        options |= impl.options | scales
        turnout.rope_attention(q, k, v, keys, values, slots[: len(q)], *batch.requests, **options)


def join_latent_projections(model: Any) -> None:
    """Before the weights load. Without compressed queries, MLA has two linear layers with one input."""
    for module in model.modules():
        if type(module).__name__ == "MultiHeadLatentAttentionWrapper" and module.q_lora_rank is None:
            layers = module.q_proj, module.kv_a_proj_with_mqa
            if all(map(is_dense, layers)):
                join_parameters([each.weight for each in layers], module.q_proj.weight.device)


class LatentAttention:
    """Few tokens run in the absorbed form: three to five launches between the projections."""

    def __init__(self, owner: Any) -> None:
        self._module = module = owner.mla_attn
        expect_class(module, "MultiHeadLatentAttentionWrapper")
        expect(not module.is_sparse and module.g_proj is None, "its MLA is sparse or gated")
        self.layer = module.mla_attn
        _expect_impl(self.layer, "MlaImpl")
        self._query: tuple[Norm, Product] | None = None
        if module.q_lora_rank is None:
            self._down = Product(module.q_proj, module.kv_a_proj_with_mqa)
        else:
            self._down = Product(module.fused_qkv_a_proj)
            self._query = Norm(module.q_a_layernorm), Product(module.q_b_proj)
        self._latent_norm, self._output = Norm(module.kv_a_layernorm), Product(module.o_proj)
        self._rope = _rope_options(module.rotary_emb)
        self.max_tokens = min(self._down.max_tokens, self._output.max_tokens)
        if self._query is not None:
            self.max_tokens = min(self.max_tokens, self._query[1].max_tokens)

    def __call__(self, x: Tensor, positions: Tensor, norm: Norm, **residuals: Tensor) -> Tensor:
        module = self._module
        down, rope_dim = self._down(x, norm, **residuals), module.qk_rope_head_dim
        q, latent, rope = down.tensor_split((-module.kv_lora_rank - rope_dim, -rope_dim), 1)
        if self._query is not None:
            query_norm, query_up = self._query
            q = query_up(q, query_norm)
        options = {
            "positions": positions,
            "norm": self._latent_norm.weight,
            "epsilon": self._latent_norm.epsilon,
        }
        attend = self._absorbed if len(x) <= self.max_tokens else self._in_any_form
        if self.layer.impl.batch_invariant:
            attend = self._absorbed_in_any_graph
        values = attend(q.unflatten(1, (module.num_heads, -1)), latent, rope, options | self._rope)
        return self._output.reduce(self._output(values.flatten(1)))

    def _absorbed_in_any_graph(
        self, q: Tensor, latent: Tensor, rope: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """A piecewise graph leaves out what reads the batch, which must then write to the same memory."""
        out = q.new_empty((*q.shape[:2], self._module.v_head_dim))
        eager_break_during_capture(self._absorbed)(q, latent, rope, options, out)
        return out

    def _absorbed(
        self, q: Tensor, latent: Tensor, rope: Tensor, options: dict[str, Any], out: Tensor | None = None
    ) -> Tensor:
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        impl, key_up, value_up = layer.impl, layer.W_UK_T, layer.W_UV.mT
        q_nope, q_rope = q.tensor_split((-rope.shape[1],), 2)
        cache, slots = impl.typed(cache), slots[: len(q)]
        if impl.sinks is None and not impl.batch_invariant:
            inputs = (q_nope, q_rope), (latent, rope), cache, slots, batch.absorbed_requests
            if (values := try_short_mla(*inputs, key_up, value_up, scale=impl.scale, **options)) is not None:
                return values
        scale = impl.options(layer)["cache_scale"]
        q_rope = turnout.rope_write_mla(q_rope, latent, rope, cache, slots, cache_scale=scale, **options)
        absorbed = ready_linear(q_nope, turnout.Weight.dense(key_up.mT))
        mixed, _ = impl.forward_mqa((absorbed, q_rope), cache, batch, layer)
        return ready_linear(mixed, turnout.Weight.dense(value_up), out=out)

    def _in_any_form(self, q: Tensor, latent: Tensor, rope: Tensor, options: dict[str, Any]) -> Tensor:
        """vLLM's layer writes the cache and divides the batch, so the new rows first go to a spare page."""
        tokens, width = latent.shape
        q_rope, page = q[..., -rope.shape[1] :], q.new_empty((1, tokens, width + rope.shape[1]))
        slots = torch.arange(tokens, device=q.device)
        copy_rows(q_rope, turnout.rope_write_mla(q_rope, latent, rope, page, slots, **options))
        shape = tokens, q.shape[1] * self._module.v_head_dim
        values: Tensor = self.layer(q, page[0, :, :width], page[0, :, None, width:], output_shape=shape)
        return values
