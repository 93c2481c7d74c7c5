"""How a vLLM layer's experts are stored, read from vLLM's own quantisation configs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.utils import (
    should_ignore_layer as is_ignored_by_compressed_tensors,
)
from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.utils.gptq_utils import (
    get_dynamic_override,
    is_moe_layer_gptq_quantized,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from turnout.integrations._moe import schemes
from turnout.integrations._moe.schemes import COMPRESSED_NVFP4, DENSE, MXFP4, MXFP8, Scheme, UnsupportedError
from turnout.integrations.vllm import private

_MODELOPT_FP8 = Scheme("fp8", "tensor", static_inputs=True, is_modelopt=True)
_MODELOPT_NVFP4 = Scheme(
    "nvfp4", block=(1, 16), global_scale_name="weight_scale_2", unused=("input_scale",), is_modelopt=True
)


def _fp8(layer: RoutedExperts, config: Any) -> Scheme:
    ignored, fused = config.ignored_layers, config.packed_modules_mapping
    if is_layer_skipped(layer.layer_name, ignored, fused, match_mode=config.ignored_layers_match_mode):
        return DENSE
    if config.store_dtype == "mxfp4":
        return MXFP4
    if config.store_dtype not in (None, "fp8"):
        raise UnsupportedError(f"its experts are stored as {config.store_dtype}")
    return schemes.fp8(config.weight_block_size, config.activation_scheme)


def _deepseek_v4(layer: RoutedExperts, config: Any) -> Scheme:
    if config.expert_dtype != "fp4":
        return _fp8(layer, config)
    if is_layer_skipped(layer.layer_name, config.ignored_layers, config.packed_modules_mapping):
        return DENSE
    return _MODELOPT_NVFP4 if config.moe_quant_algo == "NVFP4" else MXFP4


def _gptq(layer: RoutedExperts, config: Any) -> Scheme:
    """vLLM has refused activation order by now, and takes every zero point for 8."""
    rule = get_dynamic_override(config, layer.layer_name)
    if rule is False or not is_moe_layer_gptq_quantized(
        layer.layer_name, config.modules_in_block_to_quantize
    ):
        return DENSE
    settings = {"bits": config.weight_bits, "group_size": config.group_size, "sym": config.is_sym} | (
        rule or {}
    )
    return dataclasses.replace(schemes.gptq(settings), may_have_bias=True)


def _awq(layer: RoutedExperts, config: Any) -> Scheme:
    if is_layer_skipped(layer.layer_name, config.modules_to_not_convert, match_mode="substring"):
        return DENSE
    return schemes.awq(
        config.weight_bits, config.group_size, config.zero_point, config.full_config.get("version")
    )


def _quark(layer: RoutedExperts, config: Any) -> Scheme:
    excluded = config.quant_config.get("exclude")
    if should_ignore_layer(layer.layer_name, excluded, config.packed_modules_mapping, check_children=True):
        return DENSE
    spec = private.quark_spec(config, layer)
    if spec["rotation"] is not None:
        raise UnsupportedError("Quark rotates its inputs")
    weight, inputs = spec.get("weight"), spec.get("input_tensors")
    if not isinstance(weight, dict) or isinstance(inputs, list):
        raise UnsupportedError("Quark quantised it in several stages")
    if spec.get("output_tensors") or spec.get("bias"):
        raise UnsupportedError("Quark quantised its outputs or biases")
    static = inputs is not None and not inputs.get("is_dynamic")
    if static and inputs is not None and (inputs["dtype"], inputs["qscheme"]) != ("fp8_e4m3", "per_tensor"):
        raise UnsupportedError(f"its static input scales are {inputs['dtype']} {inputs['qscheme']}")
    fp8 = Scheme("fp8", static_inputs=static, quantizes_inputs=inputs is not None)
    match weight["dtype"], weight["qscheme"], weight.get("group_size"), weight.get("scale_format"):
        case "fp4", "per_group", 32, "e8m0":
            return Scheme("mxfp4", static_inputs=static)
        case "fp8_e4m3", "per_tensor", _, _:
            return dataclasses.replace(fp8, scaling="tensor")
        case "fp8_e4m3", "per_channel", _, _:
            return dataclasses.replace(fp8, scaling="channel")
    raise UnsupportedError(f"its weights are {weight['dtype']} {weight['qscheme']}")


def _modelopt_fp8(layer: RoutedExperts, config: Any) -> Scheme:
    if config.is_layer_excluded(layer.layer_name):
        return DENSE
    if config.quant_method != "FP8":
        raise UnsupportedError(f"its quantisation is ModelOpt's {config.quant_method}")
    return _MODELOPT_FP8


def _modelopt_nvfp4(layer: RoutedExperts, config: Any) -> Scheme:
    if config.is_layer_excluded(layer.layer_name):
        return DENSE
    if not config.is_checkpoint_nvfp4_serialized or config.group_size != 16 or config.weight_scale_encoding:
        raise UnsupportedError("its NVFP4 is not stored with an e4m3 scale for each 16 weights")
    return _MODELOPT_NVFP4


def _modelopt_mxfp8(layer: RoutedExperts, config: Any) -> Scheme:
    if config.is_layer_excluded(layer.layer_name):
        return DENSE
    return COMPRESSED_NVFP4 if config.moe_quant_algo == "NVFP4" else MXFP8


def _modelopt_mixed(layer: RoutedExperts, config: Any) -> Scheme:
    algorithm = private.modelopt_setting(config, layer, "quant_algo")
    if algorithm is None or config.is_layer_excluded(layer.layer_name):
        return DENSE
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        if private.modelopt_setting(config, layer, "weight_scale_encoding"):
            raise UnsupportedError("its NVFP4 scales are encoded")
        return _modelopt_nvfp4(layer, config.nvfp4_config)
    if algorithm not in ("FP8", "MXFP8"):
        raise UnsupportedError(f"its quantisation is ModelOpt's {algorithm}")
    return MXFP8 if algorithm == "MXFP8" else _MODELOPT_FP8


def _compressed_tensors(layer: RoutedExperts, config: Any) -> Scheme:
    private.match_experts_as_linears(config)
    parts = filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name))
    names = [f"{layer.layer_name}.0.{part}" for part in parts]
    spec, *others = (config.get_scheme_dict(layer, name) for name in names)
    if any(other != spec for other in others):
        raise UnsupportedError("its projections are quantised differently")
    if spec is None:
        stacked = (f"{layer.layer_name}.{part}" for part in ("gate_up_proj", "w13"))
        is_ignored = is_ignored_by_compressed_tensors(names[0], config.ignore, config.packed_modules_mapping)
        if not is_ignored and any(config.get_scheme_dict(layer, name) for name in stacked):
            raise UnsupportedError("its experts are quantised as one stack")
        return DENSE
    return schemes.compressed_tensors(spec)


_READERS: dict[str, Callable[[RoutedExperts, Any], Scheme]] = {
    "auto_awq": _awq,
    "auto_gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "deepseek_v4_fp8": _deepseek_v4,
    "fp8": _fp8,
    "gpt_oss_mxfp4": lambda layer, config: MXFP4,
    "modelopt": _modelopt_fp8,
    "modelopt_fp4": _modelopt_nvfp4,
    "modelopt_mixed": _modelopt_mixed,
    "modelopt_mxfp8": _modelopt_mxfp8,
    "mxfp4": lambda layer, config: MXFP4,
    "quark": _quark,
}


def scheme_of(layer: RoutedExperts) -> Scheme:
    if layer.quant_config is None:
        return DENSE
    online = layer.quant_config.online_quantization_config
    if online is not None and online.resolve_quant_method_cls(type(layer), layer.layer_name) is not None:
        raise UnsupportedError("its weights are quantised while they load")
    name = layer.quant_config.get_name()
    if name not in _READERS:
        raise UnsupportedError(f"its quantisation is {name}")
    return _READERS[name](layer, layer.quant_config)
