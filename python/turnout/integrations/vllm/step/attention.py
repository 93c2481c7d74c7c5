"""vLLM's attention modules on Turnout's fused calls, from the norm before them to the output projection."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekScalingRotaryEmbedding

import turnout
from turnout._layers.joining import is_hooked, join_parameters
from turnout.integrations.vllm.step.products import Norm, Product, expect, expect_class, ready_linear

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
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        impl, options = layer.impl, dict(self._rope)
        qkv = self._qkv(x, norm, **residuals).unflatten(1, (-1, impl.head_size))
        q, k, v = qkv.split_with_sizes((impl.num_heads, impl.num_kv_heads, impl.num_kv_heads), 1)
        if self._norms:
            q_norm, k_norm = self._norms
            options |= {"q_norm": q_norm.weight, "k_norm": k_norm.weight, "epsilon": q_norm.epsilon}
        keys, values, scales = impl.caches(layer, cache)
        options |= impl.options | scales
        mixed = turnout.rope_attention(
            q, k, v, keys, values, slots[: len(x)], *batch.requests, positions=positions, **options
        )
        return self._output.reduced(mixed.flatten(1))


def join_latent_projections(model: Any) -> None:
    """Before the weights load. Without compressed queries, MLA has two linear layers with one input."""
    for module in model.modules():
        if type(module).__name__ == "MultiHeadLatentAttentionWrapper" and module.q_lora_rank is None:
            layers = module.q_proj, module.kv_a_proj_with_mqa
            if all(type(each.quant_method).__name__ == "UnquantizedLinearMethod" for each in layers):
                join_parameters([each.weight for each in layers], module.q_proj.weight.device)


class LatentAttention:
    """In the absorbed form: seven launches, or eight with compressed queries."""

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

    def __call__(self, x: Tensor, positions: Tensor, norm: Norm, **residuals: Tensor) -> Tensor:
        batch, layer, cache, slots = get_attention_context(self.layer.layer_name)
        module, impl = self._module, layer.impl
        down, rope_dim = self._down(x, norm, **residuals), module.qk_rope_head_dim
        q, latent, rope = down.tensor_split((-module.kv_lora_rank - rope_dim, -rope_dim), 1)
        if self._query is not None:
            query_norm, query_up = self._query
            q = query_up(q, query_norm)
        q_nope, q_rope = q.unflatten(1, (module.num_heads, -1)).tensor_split((-rope_dim,), 2)
        cache = impl.typed(cache)
        q_rope = turnout.rope_write_mla(
            q_rope,
            latent,
            rope,
            cache,
            slots[: len(x)],
            positions=positions,
            norm=self._latent_norm.weight,
            epsilon=self._latent_norm.epsilon,
            cache_scale=impl.options(layer)["cache_scale"],
            **self._rope,
        )
        absorbed = ready_linear(q_nope, turnout.Weight.dense(layer.W_UK_T.mT))
        mixed, _ = impl.forward_mqa((absorbed, q_rope), cache, batch, layer)
        return self._output.reduced(ready_linear(mixed, turnout.Weight.dense(layer.W_UV.mT)).flatten(1))
