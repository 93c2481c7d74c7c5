"""Attention for transformers: a function that its own modules call."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.compiler import is_compiling
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from turnout._ops.attention import attention
from turnout._ops.cache import write_kv_cache
from turnout.integrations.transformers import private
from turnout.integrations.transformers.gradients import refusing_gradients
from turnout.integrations.transformers.masks import additive_mask, make_mask, single_key_pages, table_mask
from turnout.integrations.transformers.paged import PagedStep

NAME = "turnout"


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
    output_attentions: bool | None = None,
    indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """For `AttentionInterface`. The tensors are [batch, heads, tokens, dim]; `s_aux` holds the sinks."""
    if dropout:
        raise ValueError(f"attention_dropout is {dropout} in training mode; expected model.eval().")
    batch, _heads, queries, _dim = query.shape
    # The kernels never store the probabilities, and latent attention comes here only with its heads expanded.
    if paged_step is None and (output_attentions or hasattr(module, "kv_b_proj")):
        mask = additive_mask(attention_mask, query[:, 0].shape[:2], query.dtype)
        if indices is not None:
            # An unused choice is -1, and lands in a column that is dropped.
            chosen = torch.zeros(batch, queries, 1 + key.shape[2], dtype=torch.bool, device=key.device)
            chosen = chosen.scatter(-1, indices.long() + 1, True)[:, None, :, 1:]
            mask = mask.where(chosen, torch.finfo(mask.dtype).min)
        stock = private.eager_attention(module.config) if output_attentions else sdpa_attention_forward
        result: tuple[Tensor, Tensor | None] = stock(module, query, key, value, mask, scaling=scaling)
        return result
    q = query.detach().transpose(1, 2).flatten(0, 1)
    sinks = None if s_aux is None else s_aux.detach()
    if paged_step is None:
        tables, window, _ragged = table_mask(attention_mask, queries, key)
        call = _attend_unpaged_operator if is_compiling() else _attend_unpaged
        out = call(q, key.detach(), value.detach(), *tables, scaling, window, sinks)
    else:
        (k_cache, v_cache), tables, slots, window = paged_step[module.layer_idx]
        write_kv_cache(key[0].transpose(0, 1), value[0].transpose(0, 1), k_cache, v_cache, slots)
        out = attention(q, k_cache, v_cache, *tables, scale=scaling, window=window, sinks=sinks)
    return refusing_gradients(out.unflatten(0, (batch, queries)), query, key, value, s_aux), None


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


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

transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, make_mask)
