"""AITER's calls on Turnout, with the names, argument order and enums that vLLM 0.36 and SGLang 1.0 use.

Call them from here, or call `install` and then import them from `aiter`.
"""

from turnout.integrations.aiter._attention import (
    concat_and_cache_mla,
    mla_decode_fwd,
    mla_prefill_fwd,
    unified_attention,
)
from turnout.integrations.aiter._enums import ActivationType, GateMode, QuantType
from turnout.integrations.aiter._indexer import (
    deepgemm_fp8_paged_mqa_logits,
    flydsl_fp8_mqa_logits,
    fp8_mqa_logits,
    paged_mqa_logits,
    top_k_per_row_decode,
    top_k_per_row_prefill,
)
from turnout.integrations.aiter._install import install
from turnout.integrations.aiter._moe import asm_moe_tkw1, fused_moe
from turnout.integrations.aiter._planner import (
    deepgemm_fp8_paged_mqa_logits_persistent_schedule,
    get_meta_param,
    get_mla_decode_shape_support,
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
)
from turnout.integrations.aiter._routers import (
    biased_grouped_topk,
    fused_topk,
    grouped_topk,
    topk_gating,
    topk_sigmoid,
    topk_softmax,
)
from turnout.integrations.aiter._shuffles import (
    e8m0_shuffle,
    moe_shuffle_scale,
    moe_shuffle_weight,
    shuffle_scale,
    shuffle_scale_a16w4,
    shuffle_weight,
    shuffle_weight_a16w4,
)
from turnout.integrations.aiter._sorting import moe_sorting

__all__ = [
    "ActivationType",
    "GateMode",
    "QuantType",
    "asm_moe_tkw1",
    "biased_grouped_topk",
    "concat_and_cache_mla",
    "deepgemm_fp8_paged_mqa_logits",
    "deepgemm_fp8_paged_mqa_logits_persistent_schedule",
    "e8m0_shuffle",
    "flydsl_fp8_mqa_logits",
    "fp8_mqa_logits",
    "fused_moe",
    "fused_topk",
    "get_meta_param",
    "get_mla_decode_shape_support",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "grouped_topk",
    "install",
    "mla_decode_fwd",
    "mla_prefill_fwd",
    "moe_shuffle_scale",
    "moe_shuffle_weight",
    "moe_sorting",
    "paged_mqa_logits",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "topk_gating",
    "topk_sigmoid",
    "topk_softmax",
    "unified_attention",
]
