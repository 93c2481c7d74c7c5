"""MLA, its cache write, and unified attention."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

import turnout
from turnout.integrations.aiter._enums import refuse
from turnout.integrations.aiter._fp8 import FP8_DTYPES, card_fp8


def _queries(q: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Turnout's queries are 16-bit, also over an FP8 cache."""
    if q.dtype not in FP8_DTYPES:
        return q
    return q.to(dtype) if scale is None else (q.float() * scale.reshape(())).to(dtype)


class _Requests(NamedTuple):
    """A batch as `turnout.mla` takes it with one flat list of pages."""

    query_starts: Tensor
    kv_lens: Tensor
    page_starts: Tensor


def _requests(
    call: str, kv_buffer: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, last_lens: Tensor
) -> _Requests:
    if kv_buffer.dim() != 4 or kv_buffer.shape[2] != 1:
        raise ValueError(
            f"{call}: kv_buffer has shape {list(kv_buffer.shape)}; expected [pages, page_size, 1, dim]."
        )
    if kv_buffer.dtype == torch.uint8:
        raise TypeError(f"{call}: kv_buffer is torch.uint8; expected q's dtype or an FP8 dtype.")
    count, page_size = len(qo_indptr) - 1, kv_buffer.shape[1]
    kv_lens = kv_indptr[: count + 1].diff()
    if page_size > 1:
        kv_lens = ((kv_lens - 1) * page_size + last_lens[:count]).masked_fill(kv_lens == 0, 0)
    return _Requests(qo_indptr, kv_lens, kv_indptr[:count])


def _by_token(requests: _Requests, tokens: int, shard: tuple[Tensor, int, int] | None) -> _Requests:
    """Each query as a request of its own, which sees all its keys.

    With `shard`, (g_kv_indptr, ranks, rank), key j lies at j * ranks + rank, and the mask is causal in that.
    """
    query_starts, kv_lens, page_starts = requests
    if len(kv_lens) == 0:
        return requests
    starts = torch.arange(tokens + 1, dtype=torch.int32, device=kv_lens.device)
    rows = starts[:-1]
    owners = torch.searchsorted(query_starts[1:].contiguous(), rows, right=True).clamp(max=len(kv_lens) - 1)
    ends, seen = query_starts[1:][owners], kv_lens[owners]
    if shard is not None:
        global_indptr, ranks, rank = shard
        positions = global_indptr.diff()[owners].int() - (ends - rows)
        seen = seen.minimum(((positions - rank) // ranks + 1).clamp(min=0))
    is_spare = (rows < query_starts[0]) | (rows >= ends)
    return _Requests(starts, seen.masked_fill(is_spare, 0), page_starts[owners])


def _mla(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    requests: _Requests,
    kv_indices: Tensor,
    sm_scale: float | None,
    kv_scale: Tensor | None,
    return_lse: bool,
) -> Tensor | None:
    attend = functools.partial(
        turnout.mla,
        q,
        kv_buffer[:, :, 0],
        kv_indices,
        requests.query_starts,
        requests.kv_lens,
        page_starts=requests.page_starts,
        scale=q.shape[-1] ** -0.5 if sm_scale is None else sm_scale,
        latent=o.shape[-1],
        cache_scale=kv_scale if kv_buffer.dtype in FP8_DTYPES else None,
        out=o,
    )
    if return_lse:
        return attend(return_lse=True)[1]
    attend()
    return None


def _shard(
    g_kv_indptr: Tensor | None, cp_world_size: int, cp_rank: int, requests: int, page_size: int
) -> tuple[Tensor, int, int] | None:
    if not 0 <= cp_rank < cp_world_size:
        raise ValueError(
            f"mla_decode_fwd: cp_rank is {cp_rank}; expected below cp_world_size, {cp_world_size}."
        )
    if cp_world_size == 1:
        return None
    if g_kv_indptr is None or len(g_kv_indptr) <= requests:
        came = "None" if g_kv_indptr is None else f"{len(g_kv_indptr)} long"
        raise ValueError(f"mla_decode_fwd: g_kv_indptr is {came}; expected {requests + 1} global offsets.")
    if page_size != 1:
        raise ValueError(
            f"mla_decode_fwd: cp_world_size is {cp_world_size}; expected 1 with pages of {page_size}."
        )
    return g_kv_indptr, cp_world_size, cp_rank


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Absorbed MLA into `o`. Returns (o, lse or None), where AITER's first is its scratch.

    Turnout splits the work on the device, so the splits and the planner's buffers are ignored.
    """
    refuse("mla_decode_fwd", nhead_kv=nhead_kv != 1, logit_cap=logit_cap > 0, return_logits=return_logits)
    if page_size != 1 and kv_buffer.shape[1:2] != (page_size,):
        raise ValueError(
            f"mla_decode_fwd: page_size is {page_size}; expected that of kv_buffer, {list(kv_buffer.shape)}."
        )
    requests = _requests("mla_decode_fwd", kv_buffer, qo_indptr, kv_indptr, kv_last_page_lens)
    shard = _shard(g_kv_indptr, cp_world_size, cp_rank, len(requests.kv_lens), kv_buffer.shape[1])
    if shard is not None or not causal:
        requests = _by_token(requests, len(q), shard if causal else None)
    q = _queries(q, q_scale, o.dtype)
    return o, _mla(q, kv_buffer, o, requests, kv_indices, sm_scale, kv_scale, return_lse)


def mla_prefill_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Absorbed causal MLA into `o`. Returns `o`, and the lse as [tokens, 1, heads, 1]."""
    refuse("mla_prefill_fwd", logit_cap=logit_cap > 0)
    requests = _requests("mla_prefill_fwd", kv_buffer, qo_indptr, kv_indptr, kv_last_page_lens)
    lse = _mla(q, kv_buffer, o, requests, kv_indices, sm_scale, None, True)
    assert lse is not None
    return o, lse[:, None, :, None]


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str, scale: Tensor
) -> None:
    if kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3"):
        raise ValueError(
            f"concat_and_cache_mla: kv_cache_dtype is {kv_cache_dtype!r}; expected 'auto' or 'fp8'."
        )
    is_fp8, tokens = kv_cache_dtype != "auto", len(slot_mapping)
    if kv_cache.itemsize != (1 if is_fp8 else 2):
        raise TypeError(
            f"concat_and_cache_mla: kv_cache is {kv_cache.dtype}; expected {kv_cache_dtype!r}'s dtype."
        )
    cache = kv_cache.view(card_fp8()) if kv_cache.dtype == torch.uint8 else kv_cache
    cache_scale = scale if is_fp8 else None
    turnout.write_mla_cache(kv_c[:tokens], k_pe[:tokens], cache, slot_mapping, cache_scale=cache_scale)


def _descale(name: str, scale: Tensor | None, cache: Tensor) -> Tensor | None:
    """Engines pass one for a 16-bit cache too, and may expand it to [requests, kv_heads]."""
    if scale is None or cache.dtype not in FP8_DTYPES:
        return None
    if scale.dim() == 2 and len(scale) > 1 and scale.stride(0) != 0:
        raise ValueError(f"unified_attention: {name} has a row for each request; expected one for all.")
    return scale[0] if scale.dim() == 2 else scale


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
    equal_seqlen_q: bool = False,
) -> Tensor:
    """Paged attention into `out`, which holds result / output_scale if that is given."""
    refuse(
        "unified_attention",
        q_scales=q_scales is not None,
        alibi_slopes=alibi_slopes is not None,
        qq_bias=qq_bias is not None,
        shuffled_kv_cache=shuffled_kv_cache,
        skip_reduce=skip_reduce,
    )
    if not causal and max(window_size) >= 0:
        raise ValueError(f"unified_attention: window_size is {window_size}; expected (-1, -1) unless causal.")
    dtype = next((each.dtype for each in (k, out) if each.itemsize == 2), torch.bfloat16)
    result = turnout.attention(
        _queries(q, q_descale, dtype),
        k,
        v,
        # AITER's kernel takes tables of any integer type.
        block_table[: len(seqused_k)].int(),
        cu_seqlens_q.int(),
        seqused_k.int(),
        causal=causal,
        scale=softmax_scale,
        window=window_size[0] + 1 if window_size[0] >= 0 else None,
        sinks=sinks,
        softcap=softcap or None,
        k_scale=_descale("k_descale", k_descale, k),
        v_scale=_descale("v_descale", v_descale, v),
        out=out if output_scale is None else None,
    )
    if output_scale is not None:
        largest = torch.finfo(out.dtype if out.dtype in FP8_DTYPES else card_fp8()).max
        out.copy_((result.float() / output_scale.reshape(())).clamp(-largest, largest))
    return out
