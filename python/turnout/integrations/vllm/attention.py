"""vLLM's back end for paged attention, and what it shares with those for MLA."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

import turnout
from turnout.checkpoint.scales import all_positive
from turnout.integrations.vllm import private


@dataclasses.dataclass
class Batch(AttentionMetadata):
    """vLLM's own buffers, which a captured graph goes on reading. Turnout plans from them on the device."""

    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int

    @property
    def requests(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.block_table, self.query_start_loc, self.seq_lens


def _check_cache_scales(name: str, layer: Any) -> None:
    impl = getattr(layer, "impl", None)
    if impl is None or impl.kv_cache_dtype not in ("fp8", "fp8_e4m3"):
        return
    for kind in ("k_scale", "v_scale") if isinstance(impl, PagedImpl) else ("k_scale",):
        if not all_positive(scale := private.cache_scale(layer, kind)):
            raise ValueError(
                f"{name}.{kind} is {scale.tolist()}; expected a positive, finite scale for a cache in FP8."
            )


def check_cache_scales(layer_names: list[str], config: Any) -> None:
    """For builders, which are the first to see the layers after their scales have loaded."""
    if config.load_config.load_format != "dummy":
        for name in layer_names:
            _check_cache_scales(name, config.compilation_config.static_forward_context[name])


class BatchBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        check_cache_scales(layer_names, vllm_config)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        return AttentionCGSupport.ALWAYS

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """A batch holds only the runner's own buffers, which are up to date."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        if common.causal is not True:
            raise ValueError("This batch is not causal; Turnout's attention is. Use another back end.")
        requests = common.num_reqs
        return Batch(
            common.block_table_tensor[:requests],
            common.query_start_loc[: requests + 1],
            common.seq_lens[:requests],
            common.slot_mapping,
            common.num_actual_tokens,
        )


class Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        """vLLM looks this up among its own names."""
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return not cls.is_sparse()  # The indexer, which is vLLM's, makes no such promise.

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"the cache is {kv_cache_dtype}, and the model {dtype}"
        return None


def unsupported_argument(arguments: dict[str, Any]) -> str | None:
    """What Turnout lacks among the arguments of vLLM's `Attention`."""
    if arguments.get("alibi_slopes") is not None or arguments.get("use_alibi_sqrt"):
        return "the model uses ALiBi"
    if arguments.get("head_size_v") not in (None, arguments.get("head_size")):
        return "its keys and values differ in size"
    if arguments.get("query_pre_quantized"):
        return "its queries are quantised"
    extras = arguments.get("extra_impl_args", {})
    unknown = [name for name, value in extras.items() if name != "sinks" and value is not None]
    return f"it takes {', '.join(unknown)}" if unknown else None


class PagedImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **extras: Any,
    ) -> None:
        if reason := unsupported_argument({"alibi_slopes": alibi_slopes, "extra_impl_args": extras}):
            raise ValueError(f"Turnout cannot run this attention: {reason}. Use another back end.")
        if attn_type != AttentionType.DECODER:
            raise ValueError(f"This layer's attention is {attn_type}; Turnout's is decoder attention.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = scale, kv_cache_dtype, sinks
        self._options = {
            "window": sliding_window,
            "softcap": logits_soft_cap or None,
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        }

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `attention`, but for the caches' scales."""
        return {"scale": self.scale, "sinks": self.sinks} | self._options

    def caches(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The keys and the values as Turnout takes them, and their scales."""
        scales = {}
        if self.kv_cache_dtype.startswith("fp8"):
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            scales = {kind: private.cache_scale(layer, kind) for kind in ("k_scale", "v_scale")}
        is_split = kv_cache.shape[3] == self.head_size
        keys, values = kv_cache.transpose(1, 2).chunk(2, dim=2 if is_split else 3)
        return keys, values, scales

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        keys, values, scales = self.caches(layer, kv_cache)
        # A graph's padding may lengthen either side.
        tokens = min(len(key), len(slot_mapping))
        turnout.write_kv_cache(key[:tokens], value[:tokens], keys, values, slot_mapping[:tokens], **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("output_scale is given; Turnout's attention does not quantise its output.")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        keys, values, scales = self.caches(layer, kv_cache)
        turnout.attention(query, keys, values, *attn_metadata.requests, out=output, **self.options, **scales)
        return output


class PagedBackend(Backend):
    """On vLLM's own cache, where each head's key lies beside its value."""

    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[PagedImpl]:
        return PagedImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class SplitPagedBackend(PagedBackend):
    """A token's keys come first, and then its values. Hopper's decode kernel needs them so."""

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        head_bytes = spec.head_size * spec.dtype.itemsize
        return dataclasses.replace(spec, num_head_slots=2 * spec.num_kv_heads, state_content_bytes=head_bytes)
