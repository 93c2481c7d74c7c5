"""MLA's two forms of attention, from the heads' queries to their values. `cost.py` chooses between them."""

from typing import Any

import torch
from torch import Tensor

from turnout._layers.mla.cost import MlaSizes, causal_pairs, prefers_expanded
from turnout._layers.paged_batch import Batch
from turnout._layers.products import COLUMN_MULTIPLE, dense_product, few_tokens
from turnout._ops.attention import attention, merge_attention, mla, sparse_mla
from turnout._ops.operators import TensorPair, is_tracing, operator, trace

FORMS = ("absorbed", "expanded")
GROUPED_LATENT = 512
GROUP_SCALE_BYTES = 16


@operator(lambda q, value_up, **_: q.new_empty((*q.shape[:2], value_up.shape[1])))
def mla_heads(
    q: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    cache: Tensor,
    cache_scale: Tensor | None,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    indices: Tensor | None,
    scale: float,
    form: str | None,
) -> Tensor:
    """From q [T, heads, nope + rope] to [T, heads, value]. With `indices`, `form` must be "absorbed".

    It is one operator, so that a compiled graph depends on neither the form nor the number of chunks.
    """
    batch = Batch(block_table, query_starts, kv_lens)
    if is_tracing():
        return trace(mla_heads, q, key_up, value_up, cache, cache_scale, *batch, indices, scale, form)
    # Under autocast the weights have another dtype.
    key_up, value_up = key_up.to(q.dtype), value_up.to(q.dtype)
    heads, nope, latent = key_up.shape
    sizes = MlaSizes(heads, latent, nope, q.shape[2] - nope, value_up.shape[1])
    form = form or choose_form(sizes, len(q), block_table, cache.shape[1])
    if form == "expanded" and block_table.numel() and len(cache):
        return _expanded(sizes, q, key_up, value_up, cache, cache_scale, batch, scale)

    absorbed = _absorb(q[..., :nope], key_up.mT)
    options: dict[str, Any] = {"scale": scale, "latent": latent, "cache_scale": cache_scale}
    if indices is None:
        mixed = mla(absorbed, cache, *batch, q_rope=q[..., nope:], **options)
    else:
        mixed = sparse_mla(absorbed, cache, indices, q_rope=q[..., nope:], **options)
    return _absorb(mixed, value_up)


def choose_form(sizes: MlaSizes, tokens: int, block_table: Tensor, page_size: int) -> str:
    """The host has no lengths. It takes one request to fill the table, and the others to have no context."""
    requests, max_keys = block_table.shape[0], block_table.shape[1] * page_size
    if tokens <= requests or requests * max_keys == 0:
        return "absorbed"
    queries = min(tokens // requests, max_keys)
    pairs = causal_pairs(queries, max_keys) + (requests - 1) * causal_pairs(queries, queries)
    pages, offsets = _chunk_shape(sizes, requests, page_size)
    chunks = -(-block_table.shape[1] // pages) * -(-page_size // offsets)
    return "expanded" if prefers_expanded(sizes, tokens, pairs, requests * max_keys, chunks) else "absorbed"


def _absorb(x: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads, K] and [heads, N, K] to [T, heads, N]."""
    if len(x) <= few_tokens(x.device) and x.shape[2] % COLUMN_MULTIPLE == 0:
        return dense_product(x, matrices)
    return _per_head(x, matrices.mT, x.new_empty((len(x), *matrices.shape[:2])))


def _per_head(x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """[T, heads, K] times [heads, K, N], straight into `out`, which may be some columns of a wider tensor."""
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))
    return out


def _chunk_shape(sizes: MlaSizes, requests: int, page_size: int) -> tuple[int, int]:
    """A chunk's pages of each request, and its keys of each page: whole pages, or a part of one."""
    keys = max(1, sizes.chunk_keys // requests)
    return max(1, keys // page_size), min(keys, page_size)


def _expanded(
    sizes: MlaSizes,
    q: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    cache: Tensor,
    cache_scale: Tensor | None,
    batch: Batch,
    scale: float,
) -> Tensor:
    """A chunk is the same positions of every request, since the host cannot tell context from new tokens.

    Each is a causal call whose table ends with the chunk: a later query sees all of it, and an earlier none.
    """

    def attend(page_ids: Tensor, pages: Tensor, first_key: int) -> TensorPair:
        inside = page_ids.clamp(0, len(pages) - 1)
        rows = _gather(pages, inside.flatten(), cache_scale, q.dtype)
        keys = q.new_empty((len(rows), *q.shape[1:]))
        latent = rows[:, : sizes.latent]
        _per_head(latent[:, None].expand(-1, sizes.heads, -1), key_up.mT, keys[..., : sizes.nope])
        keys[..., sizes.nope :] = rows[:, None, sizes.latent :]
        values = q.new_empty((len(rows), sizes.heads * sizes.value))
        torch.mm(latent, value_up.flatten(0, 1).T, out=values)
        caches = (each.view(inside.numel(), pages.shape[1], sizes.heads, -1) for each in (keys, values))
        table = torch.arange(inside.numel(), dtype=torch.int32, device=q.device).view(inside.shape)
        table.masked_fill_(inside != page_ids, -1)
        lengths = batch.kv_lens.clamp(min=first_key) - first_key if first_key else batch.kv_lens
        return attention(q, *caches, table, batch.query_starts, lengths, scale=scale, return_lse=True)

    (requests, columns), page_size = batch.block_table.shape, cache.shape[1]
    pages, offsets = _chunk_shape(sizes, requests, page_size)
    parts = (
        attend(
            batch.block_table[:, column : column + pages],
            cache[:, offset : offset + offsets],
            column * page_size + offset,
        )
        for column in range(0, columns, pages)
        for offset in range(0, page_size, offsets)
    )
    total = next(parts)
    for part in parts:
        merge_attention(total, part, out=total)
    return total[0]


def _gather(cache: Tensor, page_ids: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """These pages of a cache in any format, as [keys, latent + rope] in `dtype`."""
    stored = cache.view(torch.uint8).index_select(0, page_ids).flatten(0, 1)
    if cache.dtype != torch.uint8:
        rows = stored.view(cache.dtype).to(dtype)
        return rows if scale is None else rows.mul_(scale.reshape(1))
    codes, scales, rope = stored.tensor_split((GROUPED_LATENT, GROUPED_LATENT + GROUP_SCALE_BYTES), 1)
    scales, rope = scales.view(torch.float32), rope.view(torch.bfloat16)
    rows = stored.new_empty((len(stored), GROUPED_LATENT + rope.shape[1]), dtype=dtype)
    latent = rows[:, :GROUPED_LATENT].copy_(codes.view(torch.float8_e4m3fn))
    latent.unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None])
    rows[:, GROUPED_LATENT:] = rope
    return rows
