"""The configs that model makers write themselves: `mxfp4`, `fp8` and `mxfp8`."""

import dataclasses

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE
from turnout.checkpoint.schemes.common import KV_KEYS, Encodings, read_block, with_inputs
from turnout.checkpoint.settings import Settings


def read_mxfp4(settings: Settings) -> Encodings:
    settings.refuse_others(("quant_method", "modules_to_not_convert", "dequantize"))
    return lambda _: (encodings.OPENAI_MXFP4,)


def read_fp8(settings: Settings) -> Encodings:
    settings.refuse_others(
        (
            *("quant_method", "fmt", "scale_fmt", "activation_scheme", "weight_block_size", "dequantize"),
            *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "kv_cache_scheme"),
            *("expert_dtype", "export"),
        )
    )
    fp4 = settings.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
    settings.section("export").choice("weight_format", ("real_quantized",), "real_quantized")  # Quark's
    settings.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")  # DeepSeek's spelling, and MiniMax's
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")
    static = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    block = read_block(settings, "weight_block_size") if "weight_block_size" in settings else (WHOLE, WHOLE)
    conventions = ((encodings.DEEPSEEK_FP8, "activation_scale"), (encodings.FP8, "input_scale"))
    allowed = tuple(
        with_inputs(dataclasses.replace(encoding, block=block), "FP8", scale if static else None)
        for encoding, scale in conventions
    )
    packed = with_inputs(encodings.DEEPSEEK_MXFP4, "FP8", "activation_scale" if static else None)
    short, short_packed = (
        dataclasses.replace(each, scales=encodings.SHORT_SCALE) for each in (allowed[0], packed)
    )
    # Under DeepSeek-V4's own names, vLLM takes a config without the key for FP4.
    experts = (
        (packed, short_packed) if fp4 else (*allowed, short if "expert_dtype" in settings else short_packed)
    )
    return lambda module: experts if ".experts." in module else (*allowed, short)


def read_mxfp8(settings: Settings) -> Encodings:
    """As MiniMax writes it. M3.1's routed experts are in compressed-tensors' NVFP4."""
    settings.refuse_others(
        (
            *("quant_method", "activation_scheme", "weight_block_size", "scale_fmt", "dequantize"),
            *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "expert_dtype", *KV_KEYS),
            *("moe_quant_algo", "moe_quant_format", "group_size"),
        )
    )
    settings.choice("activation_scheme", ("dynamic",), "dynamic")
    settings.choice("expert_dtype", ("fp8",), "fp8")
    settings.choice("weight_block_size", ([1, 32],), [1, 32])
    encoding = with_inputs(encodings.MXFP8, "FP8")
    allowed = dataclasses.replace(encoding, scales="weight_scale_inv"), encoding
    if "moe_quant_algo" not in settings:
        return lambda _: allowed
    settings.choice("moe_quant_algo", ("NVFP4", "nvfp4"))
    settings.choice("moe_quant_format", ("nvfp4-pack-quantized",))
    settings.choice("group_size", (16,))
    experts = with_inputs(encodings.COMPRESSED_NVFP4, "NVFP4", "input_global_scale")
    return lambda module: (experts,) if ".experts." in module else allowed
