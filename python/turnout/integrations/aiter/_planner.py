"""AITER's planning calls. Turnout splits the work on the device, so nothing reads what they return."""

from typing import NamedTuple

import torch
from torch import Tensor

from turnout.integrations.aiter._enums import refuse
from turnout.integrations.aiter._fp8 import FP8_DTYPES

_MLA_DTYPES = (torch.bfloat16, torch.float16, *FP8_DTYPES)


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
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Plans that would change the later call's result are refused.

    `mla_decode_fwd` takes the mask from its own arguments, as in AITER: SGLang plans every causal call with
    `is_causal=False`.
    """
    refuse("get_mla_metadata_v1", topk=topk >= 0, mla_version=getattr(mla_version, "value", mla_version) != 0)


def get_meta_param(
    num_kv_splits: int | None,
    bs: int,
    total_kv: int,
    nhead: int,
    max_seqlen_q: int,
    dtype: torch.dtype,
    tg_factor: int = 1,
    ignore_total_kv: int = 0,
) -> tuple[int, None]:
    """`num_kv_splits` and `num_kv_splits_indptr` for `mla_decode_fwd`."""
    return num_kv_splits or 1, None


class _ShapeSupport(NamedTuple):
    native: bool
    supported: bool


def get_mla_decode_shape_support(
    num_heads: int,
    max_seqlen_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    *,
    v_head_dim: int = 512,
    return_lse: bool = False,
    causal: bool = True,
) -> _ShapeSupport:
    """Any number of heads and queries runs as it is, so an engine need not pad its heads."""
    supported = q_dtype in _MLA_DTYPES and kv_dtype in _MLA_DTYPES
    return _ShapeSupport(native=supported, supported=supported)


def deepgemm_fp8_paged_mqa_logits_persistent_schedule(
    batch_size: int, next_n: int, context_lens: Tensor, max_model_len: int
) -> Tensor:
    """A `PersistentSchedule` for `deepgemm_fp8_paged_mqa_logits`."""
    return context_lens.new_zeros(1)
