"""Attention for transformers: a function for its own modules, and a module in place of its latent ones."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.compiler import is_compiling

from turnout._attention import attention
from turnout._cache import write_kv_cache
from turnout._paged_batch import Batch
from turnout.integrations.transformers.batching import PagedStep
from turnout.integrations.transformers.masks import make_mask, single_key_pages, table_mask
from turnout.mla_attention import MlaAttention, MlaCache, rotation

NAME = "turnout"
# Continuous batching switches to the second.
NAMES = (NAME, f"paged|{NAME}")


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float,
    dropout: float = 0.0,
    s_aux: Tensor | None = None,
    paged_step: PagedStep | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """For `AttentionInterface`. The tensors are [batch, heads, tokens, dim]; `s_aux` holds the sinks."""
    if dropout:
        raise ValueError(f"attention_dropout is {dropout} in training mode; expected model.eval().")
    batch, _heads, queries, _dim = query.shape
    q = query.detach().transpose(1, 2).flatten(0, 1)
    sinks = None if s_aux is None else s_aux.detach()
    if paged_step is None:
        tables, window = table_mask(attention_mask, queries, key)
        call = _attend_unpaged_operator if is_compiling() else _attend_unpaged
        out = call(q, key.detach(), value.detach(), *tables, scaling, window, sinks)
    else:
        caches = paged_step.keys_and_values(module.layer_idx)
        write_kv_cache(key[0].transpose(0, 1), value[0].transpose(0, 1), *caches, paged_step.slots)
        window = _window(module.config, module.layer_idx)
        out = attention(q, *caches, *paged_step.batch, scale=scaling, window=window, sinks=sinks)
    return out.unflatten(0, (batch, queries)), None


def _window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return (
        getattr(config, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None
    )


def _attend_unpaged(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    k_cache, v_cache = (single_key_pages(each.contiguous()) for each in (keys, values))
    return attention(
        q, k_cache, v_cache, block_table, query_starts, kv_lens, scale=scale, window=window, sinks=sinks
    )


# The pages overlap, so the compiler, which is free to copy or re-stride a tensor, must not see them.
_attend_unpaged_operator = torch.library.custom_op(
    "turnout::attend_unpaged", _attend_unpaged, mutates_args=()
)
_attend_unpaged_operator.register_fake(
    lambda q, keys, values, *_: q.new_empty((*q.shape[:2], values.shape[-1]))
)

for _name in NAMES:
    transformers.AttentionInterface.register(_name, attend)
transformers.AttentionMaskInterface.register(NAME, make_mask)


class TurnoutLatentAttention(nn.Module):
    """Stands where the model's own latent attention stood.

    A transformers cache holds each token's latent and rotary key as its one key, and the indexer's key as its
    value, so that beam search, cropping and offloading work as they are.
    """

    layer: MlaAttention

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.config = stock.config
        self.layer_idx: int = stock.layer_idx
        self._returns_indices = hasattr(stock, "skip_topk")

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Tensor | tuple[Tensor, Tensor],
        attention_mask: object = None,
        past_key_values: transformers.Cache | None = None,
        prev_topk_indices: Tensor | None = None,
        paged_step: PagedStep | None = None,
        **_: Any,
    ) -> tuple[Tensor, None] | tuple[Tensor, None, Tensor | None]:
        if self.config._attn_implementation not in NAMES:
            raise ValueError(
                f"attn_implementation is now {self.config._attn_implementation!r}, but this model's latent "
                "attention was loaded for Turnout; expected it to be given to from_pretrained."
            )
        layer, rows = self.layer, hidden_states.shape[:2]
        shape = layer._shape
        turns = (each.expand(*rows, -1).flatten(0, 1) for each in _cos_and_sin(position_embeddings))
        new = layer._project(hidden_states.detach().flatten(0, 1), *rotation(*turns))
        batch: Batch
        if paged_step is None:
            keys, index_keys = (
                each.unflatten(0, rows)[:, None].contiguous()
                for each in (torch.cat((new.latent, new.rope), -1), new.index_keys)
            )
            if past_key_values is not None:
                keys, index_keys = past_key_values.update(keys, index_keys, self.layer_idx)
            batch = table_mask(attention_mask, rows[1], keys).batch
            cache = MlaCache(keys.flatten(0, 2)[:, None], None, index_keys.flatten(0, 2)[:, None])
        else:
            batch = paged_step.batch
            cache = paged_step.latent_cache(self.layer_idx, shape.latent + shape.rope)
            layer._write(new, cache, paged_step.slots)
        indices = prev_topk_indices
        if shape.index_heads:
            indices = layer._choose(new, cache, batch) if layer._must_choose(cache, batch) else None
        out = layer._attend(new.q, cache, batch, indices).unflatten(0, rows)
        return (out, None, indices) if self._returns_indices else (out, None)


def _cos_and_sin(embeddings: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """One of each for every pair. DeepSeek-V2 gives complex numbers, and the others each value twice."""
    if isinstance(embeddings, Tensor):
        return embeddings.real, embeddings.imag
    cos, sin = embeddings
    return cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
