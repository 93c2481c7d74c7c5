"""DeepSeek-V4's attention on `turnout.sparse_mla`, which takes the place of FlashMLA in vLLM's own layer.

vLLM imports this for its class of the model, which is left as it is. The caches and their writes, the
compressor and the indexer stay vLLM's.
"""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4ForCausalLM

import turnout
from turnout.integrations.vllm import policy, private
from turnout.integrations.vllm.policy import logger

__all__ = ["DeepseekV4ForCausalLM"]

# vLLM's kernel for the queries' norm and RoPE takes powers of two from this on.
_MIN_HEADS = 8


def _decode(
    *,
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    topk_length: Tensor,
    extra_k_cache: Tensor | None,
    extra_indices_in_kvcache: Tensor | None,
    extra_topk_length: Tensor | None,
    softmax_scale: float,
    attn_sink: Tensor,
    out: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    """Each token is a request of one query, and a cache has one head."""
    turnout.sparse_mla(
        q[:, 0],
        k_cache[:, :, 0],
        indices[:, 0],
        lengths=topk_length,
        extra_cache=None if extra_k_cache is None else extra_k_cache[:, :, 0],
        extra_indices=None if extra_indices_in_kvcache is None else extra_indices_in_kvcache[:, 0],
        extra_lengths=extra_topk_length,
        scale=softmax_scale,
        sinks=attn_sink,
        out=out[:, 0],
    )
    return out, None


def _prefill(
    *,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    attn_sink: Tensor,
    topk_length: Tensor,
    out: Tensor,
) -> None:
    """vLLM has gathered the keys of both caches into `kv`, in bf16."""
    turnout.sparse_mla(q, kv, indices[:, 0], lengths=topk_length, scale=sm_scale, sinks=attn_sink, out=out)


@private.in_place_of_flash_mla(_decode, _prefill)
class TurnoutV4Attention(DeepseekV4FlashMLAAttention):
    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return max(_MIN_HEADS, 1 << (num_heads - 1).bit_length())


def _choose(stock: type) -> type:
    config, is_forced = get_current_vllm_config(), policy.is_forced()
    has_vision = getattr(config.model_config.hf_config, "vision_n_layers", 0) > 0
    if config.attention_config.backend is not None and not is_forced:
        return stock
    reason = (
        policy.device_obstacle()
        or policy.device_objection()
        or ("VLLM_BATCH_INVARIANT is set" if envs.VLLM_BATCH_INVARIANT else None)
        or ("the model takes images" if has_vision else None)
    )
    if reason is None:
        logger.info_once("Turnout runs DeepSeek-V4's attention.")
        return TurnoutV4Attention
    if is_forced:
        raise ValueError(f"--attention-backend is CUSTOM, but Turnout cannot run this attention: {reason}.")
    logger.warning_once("DeepSeek-V4's attention stays on vLLM's kernels, not Turnout's: %s.", reason)
    return stock


private.choose_deepseek_v4_attention(_choose)
