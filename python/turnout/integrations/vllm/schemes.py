"""How a vLLM layer's experts are stored, read from vLLM's own quantisation configs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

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

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE
from turnout.checkpoint.packings import Packing
from turnout.integrations.vllm import private


class UnsupportedError(Exception):
    """Why a layer stays on vLLM's own kernels."""


@dataclasses.dataclass(frozen=True)
class Scheme:
    format: Literal["dense", "mxfp4", "nvfp4", "int4", "fp8"]
    # What one weight scale covers, in the words of vLLM's loader.
    scaling: Literal["block", "channel", "tensor"] = "block"
    block: tuple[int, int] = (1, 32)
    scale_name: str = "weight_scale"
    static_inputs: bool = False
    # False for FP8 weights whose checkpoint leaves the activations in 16 bits.
    quantizes_inputs: bool = True
    values_name: str = "weight"
    global_scale_name: str | None = None
    # Tensors that Turnout does not need, but that vLLM wants a place for.
    unused: tuple[str, ...] = ()
    # An expert's scales by channel are [rows, 1], and not [rows].
    scales_are_columns: bool = False
    is_modelopt: bool = False
    # FP8 whose scales stay E8M0 bytes.
    is_mxfp8: bool = False
    # How the checkpoint has int4. The parameters are always as `Weight.int4` takes them.
    packing: Packing = dataclasses.field(default_factory=Packing)
    scales_transposed: bool = False
    zeros_name: str | None = None
    zero_packing: Packing = dataclasses.field(default_factory=Packing)
    # The checkpoint may have biases although the model has none.
    may_have_bias: bool = False


DENSE = Scheme("dense")
MXFP4 = Scheme("mxfp4")
# vLLM gives these 16-bit inputs on Hopper.
MXFP8 = Scheme("fp8", is_mxfp8=True, quantizes_inputs=False)
_MODELOPT_FP8 = Scheme("fp8", "tensor", static_inputs=True, is_modelopt=True)
_MODELOPT_NVFP4 = Scheme(
    "nvfp4", block=(1, 16), global_scale_name="weight_scale_2", unused=("input_scale",), is_modelopt=True
)
# This one divides, where ModelOpt's multiplies.
GLOBAL_DIVISOR = "weight_global_scale"
_COMPRESSED_NVFP4 = Scheme(
    "nvfp4",
    block=(1, 16),
    values_name="weight_packed",
    global_scale_name=GLOBAL_DIVISOR,
    unused=("input_global_scale",),
)


def _fp8(layer: RoutedExperts, config: Any) -> Scheme:
    ignored, fused = config.ignored_layers, config.packed_modules_mapping
    if is_layer_skipped(layer.layer_name, ignored, fused, match_mode=config.ignored_layers_match_mode):
        return DENSE
    if config.store_dtype == "mxfp4":
        return MXFP4
    if config.store_dtype not in (None, "fp8"):
        raise UnsupportedError(f"its experts are stored as {config.store_dtype}")
    if config.weight_block_size is None:
        return Scheme("fp8", "tensor", static_inputs=config.activation_scheme == "static")
    return Scheme("fp8", "block", tuple(config.weight_block_size), "weight_scale_inv")


def _deepseek_v4(layer: RoutedExperts, config: Any) -> Scheme:
    if config.expert_dtype != "fp4":
        return _fp8(layer, config)
    if is_layer_skipped(layer.layer_name, config.ignored_layers, config.packed_modules_mapping):
        return DENSE
    return _MODELOPT_NVFP4 if config.moe_quant_algo == "NVFP4" else MXFP4


def _int4_group(bits: int, size: int | None) -> int:
    if bits != 4:
        raise UnsupportedError(f"its weights are {bits}-bit integers")
    if size is None or size == -1:
        return WHOLE
    if size % 32 != 0:
        raise UnsupportedError(f"its int4 weights are in groups of {size}")
    return size


def _transposed_int4(encoding: encodings.Encoding) -> Scheme:
    """GPTQ's or AWQ's."""
    assert encoding.integers is not None
    return Scheme(
        "int4",
        block=encoding.block,
        values_name="qweight",
        scale_name="scales",
        unused=("qzeros",) if encoding.symmetric else (),
        packing=encoding.integers,
        scales_transposed=True,
        zeros_name=None if encoding.symmetric else "qzeros",
        zero_packing=encoding.zero_packing,
    )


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
    if not settings["sym"]:
        raise UnsupportedError("its GPTQ weights have zero points")
    encoding = encodings.gptq(4, _int4_group(settings["bits"], settings["group_size"]), True, True)
    return dataclasses.replace(_transposed_int4(encoding), may_have_bias=True)


def _awq(layer: RoutedExperts, config: Any) -> Scheme:
    if is_layer_skipped(layer.layer_name, config.modules_to_not_convert, match_mode="substring"):
        return DENSE
    if (version := str(config.full_config.get("version") or "gemm").lower()) != "gemm":
        raise UnsupportedError(f"its AWQ version is {version}")
    group = _int4_group(config.weight_bits, config.group_size)
    return _transposed_int4(encodings.awq(group, not config.zero_point))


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


def _compressed_4_bit(spec: dict[str, Any]) -> Scheme:
    weights, format = spec["weights"], spec["format"]
    group = weights.group_size
    if weights.actorder in ("group", "dynamic"):
        raise UnsupportedError("its 4-bit weights are in activation order")
    if not weights.symmetric and weights.type != "int":
        raise UnsupportedError("its 4-bit floats have zero points")
    match weights.type, format, group:
        case "float", "nvfp4-pack-quantized", 16:
            return _COMPRESSED_NVFP4
        case "float", "mxfp4-pack-quantized", 32:
            return Scheme("mxfp4", values_name="weight_packed")
        case "int", "pack-quantized", _ if weights.strategy in ("group", "channel"):
            return Scheme(
                "int4",
                block=(1, _int4_group(4, group)),
                values_name="weight_packed",
                unused=("weight_shape",),
                zeros_name=None if weights.symmetric else "weight_zero_point",
                zero_packing=Packing(along_rows=True),
            )
    raise UnsupportedError(f"its weights are 4-bit {weights.type}, {format}, in groups of {group}")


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
    return _COMPRESSED_NVFP4 if config.moe_quant_algo == "NVFP4" else MXFP8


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
    weights, inputs = spec["weights"], spec.get("input_activations")
    strategy = weights.strategy
    if weights.num_bits == 4:
        return _compressed_4_bit(spec)
    if (spec["format"], strategy, weights.group_size) == ("mxfp8-quantized", "group", 32):
        return MXFP8
    if (weights.type, weights.num_bits) != ("float", 8) or strategy not in ("block", "channel", "tensor"):
        raise UnsupportedError(f"its weights are {weights.num_bits}-bit {weights.type} by {strategy}")
    static = inputs is not None and not inputs.dynamic
    fp8 = Scheme("fp8", static_inputs=static, quantizes_inputs=inputs is not None)
    if strategy == "block":
        return dataclasses.replace(fp8, block=tuple(weights.block_structure))
    if strategy == "channel":
        return dataclasses.replace(fp8, scaling="channel", scales_are_columns=True)
    return dataclasses.replace(fp8, scaling="tensor")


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
