"""One of vLLM's pre-norm decoder layers, with a forward on Turnout's fused calls."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

from turnout.integrations.vllm.step.attention import GroupedAttention, LatentAttention
from turnout.integrations.vllm.step.feed_forward import Mlp, Moe
from turnout.integrations.vllm.step.products import Norm, Residual, expect, expect_class, is_dense, terms_of


class Family(NamedTuple):
    """The names of vLLM's classes."""

    layer: str
    attention: str
    moe: str
    is_latent: bool = False


FAMILIES = {
    "GptOssModel": Family("TransformerBlock", "OAIAttention", "MLPBlock"),
    "Qwen3MoeModel": Family("Qwen3MoeDecoderLayer", "Qwen3MoeAttention", "Qwen3MoeSparseMoeBlock"),
    "DeepseekV2Model": Family("DeepseekV2DecoderLayer", "DeepseekV2MLAAttention", "DeepseekV2MoE", True),
    "Glm4MoeLiteModel": Family("Glm4MoeLiteDecoderLayer", "Glm4MoeLiteMLAAttention", "Glm4MoeLite", True),
}


class FusedLayer:
    def __init__(self, module: Any, family: Family, is_watched: bool) -> None:
        """`is_watched`: the model itself reads the residual stream between its layers."""
        expect_class(module, family.layer)
        self.module, self._is_watched = module, is_watched
        self._parameters = list(inspect.signature(module.forward).parameters)
        self._norms = Norm(module.input_layernorm), Norm(module.post_attention_layernorm)
        is_fp16 = self._norms[0].weight.dtype == torch.float16
        expect(not is_fp16 or getattr(module, "routed_scaling_factor", 1) == 1, "it rescales its fp16 values")
        attention = module.self_attn if hasattr(module, "self_attn") else module.attn
        expect_class(attention, family.attention)
        self._attention = LatentAttention(attention) if family.is_latent else GroupedAttention(attention)
        if is_moe := hasattr(module.mlp, "experts"):
            expect_class(module.mlp, family.moe)
        self._feed_forward = Moe(module.mlp) if is_moe else Mlp(module.mlp)
        self.max_tokens = min(self._attention.max_tokens, self._feed_forward.max_tokens)
        # vLLM's compiler fuses quantisation and all-reduces with the norms, which a large batch would lose.
        linears = [each for each in module.modules() if isinstance(each, LinearBase)]
        self.takes_many_tokens = all(is_dense(each) and each.tp_size == 1 for each in linears)

    def can_take(self, context: Any, tokens: int) -> bool:
        name = self._attention.layer.layer_name
        slots = context.slot_mapping.get(name)
        return (
            slots is not None
            and len(slots) >= tokens
            and (tokens > self.max_tokens or getattr(context.attn_metadata[name], "num_prefills", 0) == 0)
        )

    def forward(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Residual]:
        """The layer's update, and the residual stream without it.

        As in vLLM's compiled forward, the stream is rounded once a layer, in the norm before attention.
        """
        given = dict(zip(self._parameters, arguments, strict=False)) | keywords
        x, residual, (first, second) = given["hidden_states"], given["residual"], self._norms
        stream = x if residual is None else torch.empty_like(x)
        terms = {} if residual is None else terms_of(residual) | {"summed": stream}
        x = self._attention(x, given["positions"], first, **terms)
        if self._is_watched:
            summed = torch.empty_like(x)
            return self._feed_forward(x, second, residual=stream, summed=summed), summed
        return self._feed_forward(x, second, residual=stream), {"residual": stream, "pending": x}
