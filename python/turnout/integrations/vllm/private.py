"""Every reach into a name that vLLM keeps private. Look here first when a release breaks the plugin."""

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.attention import selector


def cache_scale(layer: Any, kind: str) -> Tensor:
    """An attention layer's "k_scale" or "v_scale", on its device."""
    scale: Tensor = getattr(layer, f"_{kind}")
    return scale


def choose_moe_method_first(choose: Callable[[RoutedExperts], Any]) -> None:
    """vLLM chooses where `choose` gives None. A registered subclass would miss gpt-oss, which has its own."""
    stock = RoutedExperts._get_quant_method
    RoutedExperts._get_quant_method = lambda layer, *arguments: choose(layer) or stock(layer, *arguments)


def choose_attention_first(choose: Callable[..., type]) -> None:
    """Only a platform may choose a default back end, so this goes between the layers and the platform.

    `choose` gets the back end that was asked for, what the selector knows of the layer, the arguments of the
    `Attention` that is asking (None if another class is), and vLLM's own choice as a function of the first.
    """
    stock_select, stock_init = selector._cached_get_attn_backend, Attention.__init__
    signature = inspect.signature(stock_init)
    building: list[dict[str, Any] | None] = [None]

    @functools.wraps(stock_init)
    def init(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        building.append(dict(bound.arguments))
        try:
            stock_init(*args, **kwargs)
        finally:
            building.pop()

    def select(backend: Any, attn_selector_config: Any, **others: Any) -> type:
        stock = functools.partial(stock_select, attn_selector_config=attn_selector_config, **others)
        return choose(backend, attn_selector_config, building[-1], stock)

    selector._cached_get_attn_backend, Attention.__init__ = select, init


def routes_by_token_id(router: Any) -> bool:
    return getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None


class ExpertsOutsideOracle:
    """Fills the abstract hooks by which vLLM chooses among its own experts. It never asks Turnout's."""

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None


def quark_spec(config: Any, layer: RoutedExperts) -> dict[str, Any]:
    """With "rotation", the size of the online rotation of the layer's inputs."""
    name = layer.layer_name
    return dict(config._find_matched_config(name, layer), rotation=config._input_rotation_size(name))


def modelopt_setting(config: Any, layer: RoutedExperts, key: str) -> Any:
    """From the layer's entry in a mixed-precision config."""
    return config._resolve_layer_field(layer.layer_name, key)


def match_experts_as_linears(config: Any) -> None:
    """Makes the target "Linear" of a compressed-tensors config cover the experts."""
    config._add_fused_moe_to_target_scheme_map()


class KeyJoiner:
    """Has vLLM's common MLA `impl` call `join_keys` to append the shared rope part to each head's key."""

    join_keys: Callable[[Tensor, Tensor], Tensor]
    _use_flashinfer_concat_mla_k: bool

    def _concat_k_nope_k_pe(self, k_nope: Tensor, k_pe: Tensor) -> Tensor:
        # For 128 heads, vLLM has a kernel of its own.
        if self._use_flashinfer_concat_mla_k and k_nope.is_cuda:
            keys: Tensor = super()._concat_k_nope_k_pe(k_nope, k_pe)  # type: ignore[misc]
            return keys
        return self.join_keys(k_nope, k_pe)


class SparseKernel:
    """Has vLLM's common sparse `impl` call `attend` as its kernel."""

    attend: Callable[..., Tensor]

    def _forward_mqa_kernel(
        self, q: Any, cache: Tensor, rows: Tensor, counts: Tensor, *, layer: Any, **_: Any
    ) -> tuple[Tensor, None]:
        return self.attend(q, cache, rows, layer), None


# The attention of DeepSeek-V3.2 and GLM-5 on CUDA.
FUSED_SPARSE_MODULE = "vllm.models.deepseek_v32.attention"


@functools.cache
def divert_fused_indexer(choose: Callable[[str, Tensor, Tensor, Tensor], bool]) -> None:
    """vLLM's indexer runs only if `choose(cache's name, q, weights, buffer of choices)` gives False."""
    module: Any = importlib.import_module(FUSED_SPARSE_MODULE)
    stock = module.sparse_attn_indexer

    def diverted(*arguments: Any, **options: Any) -> None:
        if not choose(arguments[1], arguments[3], arguments[6], arguments[13]):
            stock(*arguments, **options)

    module.sparse_attn_indexer = diverted


def choose_deepseek_v4_attention(choose: Callable[[type], type]) -> None:
    """`choose` gets the class that vLLM chose, and gives the layers' class."""
    module: Any = importlib.import_module("vllm.models.deepseek_v4.nvidia.model")
    stock = module._select_dsv4_attn_cls
    module._select_dsv4_attn_cls = lambda config: choose(stock(config))


def in_place_of_flash_mla(decode: Callable[..., Any], prefill: Callable[..., Any]) -> Callable[[Any], Any]:
    """Gives a subclass of DeepSeek-V4's FlashMLA layer copies of its methods that call these kernels."""
    kernels = {"flash_mla_with_kvcache": decode, "flash_mla_sparse_fwd": prefill}

    def change(layer: Any) -> Any:
        for name in ("_forward_decode", "_forward_prefill"):
            method = getattr(layer, name)
            setattr(layer, name, types.FunctionType(method.__code__, method.__globals__ | kernels))
        return layer

    return change
