"""How an SGLang layer's experts are stored, read from SGLang's own quantisation configs."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.quantization.awq.awq import is_layer_skipped_awq
from sglang.srt.layers.quantization.utils import get_dynamic_override, is_layer_skipped
from torch.nn import Module

from turnout.integrations._moe import schemes
from turnout.integrations._moe.schemes import DENSE, MXFP4, Scheme, UnsupportedError
from turnout.integrations.sglang import private

_ONLINE = "its weights are quantised while they load"


def _fp8(config: Any, layer: Module, prefix: str) -> Scheme:
    if is_layer_skipped(prefix, config.ignored_layers, config.packed_modules_mapping):
        return DENSE
    if not config.is_checkpoint_fp8_serialized:
        raise UnsupportedError(_ONLINE)
    if config.is_fp4_experts:
        raise UnsupportedError("its experts are FP4 in an FP8 checkpoint")
    return schemes.fp8(config.weight_block_size, config.activation_scheme)


def _mxfp4(config: Any, layer: Module, prefix: str) -> Scheme:
    if not config.is_static_cfg():
        raise UnsupportedError(_ONLINE)
    return MXFP4


def _gptq(config: Any, layer: Module, prefix: str) -> Scheme:
    rule = get_dynamic_override(config, prefix)
    if rule is False:
        return DENSE
    settings = {name: getattr(config, name) for name in ("group_size", "desc_act")}
    settings |= {"bits": config.weight_bits, "sym": config.is_sym} | (rule or {})
    if settings["desc_act"]:
        raise UnsupportedError("its 4-bit weights are in activation order")
    scheme = schemes.gptq(settings)
    return dataclasses.replace(scheme, unused=(*scheme.unused, "g_idx"))


def _awq(config: Any, layer: Module, prefix: str) -> Scheme:
    if is_layer_skipped_awq(
        prefix, modules_to_not_convert=config.modules_to_not_convert, quant_config=config
    ):
        return DENSE
    return schemes.awq(
        config.weight_bits, config.group_size, config.zero_point, config.full_config.get("version")
    )


def _compressed_tensors(config: Any, layer: Module, prefix: str) -> Scheme:
    spec = private.compressed_tensors_spec(config, layer, prefix)
    if spec is None:
        return DENSE
    return schemes.compressed_tensors(spec | {"format": spec["format"] or config.quant_format})


# On Hopper, SGLang reads AWQ and GPTQ checkpoints with its configs for Marlin.
_READERS: dict[str, Callable[[Any, Module, str], Scheme]] = {
    "awq_marlin": _awq,
    "compressed_tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq_marlin": _gptq,
    "mxfp4": _mxfp4,
}


def scheme_of(config: Any, layer: Module, prefix: str) -> Scheme:
    if config is None:
        return DENSE
    if (name := config.get_name()) not in _READERS:
        raise UnsupportedError(f"its quantisation is {name}")
    return _READERS[name](config, layer, prefix)
