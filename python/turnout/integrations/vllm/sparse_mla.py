"""vLLM's back end for sparse MLA: `turnout.sparse_mla` under vLLM's common sparse classes.

Those turn the indexer's positions into slots, shard a prefill's tokens among the ranks, and expand a prefill
that is so short that it sees every key.
"""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.attention.ops.metadata import compute_token_to_req_indices

import turnout
from turnout.integrations.vllm import indexer as sparse_indexer
from turnout.integrations.vllm import private
from turnout.integrations.vllm.mla import LatentBuilder, LatentImpl, MlaBackend, Query, parts_of


class SparseMlaBuilder(LatentBuilder, SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata

    def update_draft_decode_metadata(self, metadata: SparseMLACommonMetadata) -> None:
        if tokens := metadata.num_decode_tokens:
            compute_token_to_req_indices(metadata.query_start_loc, metadata.req_id_per_token, tokens, tokens)


class SparseMlaImpl(LatentImpl, private.SparseKernel, SparseMLACommonImpl):
    group_conversion_decode_only = True

    def __init__(self, *, indexer: Any = None, **arguments: Any) -> None:
        """A layer with no indexer reads what an earlier one chose."""
        config = get_current_vllm_config()
        # Only vLLM's indexer knows which tokens are this rank's.
        self.supports_shardq = sparse_indexer.why_not_vllms(config) is None
        super().__init__(indexer=indexer, **arguments)
        if indexer is not None:
            sparse_indexer.choose(indexer, config)

    def attend(self, q: Query, cache: Tensor, rows: Tensor, layer: Any) -> Tensor:
        """`rows` counts from the cache's start, over any other layers' pages that lie between its own."""
        flat, _ = flat_kv_row_view(cache, cache.shape[1])
        q, q_rope = parts_of(q)
        out: Tensor = turnout.sparse_mla(q, flat[:, None], rows, q_rope=q_rope, **self.options(layer))
        return out


class SparseMlaBackend(MlaBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return SparseMlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return SparseMlaBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_sparse(cls) -> bool:
        return True
