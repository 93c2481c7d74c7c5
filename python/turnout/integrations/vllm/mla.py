"""vLLM's back end for MLA, on its common MLA classes, and what it shares with that for sparse MLA.

Short requests run in the absorbed form, on `turnout.mla`. For long ones vLLM expands the keys and values,
takes the cached context in chunks, and calls a prefill back end.
"""

import itertools
import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len

import turnout
from turnout._layers.mla import cost
from turnout.integrations.vllm import mla_prefill, private
from turnout.integrations.vllm.attention import Backend, check_cache_scales

# By `cost`, expanding a request with so few new tokens saves little, and over a long context it loses.
ALWAYS_ABSORBED = 256

# vLLM gives the absorbed and the rope part, unless it has had to join them.
Query = Tensor | tuple[Tensor, Tensor]


def parts_of(q: Query) -> tuple[Tensor, Tensor | None]:
    return q if isinstance(q, tuple) else (q, None)


def copy_rows(to: Tensor, rows: Tensor) -> None:
    """In words of 8 bytes, since PyTorch copies strided tensors one element at a time."""
    to.view(torch.int64).copy_(rows.view(torch.int64))


class LatentImpl:
    """Goes before one of vLLM's common `impl` classes among the bases."""

    supports_dcp = False
    supports_pcp = False

    scale: float
    head_size: int
    kv_lora_rank: int
    kv_cache_dtype: str

    def __init__(self, *, sinks: Tensor | None = None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.sinks = sinks
        self.supports_quant_query_input = False
        self._has_one_scale = self.kv_cache_dtype in ("fp8", "fp8_e4m3")
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT
        # vLLM's expanded form has no sinks, gives other bits, and gathers only some rows from the cache.
        self.supports_dense_mha_prefill = (
            sinks is None
            and not self.batch_invariant
            and MLACommonBackend.supports_head_size(self.head_size)
            and (current_platform.is_cuda_alike() or not self.kv_cache_dtype.startswith("fp8"))
        )
        mla_prefill.choose_backend(get_current_vllm_config())

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` only says that `k_scale` is 1."""
        if kv_cache.numel() == 0:
            return
        tokens = min(len(k_pe), len(slot_mapping))
        turnout.write_mla_cache(
            kv_c_normed[:tokens],
            k_pe[:tokens].flatten(1),
            self.typed(kv_cache),
            slot_mapping[:tokens],
            cache_scale=k_scale if self._has_one_scale else None,
        )

    def typed(self, cache: Tensor) -> Tensor:
        """vLLM keeps FP8 as bytes."""
        return cache.view(torch.float8_e4m3fn) if self._has_one_scale else cache

    def options(self, layer: Any) -> dict[str, Any]:
        """The keywords of `mla` and `sparse_mla`."""
        return {
            "scale": self.scale,
            "latent": self.kv_lora_rank,
            "sinks": self.sinks,
            "cache_scale": private.cache_scale(layer, "k_scale") if self._has_one_scale else None,
            "batch_invariant": self.batch_invariant,
        }


class LatentBuilder:
    """Goes before one of vLLM's common builders among the bases. They call an absorbed request a decode."""

    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any, **more: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, **more)  # type: ignore[call-arg]
        check_cache_scales(layer_names, vllm_config)
        self.reorder_batch_threshold: int = max(ALWAYS_ABSORBED, max_decode_query_len(vllm_config))

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        return AttentionCGSupport.UNIFORM_BATCH

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))


class MlaBatch(MLACommonMetadata):
    def __post_init__(self) -> None:
        """vLLM's refuses all but a few head sizes."""

    @property
    def absorbed_requests(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.decode.block_table, self.query_start_loc[: self.num_decodes + 1], self.decode.seq_lens


class MlaBuilder(LatentBuilder, MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, metadata_cls=MlaBatch)
        layers, dims = vllm_config.compilation_config.static_forward_context, self.mla_dims
        self._sizes = cost.MlaSizes(
            self.num_heads, dims.kv_lora_rank, dims.qk_nope_head_dim, dims.qk_rope_head_dim, dims.v_head_dim
        )
        self._can_expand = self._sizes.can_expand and all(
            layers[name].impl.supports_dense_mha_prefill for name in layer_names
        )

    def _cheapest_threshold(self, common: Any) -> int:
        """vLLM expands the first request with more new tokens than this, and all that follow it."""
        threshold: int = max(common.max_query_len, self.reorder_batch_threshold)
        if threshold == self.reorder_batch_threshold or not self._can_expand:
            return threshold
        queries = common.query_start_loc_cpu[: common.num_reqs + 1].diff().tolist()
        lengths = common.seq_lens_cpu_upper_bound[: common.num_reqs].tolist()
        longest_before = itertools.accumulate(queries[:-1], max, initial=self.reorder_batch_threshold)
        best, tokens, keys, pairs = 0.0, 0, 0, 0
        for new, length, longest in reversed(list(zip(queries, lengths, longest_before, strict=True))):
            tokens, keys, pairs = tokens + new, keys + length, pairs + cost.causal_pairs(new, length)
            if new > longest:
                chunks = 1 + math.ceil((keys - tokens) / self.chunked_prefill_workspace_size)
                expanded = cost.expanded_us(self._sizes, tokens, pairs, keys, chunks)
                if (saving := cost.absorbed_us(self._sizes, tokens, pairs) - expanded) > best:
                    best, threshold = saving, longest
        return threshold

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        usual = self.reorder_batch_threshold
        self.reorder_batch_threshold = self._cheapest_threshold(common_attn_metadata)
        try:
            return super().build(common_prefix_len, common_attn_metadata, fast_build)
        finally:
            self.reorder_batch_threshold = usual

    def update_draft_decode_metadata(self, metadata: MlaBatch) -> None:
        """A decode reads only the runner's own buffers."""


class MlaImpl(LatentImpl, private.KeyJoiner, MLACommonImpl):
    @staticmethod
    def join_keys(nope: Tensor, rope: Tensor) -> Tensor:
        if rope.shape[2] == 0:
            return nope
        keys = nope.new_empty((*nope.shape[:2], nope.shape[2] + rope.shape[2]))
        copy_rows(keys[..., : nope.shape[2]], nope)
        # An `fp8_ds_mla` cache's context comes in bf16, whatever the model's dtype.
        copy_rows(keys[..., nope.shape[2] :], rope.to(keys.dtype).contiguous())
        return keys

    def forward_mha(
        self,
        q: Tensor,
        latent: Tensor,
        rope: Tensor,
        cache: Tensor,
        batch: MlaBatch,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """With no cached context, vLLM's would copy the result."""
        prefill, backend = batch.prefill, batch.prefill.prefill_backend
        is_plain = output_scale is None and prefill.q_data_type == q.dtype and backend.supports_out()
        if prefill.chunked_context is not None or not is_plain:
            super().forward_mha(q, latent, rope, cache, batch, k_scale, output, output_scale)
            return
        expanded = self.kv_b_proj(latent)[0].unflatten(1, (self.num_heads, -1))
        nope, values = expanded.tensor_split((self.qk_nope_head_dim,), 2)
        out = output.unflatten(1, (self.num_heads, -1))
        backend.run_prefill_new_tokens(q, self.join_keys(nope, rope), values, False, out=out)

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: MlaBatch, layer: Any
    ) -> tuple[Tensor, None]:
        requests = attn_metadata.absorbed_requests
        q, q_rope = parts_of(q)
        return turnout.mla(q, kv_c_and_k_pe_cache, *requests, q_rope=q_rope, **self.options(layer)), None


class MlaBackend(Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*Backend.supported_kv_cache_dtypes, "fp8_ds_mla"]

    @staticmethod
    def get_impl_cls() -> type:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return MlaBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
