"""The indexer's calls. AITER makes scores and choice two steps; `turnout.index_top_k` is both in one."""

import math

import torch
from torch import Tensor

import turnout
from turnout.integrations._index_cache import KEY_ALIGNMENT, split_pages
from turnout.integrations.aiter._enums import refuse
from turnout.integrations.aiter._fp8 import FP8_DTYPES, card_fp8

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


def flydsl_fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
    stream: object = None,
    variant: str | None = None,
) -> Tensor:
    """`fp8_mqa_logits`. `variant` only tunes."""
    refuse("flydsl_fp8_mqa_logits", stream=stream is not None)
    return fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends, clean_logits)


def _in_rows(
    cache: Tensor, dim: int, fp8: torch.dtype, table: Tensor, is_shuffled: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys in aligned rows, their scales, and their table.

    Where that takes a copy, it is of the pages in the table, or of all pages if those are fewer.
    """
    if not is_shuffled and cache.stride(0) % KEY_ALIGNMENT == 0:
        return *split_pages(cache, dim, fp8), table
    if is_shuffled and cache.shape[1] % TILE:
        raise ValueError(f"KVBlockSize is {cache.shape[1]}; expected a multiple of {TILE} with Preshuffle.")
    if table.numel() < len(cache):
        cache = cache[table.flatten().clamp(0, len(cache) - 1)]
        table = torch.arange(len(cache), dtype=torch.int32, device=table.device).view(table.shape)
    keys, scales = split_pages(cache, dim, fp8)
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
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: Tensor | None = None,
    SplitKV: int | None = None,
    PersistentSchedule: Tensor | None = None,
) -> None:
    """Scores into `out_logits`, minus infinity past what each query sees. The last six only tune."""
    if kv_cache.shape[1:2] != (KVBlockSize,):
        raise ValueError(
            f"deepgemm_fp8_paged_mqa_logits: KVBlockSize is {KVBlockSize}; "
            f"expected that of kv_cache, {list(kv_cache.shape)}."
        )
    requests, next_n, _, dim = q_fp8.shape
    # The cache is usually plain bytes, of the queries' type.
    fp8 = next((each.dtype for each in (kv_cache, q_fp8) if each.dtype in FP8_DTYPES), None) or card_fp8()
    keys, scales, table = _in_rows(kv_cache.view(torch.uint8), dim, fp8, kv_indices[:requests], Preshuffle)
    query_starts = torch.arange(0, (requests + 1) * next_n, next_n, dtype=torch.int32, device=q_fp8.device)
    # vLLM gives a length for each query.
    kv_lens = context_lens[:, -1] if context_lens.dim() == 2 else context_lens
    out = out_logits[: requests * next_n, :max_model_len]
    turnout.index_scores(
        q_fp8.flatten(0, 1), weights, keys, table.int(), query_starts, kv_lens.int(), scales=scales, out=out
    )


def paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
) -> Tensor:
    """`deepgemm_fp8_paged_mqa_logits`, which then returns `out_logits`."""
    pages = context_lens, kv_indices, max_model_len, Preshuffle, KVBlockSize
    deepgemm_fp8_paged_mqa_logits(q_fp8, kv_cache, weights, out_logits, *pages)
    return out_logits


def _stable_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The lower column wins a tie. Columns ascend, and those that score minus infinity come last."""
    best, chosen = (each[:, :k] for each in scores.sort(descending=True, stable=True))
    order = chosen.masked_fill(best == -math.inf, scores.shape[1]).argsort()
    return best.gather(1, order), chosen.gather(1, order)


def _choose(
    logits: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    indices: Tensor,
    values: Tensor | None,
    k: int,
    stable: bool,
) -> None:
    rows, columns = len(ends), logits.shape[1]
    visible = logits[:rows].masked_fill(_outside(columns, starts, ends), -math.inf)
    best, chosen = _stable_top_k(visible, k) if stable else visible.topk(min(k, columns))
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
    stable: bool = False,
) -> None:
    """Each row's best columns within [start, end), then -1. `stable` sorts them, and breaks ties."""
    _check_strides("top_k_per_row_prefill", logits, stride0, stride1)
    _choose(logits, rowStarts[:numRows], rowEnds[:numRows], indices, values, k, stable)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seqLens: Tensor,
    indices: Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
    values: Tensor | None = None,
) -> None:
    """Row n of a request chooses among its first seqLens - next_n + n + 1 columns, then -1."""
    _check_strides("top_k_per_row_decode", logits, stride0, stride1)
    kv_lens = seqLens[:, -1:] if seqLens.dim() == 2 else seqLens[:, None]
    ends = kv_lens + torch.arange(1 - next_n, 1, device=logits.device)
    _choose(logits, None, ends.flatten()[:numRows], indices, values, k, stable)


def _check_strides(call: str, logits: Tensor, *strides: int) -> None:
    if strides != logits.stride():
        raise ValueError(
            f"{call}: stride0 and stride1 are {strides}; expected those of logits, {logits.stride()}."
        )
