"""Fewer launches between Turnout's kernels. In decode, each costs more than the little work that it does."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention, eager_attention_forward

from turnout.mla_attention import rotate, rotation


class FusedNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Autocast widens a norm's result, and the model's own norms keep x's dtype.
        return super().forward(x).to(x.dtype)


def fuse_norms(model: Any) -> None:
    """One launch each, in place of eight. Those that transformers keeps in fp32 stay as they are."""
    for name, stock in list(model.named_modules()):
        if type(stock).__name__.endswith("RMSNorm") and stock.weight.dtype == model.dtype:
            norm = FusedNorm(stock.weight.shape, stock.variance_epsilon, device="meta")
            norm.weight = stock.weight
            model.set_submodule(name, norm)


def fuse_gpt_oss_attention(model: Any) -> None:
    """One projection in place of three, and three launches for RoPE in place of fourteen."""
    for layer in model.model.layers:
        layer.self_attn = FusedGptOssAttention(layer.self_attn)
    model.model.rotary_emb.register_forward_hook(_as_rotation)


def _as_rotation(
    module: nn.Module, arguments: Any, cos_and_sin: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    return rotation(*cos_and_sin)


class FusedGptOssAttention(GptOssAttention):
    def __init__(self, stock: Any) -> None:
        with torch.device("meta"):
            super().__init__(stock.config, stock.layer_idx)
        del self.q_proj, self.k_proj, self.v_proj
        parts = stock.q_proj, stock.k_proj, stock.v_proj
        rows = sum(part.out_features for part in parts)
        self.qkv_proj = nn.Linear(stock.q_proj.in_features, rows, stock.config.attention_bias, device="meta")
        joined = {
            name: torch.cat([part.state_dict()[name] for part in parts]) for name in parts[0].state_dict()
        }
        self.qkv_proj.load_state_dict(joined, assign=True)
        self.o_proj, self.sinks = stock.o_proj, stock.sinks

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        projected = self.qkv_proj(hidden_states).unflatten(-1, (-1, self.head_dim))
        turning, value = projected.split((heads + kv_heads, kv_heads), 2)
        query, key = rotate(turning, *position_embeddings).transpose(1, 2).split((heads, kv_heads), 1)
        value = value.transpose(1, 2)
        if past_key_values is not None:
            key, value = past_key_values.update(key, value, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        out, weights = attend(
            self,
            query,
            key,
            value,
            attention_mask,
            dropout=self.attention_dropout if self.training else 0.0,
            scaling=self.scaling,
            sliding_window=self.sliding_window,
            s_aux=self.sinks,
            **kwargs,
        )
        return self.o_proj(out.flatten(2)), weights
