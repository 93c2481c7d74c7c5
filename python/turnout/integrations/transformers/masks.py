"""transformers' masks, as block tables over its own caches.

Such a cache is [batch, kv_heads, keys, dim]. Read as pages of one key, it needs no copy, and a key that the
mask hides is a page id of -1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import (
    causal_mask_function,
    create_causal_mask,
    prepare_padding_mask,
    sdpa_mask,
)
from transformers.utils.import_utils import is_tracing

from turnout._layers.paged_batch import Batch
from turnout.checkpoint.families import FAMILIES
from turnout.integrations.transformers.caches import CACHE


class TableMask(NamedTuple):
    """Made once for each forward pass and kind of layer."""

    batch: Batch
    window: int | None
    is_ragged: bool = False
    """Whether the requests lie end to end in one row, as continuous batching gathers them."""

    @property
    def ndim(self) -> int:
        """transformers takes a mask of four dimensions as ready, and hands it on."""
        return 4

    def contiguous(self) -> "TableMask":
        """`generate` calls this on the masks that it makes for a static cache."""
        return self


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | TableMask | None,
    config: Any,
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    use_vmap: bool = False,
    **_: Any,
) -> TableMask:
    """For `AttentionMaskInterface`."""
    if isinstance(attention_mask, TableMask):
        return TableMask(attention_mask.batch, local_size, attention_mask.is_ragged)
    heads = 1 if FAMILIES[config.model_type].latent_attention else config.num_key_value_heads
    if local_size is None:
        is_plain = mask_function is causal_mask_function
    else:
        # A window's function is a closure. Sequences packed into one row are found only with no cache.
        may_be_packed = attention_mask is None and q_length == kv_length and not allow_is_causal_skip
        is_plain = getattr(config, "is_causal", True) and not use_vmap and not may_be_packed
    if not is_plain:
        offset: Any = q_offset  # A static cache's is a tensor.
        sizes = batch_size, q_length, kv_length, offset, kv_offset
        options: Any = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        visible: Any = sdpa_mask(*sizes, mask_function, attention_mask, **options)
        return _table_for_each_query(visible, heads)

    table = _page_ids(batch_size, heads, kv_length, device)
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        table = table.where(padding[:, kv_offset : kv_offset + kv_length], -1)
    starts = torch.arange(batch_size + 1, dtype=torch.int32, device=device) * q_length
    return TableMask(
        Batch(table, starts, torch.zeros_like(starts[1:]) + (q_offset + q_length - kv_offset)), local_size
    )


def indexer_masks(config: Any, inputs: dict[str, Any]) -> dict[str, object]:
    """For a model with an indexer, given its keywords. Left to itself, it would not call `make_mask`."""
    mask, cache, ids, embeddings = map(inputs.get, ("attention_mask", CACHE, "input_ids", "inputs_embeds"))
    tokens: Any = embeddings if ids is None else ids
    if tokens is None or inputs.get("paged_step") is not None:
        return dict.fromkeys(config.layer_types)
    batch, queries = tokens.shape[:2]
    if isinstance(mask, dict):
        return {
            kind: _from_counts(each, queries) if _is_counts(each) else each for kind, each in mask.items()
        }
    # As in the other families, positions mark off packed sequences only where no cache is kept.
    use_cache = config.use_cache if inputs.get("use_cache") is None else inputs["use_cache"]
    positions = None if use_cache else inputs.get("position_ids")
    sizes = torch.empty(batch, queries, 0, device=tokens.device)
    return dict.fromkeys(config.layer_types, create_causal_mask(config, sizes, mask, cache, positions))


def _is_counts(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2


def _from_counts(counts: Tensor, queries: int) -> TableMask:
    """From what `generate` makes for an indexer: the running count of real tokens, [batch, 1 + keys].

    It is aligned to the right, and rises from minus the number of unused places in the cache.
    """
    is_real, unused = counts.diff() > 0, -counts[:, :1]
    batch, keys = is_real.shape
    is_real = is_real.gather(1, (torch.arange(keys, device=counts.device) + unused) % keys)
    table = _page_ids(batch, 1, keys, counts.device).where(is_real, -1)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=counts.device) * queries
    return TableMask(Batch(table, starts, (keys - unused[:, 0]).int()), None)


def table_mask(mask: object, queries: int, cache: Tensor) -> TableMask:
    """What a layer was handed: `make_mask`'s result, or the caller's own mask of four dimensions."""
    batch, heads, keys, _ = cache.shape
    if isinstance(mask, TableMask):
        if not mask.is_ragged and mask.batch.block_table.shape[1] != keys:
            raise ValueError(
                f"The mask covers {mask.batch.block_table.shape[1]} keys; expected the cache's {keys}."
            )
        return mask
    if not isinstance(mask, Tensor):
        raise ValueError(_NO_MASK)
    if mask.dim() != 4 or mask.shape[1] != 1:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; expected [batch, 1, queries, keys]. "
            "For a mask of each head's own, load the model with attn_implementation='eager'."
        )
    mask = mask[..., :keys].expand(batch, 1, queries, keys)
    if mask.dtype == torch.bool:
        return _table_for_each_query(mask, heads)
    visible = mask == 0
    is_unbiased = (visible | (mask <= _HIDDEN)).all()
    if is_tracing(mask):
        torch._assert_async(is_unbiased, _BIASED)
    elif not is_unbiased:
        raise ValueError(_BIASED)
    return _table_for_each_query(visible, heads)


def additive_mask(mask: object, rows: torch.Size, dtype: torch.dtype) -> Tensor:
    """What a layer was handed, as transformers' eager attention takes it. `rows` is [batch, queries]."""
    if isinstance(mask, TableMask):
        table, _, kv_lens = mask.batch
        queries = rows[0] * rows[1] // len(table)
        positions = kv_lens[:, None] + torch.arange(-queries, 0, device=table.device)
        ages = positions[..., None] - torch.arange(table.shape[1], device=table.device)
        visible = (table[:, None] >= 0) & (ages >= 0) & (ages < (mask.window or table.shape[1]))
        mask = visible.view(rows[0], 1, rows[1], -1)
    if not isinstance(mask, Tensor):
        raise ValueError(_NO_MASK)
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


_NO_MASK = "Attention was given no mask; expected the one that its model makes, or one of four dimensions."
_BIASED = (
    "attention_mask adds a bias to some scores; expected only 0 and the dtype's least value. "
    "For a bias, load the model with attn_implementation='eager'."
)
# The mildest value in common use for hiding a key.
_HIDDEN = -1e4


def _table_for_each_query(visible: Tensor, heads: int) -> TableMask:
    """Any pattern, with each query a request of its own. It is slower: no two queries share a read."""
    batch, _, queries, keys = visible.shape
    table = _page_ids(batch, heads, keys, visible.device)[:, None].where(visible[:, 0], -1).flatten(0, 1)
    starts = torch.arange(batch * queries + 1, dtype=torch.int32, device=visible.device)
    return TableMask(Batch(table, starts, torch.full_like(starts[1:], keys)), None)


def _page_ids(batch: int, heads: int, keys: int, device: torch.device) -> Tensor:
    rows = torch.arange(batch, dtype=torch.int32, device=device) * (heads * keys)
    return rows[:, None] + torch.arange(keys, dtype=torch.int32, device=device)


def single_key_pages(cache: Tensor) -> Tensor:
    """A contiguous `cache` as the [pages, 1, kv_heads, dim] that the tables' ids refer to."""
    batch, heads, keys, dim = cache.shape
    return cache.as_strided((((batch - 1) * heads + 1) * keys, 1, heads, dim), (dim, dim, keys * dim, 1))
