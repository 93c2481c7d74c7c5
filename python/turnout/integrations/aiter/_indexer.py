"""The indexer's calls. AITER makes scores and choice two steps; `turnout.index_top_k` is both in one."""

import math

import torch
from torch import Tensor

import turnout
from turnout.integrations._index_cache import KEY_ALIGNMENT, split_pages

# A preshuffled page holds its keys in tiles of this many tokens by this many bytes.
TILE = 16


def _outside(columns: int, starts: Tensor | None, ends: Tensor) -> Tensor:
    places = torch.arange(columns, device=ends.device)
    after = places >= ends[:, None]
    return after if starts is None else after | (places < starts[:, None])


def fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
) -> Tensor:
    """fp32 [queries, keys], minus infinity outside each query's [start, end) if `clean_logits`."""
    queries, keys = len(Q), len(KV)
    # One page, and one request so long that even its first query comes after the last key.
    query_starts = torch.arange(2, dtype=torch.int32, device=Q.device) * queries
    request = query_starts.new_zeros(1, 1), query_starts, query_starts.new_full((1,), keys + queries)
    scores = turnout.index_scores(Q, weights, KV[None], *request, scales=kv_scales.reshape(1, keys))
    return scores.masked_fill_(_outside(keys, cu_starts, cu_ends), -math.inf) if clean_logits else scores


def _in_rows(cache: Tensor, dim: int, table: Tensor, is_shuffled: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The keys in aligned rows, their scales, and their table.

    Where that takes a copy, it is of the pages in the table, or of all pages if those are fewer.
    """
    if not is_shuffled and cache.stride(0) % KEY_ALIGNMENT == 0:
        return *split_pages(cache, dim), table
    if is_shuffled and cache.shape[1] % TILE:
        raise ValueError(f"KVBlockSize is {cache.shape[1]}; expected a multiple of {TILE} with Preshuffle.")
    if table.numel() < len(cache):
        cache = cache[table.flatten().clamp(0, len(cache) - 1)]
        table = torch.arange(len(cache), dtype=torch.int32, device=table.device).view(table.shape)
    keys, scales = split_pages(cache, dim)
    words = keys.view(torch.int32)
    if is_shuffled:
        words = words.view(len(keys), -1, dim // TILE, TILE, TILE // words.itemsize).transpose(2, 3)
    rows = words.clone(memory_format=torch.contiguous_format)
    return rows.view(keys.dtype).view(keys.shape), scales, table


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int = 256,
    WavePerEU: int = 2,
    VarCtxSchedule: Tensor | None = None,
) -> None:
    """Scores into `out_logits`, minus infinity past what each query sees. The last four only tune."""
    if kv_cache.shape[1:2] != (KVBlockSize,):
        raise ValueError(
            f"deepgemm_fp8_paged_mqa_logits: KVBlockSize is {KVBlockSize}; "
            f"expected that of kv_cache, {list(kv_cache.shape)}."
        )
    requests, next_n, _, dim = q_fp8.shape
    keys, scales, table = _in_rows(kv_cache.view(torch.uint8), dim, kv_indices[:requests], Preshuffle)
    query_starts = torch.arange(0, (requests + 1) * next_n, next_n, dtype=torch.int32, device=q_fp8.device)
    # vLLM gives a length for each query.
    kv_lens = context_lens[:, -1] if context_lens.dim() == 2 else context_lens
    out = out_logits[: requests * next_n, :max_model_len]
    turnout.index_scores(
        q_fp8.flatten(0, 1), weights, keys, table, query_starts, kv_lens, scales=scales, out=out
    )


def _choose(
    logits: Tensor, starts: Tensor | None, ends: Tensor, indices: Tensor, values: Tensor | None, k: int
) -> None:
    rows, columns = len(ends), logits.shape[1]
    visible = logits[:rows].masked_fill(_outside(columns, starts, ends), -math.inf)
    best, chosen = visible.topk(min(k, columns))
    indices[:rows, :columns][:, :k] = chosen.masked_fill(best == -math.inf, -1)
    indices[:rows, columns:k] = -1
    if values is not None:
        values[:rows, :columns][:, :k] = best
        values[:rows, columns:k] = -math.inf


def top_k_per_row_prefill(
    logits: Tensor,
    rowStarts: Tensor,
    rowEnds: Tensor,
    indices: Tensor,
    values: Tensor | None,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
) -> None:
    """Each row's best columns within [start, end), then -1."""
    _check_strides("top_k_per_row_prefill", logits, stride0, stride1)
    _choose(logits, rowStarts[:numRows], rowEnds[:numRows], indices, values, k)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
) -> None:
    """Row n of a request chooses among its first seqLens - next_n + n + 1 columns, then -1."""
    _check_strides("top_k_per_row_decode", logits, stride0, stride1)
    kv_lens = seqLens[:, -1:] if seqLens.dim() == 2 else seqLens[:, None]
    ends = kv_lens + torch.arange(1 - next_n, 1, device=logits.device)
    _choose(logits, None, ends.flatten()[:numRows], indices, None, k)


def _check_strides(call: str, logits: Tensor, *strides: int) -> None:
    if strides != logits.stride():
        raise ValueError(
            f"{call}: stride0 and stride1 are {strides}; expected those of logits, {logits.stride()}."
        )
