"""AITER's calls on Turnout, with the names, argument order and enums of its release 0.1.16.post3.

Call them from here, or call `install` and then import them from `aiter`.
"""

from turnout.integrations.aiter._attention import (
    concat_and_cache_mla,
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    mla_decode_fwd,
    mla_prefill_fwd,
    unified_attention,
)
from turnout.integrations.aiter._enums import ActivationType, GateMode, QuantType
from turnout.integrations.aiter._indexer import (
    deepgemm_fp8_paged_mqa_logits,
    fp8_mqa_logits,
    top_k_per_row_decode,
    top_k_per_row_prefill,
)
from turnout.integrations.aiter._install import install
from turnout.integrations.aiter._moe import asm_moe_tkw1, fused_moe
from turnout.integrations.aiter._routers import (
    biased_grouped_topk,
    fused_topk,
    grouped_topk,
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
    "e8m0_shuffle",
    "fp8_mqa_logits",
    "fused_moe",
    "fused_topk",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "grouped_topk",
    "install",
    "mla_decode_fwd",
    "mla_prefill_fwd",
    "moe_shuffle_scale",
    "moe_shuffle_weight",
    "moe_sorting",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "topk_sigmoid",
    "topk_softmax",
    "unified_attention",
]
