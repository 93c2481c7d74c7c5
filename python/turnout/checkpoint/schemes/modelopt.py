"""NVIDIA ModelOpt's config."""

import dataclasses
import re

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE, Encoding
from turnout.checkpoint.packings import Packing
from turnout.checkpoint.schemes.common import KV_KEYS, ROW, Encodings, read_group, with_inputs
from turnout.checkpoint.settings import Settings

_MODELOPT_INT4 = Packing(4, "U8", along_rows=True, signed=True)
# quant_algo: the weights, and what the inputs are quantised to, with the name of their static scale
_MODELOPT_ALGORITHMS: dict[str, tuple[Encoding, tuple[str, str | None] | None]] = {
    "FP8": (encodings.FP8, ("FP8", "input_scale")),
    "FP8_PER_CHANNEL_PER_TOKEN": (dataclasses.replace(encodings.FP8, block=ROW), ("FP8", None)),
    "FP8_PB_WO": (dataclasses.replace(encodings.FP8, block=(128, 128)), None),
    "MXFP8": (encodings.MXFP8, ("FP8", None)),
    "NVFP4": (encodings.MODELOPT_NVFP4, ("NVFP4", "input_scale")),
    "NVFP4_AWQ": (encodings.MODELOPT_NVFP4, ("NVFP4", "input_scale")),
    "W4A16_NVFP4": (encodings.MODELOPT_NVFP4, None),
    "W4A8_NVFP4_FP8": (dataclasses.replace(encodings.MODELOPT_NVFP4, block=(1, 32)), ("FP8", "input_scale")),
    "MXFP4": (encodings.MXFP4, ("MXFP4", None)),
    "W4A16_MXFP4": (encodings.MXFP4, None),
    "W4A8_MXFP4_FP8": (encodings.MXFP4, ("FP8", "input_scale")),
    "W4A16_AWQ": (encodings.integers(_MODELOPT_INT4, (1, 128)), None),
    "W8A16": (encodings.integers(encodings.SIGNED_BYTES, ROW), None),
    "W8A8_SQ_PER_CHANNEL": (encodings.integers(encodings.SIGNED_BYTES, ROW), ("INT8", "input_scale")),
}
_MODELOPT_LAYER_KEYS = ("quant_algo", "group_size", "pre_quant_scale")


def read_modelopt(settings: Settings) -> Encodings:
    settings.refuse_others(
        (
            *("quant_method", "producer", "config_groups", "quantized_layers", "ignore", "exclude_modules"),
            *("kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported"),
            *_MODELOPT_LAYER_KEYS,
            *KV_KEYS,
        )
    )
    if settings.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION")) != "MIXED_PRECISION":
        _modelopt_layer(settings, "")
        return lambda module: (_modelopt_layer(settings, module),)
    layers = settings.section("quantized_layers")
    # ModelOpt may name a multimodal model's layers as transformers holds them, not as they are stored.
    names = {_without_wrapper(name): name for name in layers.values}

    def allowed(module: str) -> tuple[Encoding, ...]:
        """An entry may name a module's parent, such as all of a layer's experts."""
        name = _without_wrapper(module)
        while name and name not in names:
            name = name.rpartition(".")[0]
        if not name:
            return ()
        layer = layers.section(names[name])
        layer.refuse_others(_MODELOPT_LAYER_KEYS)
        return (_modelopt_layer(layer, module),)

    return allowed


def _without_wrapper(name: str) -> str:
    return re.sub(r"^((model|language_model)\.)+", "", name)


def _modelopt_layer(settings: Settings, module: str) -> Encoding:
    algorithm = settings.choice("quant_algo", _MODELOPT_ALGORITHMS)
    encoding, inputs = _MODELOPT_ALGORITHMS[algorithm]
    block = encoding.block
    if algorithm in ("FP8_PB_WO", "W4A16_AWQ"):
        size = read_group(settings, block[1])
        block = (size if algorithm == "FP8_PB_WO" else 1, size)
    elif block[1] != WHOLE:
        sizes = (16, 32) if encoding.format == "nvfp4" else (32,)
        block = (1, settings.choice("group_size", sizes, block[1]))
    # gpt-oss's experts stay [E, K, N]. ModelOpt allows for that only in NVFP4, and takes an expert for a row.
    if block == ROW and module.endswith((".experts.gate_up_proj", ".experts.down_proj")):
        block = (WHOLE, WHOLE)
    encoding = dataclasses.replace(
        encoding,
        block=block,
        keeps_orientation=True,
        groups_outputs=encoding.format != "nvfp4" and (block[1] != WHOLE or encoding.integers is not None),
        column_scale="pre_quant_scale" if "AWQ" in algorithm or "SQ" in algorithm else None,
    )
    return (
        dataclasses.replace(encoding, unused=("input_scale",))
        if inputs is None
        else with_inputs(encoding, *inputs)
    )
