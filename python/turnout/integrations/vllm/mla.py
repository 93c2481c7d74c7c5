"""vLLM's back ends for MLA and sparse MLA. Prefill and decode both run in the absorbed form."""

from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

import turnout
from turnout.integrations.vllm import indexer as sparse_indexer
from turnout.integrations.vllm.attention import Backend, Batch, BatchBuilder

# A row of "fp8_ds_mla": 512 e4m3 codes, 4 fp32 scales and 64 bf16 values.
GROUPED_ROW_BYTES = 656


class MlaBatch(Batch):
    """vLLM sends what it takes for decode tokens down the absorbed path, so here every token is one."""

    num_prefills = 0

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens

    @property
    def decode(self) -> "MlaBatch":
        return self


class MlaBatchBuilder(BatchBuilder):
    batch_type = MlaBatch


@register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM)
class NoPrefill(MLAPrefillBackend):
    """vLLM's layer insists on a back end for expanded prefill, and its own take only a few head sizes."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def run_prefill_new_tokens(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Turnout's MLA back ends have no expanded prefill.")

    run_prefill_context_chunk = run_prefill_new_tokens


class MlaImpl(MLAAttentionImpl):
    supports_dcp = False
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        sinks: Tensor | None = None,
        **_: Any,
    ) -> None:
        """vLLM's layer fixes the other arguments, or uses them itself."""
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype, self.kv_lora_rank, self.sinks = kv_cache_dtype, kv_lora_rank, sinks
        self._has_one_scale = kv_cache_dtype in ("fp8", "fp8_e4m3")
        # The layer looks this up next.
        get_current_vllm_config().attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor | None,
        kv_cache_dtype: str,
        k_scale: Tensor,
    ) -> None:
        if slot_mapping is None or kv_cache.numel() == 0:
            return
        tokens = min(len(k_pe), len(slot_mapping))
        turnout.write_mla_cache(
            kv_c_normed[:tokens],
            k_pe[:tokens].flatten(1),
            kv_cache.view(torch.float8_e4m3fn) if self._has_one_scale else kv_cache,
            slot_mapping[:tokens],
            cache_scale=k_scale if self._has_one_scale else None,
        )

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: MlaBatch, layer: Any
    ) -> tuple[Tensor, None]:
        options = {
            "scale": self.scale,
            "latent": self.kv_lora_rank,
            "sinks": self.sinks,
            "cache_scale": layer._k_scale if self._has_one_scale else None,
        }
        return self._attend(torch.cat(q, dim=-1), kv_c_and_k_pe_cache, attn_metadata, options), None

    def _attend(self, q: Tensor, cache: Tensor, batch: Batch, options: dict[str, Any]) -> Tensor:
        out: Tensor = turnout.mla(q, cache, *batch.requests, **options)
        return out


class SparseMlaImpl(MlaImpl):
    """The indexer's cache shares this one's block table, so the slots that it chooses serve both."""

    is_sparse = True

    def __init__(self, indexer: Any, topk_indices_buffer: Tensor | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        # A layer with no indexer reads what an earlier one chose.
        self.topk_indices_buffer = topk_indices_buffer
        if indexer is not None:
            self.topk_indices_buffer = indexer.topk_indices_buffer
            sparse_indexer.take_over(indexer)

    def _attend(self, q: Tensor, cache: Tensor, batch: Batch, options: dict[str, Any]) -> Tensor:
        assert self.topk_indices_buffer is not None
        out: Tensor = turnout.sparse_mla(q, cache, self.topk_indices_buffer[: len(q)], **options)
        return out


class MlaBackend(Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*Backend.supported_kv_cache_dtypes, "fp8_ds_mla"]

    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return MlaBatchBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, GROUPED_ROW_BYTES if cache_dtype_str == "fp8_ds_mla" else head_size

    @classmethod
    def is_mla(cls) -> bool:
        return True


class SparseMlaBackend(MlaBackend):
    @staticmethod
    def get_impl_cls() -> type[MlaImpl]:
        return SparseMlaImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True
