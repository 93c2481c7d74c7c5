"""Turnout's indexer for vLLM's DeepSeek-V3.2 and GLM-5, where vLLM's own cannot run.

The projections and RoPE stay vLLM's. It has two classes for these models. The generic one calls a module,
`indexer_op`. The one for CUDA writes the keys in a fused kernel, and then calls a function.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_supported, mqa_logits_use_mx_scales
from vllm.utils.torch_utils import direct_register_custom_op

import turnout
from turnout.integrations._index_cache import KEY_ALIGNMENT, split_pages
from turnout.integrations.vllm import private
from turnout.integrations.vllm.attention import Backend
from turnout.integrations.vllm.policy import logger

_OPERATOR = "turnout_indexer"
_VLLM_BLOCK_SIZE = 64
_GENERIC_MODULE = "vllm.model_executor.models.deepseek_v2"


def _choose_keys(
    q: Tensor, key: Tensor | None, weights: Tensor, chosen: Tensor, cache_name: str, ue8m0: bool
) -> None:
    """Leaves positions in `chosen`. `key` is None if the new keys are in the cache already."""
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # vLLM is measuring memory, and has no cache yet.
        return
    batch = context.attn_metadata[cache_name]
    keys, scales = split_pages(context.no_compile_layers[cache_name].kv_cache, q.shape[2])
    if key is not None:
        tokens = min(len(key), len(batch.slot_mapping))
        turnout.write_index_cache(
            key[:tokens], keys, batch.slot_mapping[:tokens], scales=scales, round_scales=ue8m0
        )
    options: dict[str, Any] = {"top_k": chosen.shape[1], "scales": scales, "positions": True}
    turnout.index_top_k(q, weights, keys, *batch.requests, out=chosen[: len(q)], **options)


direct_register_custom_op(
    _OPERATOR, eager_break_during_capture(_choose_keys), mutates_args=["chosen"], fake_impl=lambda *_: None
)


class IndexCacheBackend(Backend):
    """Only builds the batch. Unlike vLLM's, it takes any block size."""

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("The indexer is no attention layer.")


class ChooseKeys(torch.nn.Module):
    """Stands in for `SparseAttnIndexer`."""

    def __init__(self, indexer: Any) -> None:
        super().__init__()
        self.topk_indices_buffer: Tensor = indexer.topk_indices_buffer
        self._cache_name = indexer.k_cache.prefix
        self._ue8m0 = indexer.scale_fmt == "ue8m0"

    def forward(self, hidden_states: Tensor, q: Tensor, key: Tensor, weights: Tensor) -> Tensor:
        torch.ops.vllm.turnout_indexer(
            q, key, weights, self.topk_indices_buffer, self._cache_name, self._ue8m0
        )
        return self.topk_indices_buffer


def _choose_cached_keys(cache_name: str, q: Tensor, weights: Tensor, chosen: Tensor) -> bool:
    """Stands in for the CUDA class's function. Returns whether this layer's indexer is Turnout's."""
    ours = get_forward_context().no_compile_layers[cache_name].get_attn_backend() is IndexCacheBackend
    if ours:
        _choose_keys(q, None, weights, chosen, cache_name, ue8m0=True)
    return ours


def why_not_vllms(config: Any) -> str | None:
    """Turnout's indexer has not been timed against vLLM's, so it runs only where that cannot."""
    cache = config.cache_config
    if current_platform.is_rocm():
        return None
    if not is_deep_gemm_supported():
        return "vLLM's needs DeepGEMM and nvcc"
    if cache.user_specified_block_size and cache.block_size % _VLLM_BLOCK_SIZE:
        return f"vLLM's needs a block size that is a multiple of {_VLLM_BLOCK_SIZE}"
    return None


def choose(indexer: Any, config: Any) -> None:
    """Puts the indexer on Turnout, or leaves it to vLLM."""
    reason, module = why_not_vllms(config), type(indexer).__module__
    # Other models' indexers pool their keys, or keep them in other formats.
    is_fused = module == private.FUSED_SPARSE_MODULE and not mqa_logits_use_mx_scales()
    if reason is None or not (is_fused or module == _GENERIC_MODULE):
        logger.info_once("Turnout runs sparse MLA, and leaves its indexer to vLLM.")
        return
    logger.info_once("Turnout runs sparse MLA, and its indexer too: %s.", reason)

    cache = indexer.k_cache
    cache.get_attn_backend = lambda: IndexCacheBackend
    if cache.cache_config.block_size * cache.head_dim % KEY_ALIGNMENT:
        cache.head_dim += -cache.head_dim % KEY_ALIGNMENT
    if is_fused:
        private.divert_fused_indexer(_choose_cached_keys)
        return
    indexer.indexer_op = ChooseKeys(indexer)
    # Like the operator that it replaces, it reads the batch, and so must stay out of piecewise graphs.
    splits = config.compilation_config.splitting_ops or []
    if "vllm::sparse_attn_indexer" in splits and f"vllm::{_OPERATOR}" not in splits:
        splits.append(f"vllm::{_OPERATOR}")
