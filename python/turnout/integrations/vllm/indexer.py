"""The indexer of vLLM's DeepSeek-V3.2 and GLM-5 on Turnout. Its projections and RoPE stay vLLM's."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

import turnout
from turnout.integrations._index_cache import KEY_ALIGNMENT, split_pages
from turnout.integrations.vllm.attention import Backend

_OPERATOR = "turnout_indexer"


def _choose_keys(
    q: Tensor, key: Tensor, weights: Tensor, chosen: Tensor, cache_name: str, ue8m0: bool
) -> None:
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # vLLM is measuring memory, and has no cache yet.
        return
    batch = context.attn_metadata[cache_name]
    keys, scales = split_pages(context.no_compile_layers[cache_name].kv_cache, key.shape[1])
    tokens = min(len(key), len(batch.slot_mapping))
    turnout.write_index_cache(
        key[:tokens], keys, batch.slot_mapping[:tokens], scales=scales, round_scales=ue8m0
    )
    turnout.index_top_k(
        q, weights, keys, *batch.requests, top_k=chosen.shape[1], scales=scales, out=chosen[: len(q)]
    )


direct_register_custom_op(
    _OPERATOR, eager_break_during_capture(_choose_keys), mutates_args=["chosen"], fake_impl=lambda *_: None
)


class IndexCacheBackend(Backend):
    """Only describes the cache and builds the batch. Unlike vLLM's, it takes any block size."""

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("The indexer is no attention layer.")

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size


class ChooseKeys(torch.nn.Module):
    """Stands in for `SparseAttnIndexer`, but leaves cache slots in the buffer, not positions."""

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


def take_over(indexer: Any) -> None:
    indexer.indexer_op = ChooseKeys(indexer)
    cache = indexer.k_cache
    cache.get_attn_backend = lambda: IndexCacheBackend
    if cache.cache_config.block_size * cache.head_dim % KEY_ALIGNMENT:
        cache.head_dim += -cache.head_dim % KEY_ALIGNMENT
    # Like the operator that it replaces, it reads the batch, and so must stay out of piecewise graphs.
    splits = get_current_vllm_config().compilation_config.splitting_ops or []
    if "vllm::sparse_attn_indexer" in splits and f"vllm::{_OPERATOR}" not in splits:
        splits.append(f"vllm::{_OPERATOR}")
