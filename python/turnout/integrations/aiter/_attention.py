"""MLA, its cache write, and unified attention."""

import functools

import torch
from torch import Tensor

import turnout
from turnout.integrations.aiter._enums import refuse

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


def _queries(q: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Turnout's queries are 16-bit, also over an FP8 cache."""
    if q.dtype != FP8:
        return q
    return q.to(dtype) if scale is None else (q.float() * scale.reshape(())).to(dtype)


def _mla(
    call: str,
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    sm_scale: float | None,
    kv_scale: Tensor | None,
    return_lse: bool,
) -> Tensor | None:
    if kv_buffer.dim() != 4 or kv_buffer.shape[2] != 1:
        raise ValueError(
            f"{call}: kv_buffer has shape {list(kv_buffer.shape)}; expected [pages, page_size, 1, dim]."
        )
    if kv_buffer.dtype == torch.uint8:
        raise TypeError(f"{call}: kv_buffer is torch.uint8; expected q's dtype or {FP8}.")
    requests, page_size = len(qo_indptr) - 1, kv_buffer.shape[1]
    kv_lens = kv_indptr[: requests + 1].diff()
    if page_size > 1:
        kv_lens = ((kv_lens - 1) * page_size + kv_last_page_lens[:requests]).masked_fill(kv_lens == 0, 0)
    attend = functools.partial(
        turnout.mla,
        q,
        kv_buffer[:, :, 0],
        kv_indices,
        qo_indptr,
        kv_lens,
        page_starts=kv_indptr[:requests],
        scale=q.shape[-1] ** -0.5 if sm_scale is None else sm_scale,
        latent=o.shape[-1],
        cache_scale=kv_scale if kv_buffer.dtype == FP8 else None,
        out=o,
    )
    if return_lse:
        return attend(return_lse=True)[1]
    attend()
    return None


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
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Absorbed causal MLA into `o`. Returns (o, lse or None), where AITER's first is its scratch.

    Turnout splits the work on the device, so the splits and the planner's buffers are ignored.
    """
    refuse(
        "mla_decode_fwd",
        nhead_kv=nhead_kv != 1,
        logit_cap=logit_cap > 0,
        return_logits=return_logits,
        causal=not causal,
    )
    if page_size != 1 and kv_buffer.shape[1:2] != (page_size,):
        raise ValueError(
            f"mla_decode_fwd: page_size is {page_size}; expected that of kv_buffer, {list(kv_buffer.shape)}."
        )
    pages = qo_indptr, kv_indptr, kv_indices, kv_last_page_lens
    q = _queries(q, q_scale, o.dtype)
    return o, _mla("mla_decode_fwd", q, kv_buffer, o, *pages, sm_scale, kv_scale, return_lse)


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
    pages = qo_indptr, kv_indptr, kv_indices, kv_last_page_lens
    lse = _mla("mla_prefill_fwd", q, kv_buffer, o, *pages, sm_scale, None, True)
    assert lse is not None
    return o, lse[:, None, :, None]


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[int, torch.dtype], ...]:
    """The size and dtype of the planner's six buffers, which nothing here reads."""
    return ((1, torch.uint64), *[(1, torch.int32)] * 5)


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Nothing is planned on the host. Plans that would change the later call's result are refused."""
    refuse("get_mla_metadata_v1", topk=topk >= 0)
    if not is_causal and max_seqlen_qo != 1:
        raise ValueError("get_mla_metadata_v1: is_causal is False; expected True, unless max_seqlen_qo is 1.")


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
    cache = kv_cache.view(FP8) if kv_cache.dtype == torch.uint8 else kv_cache
    cache_scale = scale if is_fp8 else None
    turnout.write_mla_cache(kv_c[:tokens], k_pe[:tokens], cache, slot_mapping, cache_scale=cache_scale)


def _descale(name: str, scale: Tensor | None, cache: Tensor) -> Tensor | None:
    """Engines pass one for a 16-bit cache too, and may expand it to [requests, kv_heads]."""
    if scale is None or cache.dtype != FP8:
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
) -> Tensor:
    """Causal paged attention into `out`, which holds result / output_scale if that is given."""
    refuse(
        "unified_attention",
        q_scales=q_scales is not None,
        alibi_slopes=alibi_slopes is not None,
        qq_bias=qq_bias is not None,
        shuffled_kv_cache=shuffled_kv_cache,
        skip_reduce=skip_reduce,
    )
    if not causal:
        raise ValueError("unified_attention: causal is False; expected True.")
    dtype = next((each.dtype for each in (k, out) if each.itemsize == 2), torch.bfloat16)
    result = turnout.attention(
        _queries(q, q_descale, dtype),
        k,
        v,
        block_table[: len(seqused_k)],
        cu_seqlens_q,
        seqused_k,
        scale=softmax_scale,
        window=window_size[0] + 1 if window_size[0] >= 0 else None,
        sinks=sinks,
        softcap=softcap or None,
        k_scale=_descale("k_descale", k_descale, k),
        v_scale=_descale("v_descale", v_descale, v),
        out=out if output_scale is None else None,
    )
    if output_scale is not None:
        out.copy_((result.float() / output_scale.reshape(())).clamp(-FP8_MAX, FP8_MAX))
    return out
