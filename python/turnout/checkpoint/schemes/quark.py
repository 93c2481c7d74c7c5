"""AMD Quark's config."""

import dataclasses
import fnmatch

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE, Encoding
from turnout.checkpoint.packings import AWQ_ORDER, Packing
from turnout.checkpoint.schemes.common import ROW, Encodings, read_block, read_group, with_inputs
from turnout.checkpoint.settings import Settings

# These leave their whole effect in the stored weights.
_QUARK_OFFLINE_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "autosmoothquant")


def read_quark(settings: Settings) -> Encodings:
    settings.refuse_others(
        (
            *("quant_method", "version", "quant_mode", "export", "exclude", "algo_config"),
            *("global_quant_config", "layer_quant_config", "layer_type_quant_config"),
            *("kv_cache_quant_config", "kv_cache_post_rope", "softmax_quant_spec"),
        )
    )
    export = settings.section("export")
    export.choice("weight_format", ("real_quantized",), "real_quantized")
    reorders = export.choice("pack_method", ("reorder", "order"), "reorder") == "reorder"
    algorithms = settings.values.get("algo_config", [])
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        Settings(algorithm, f"{settings.where}algo_config.").choice("name", _QUARK_OFFLINE_ALGORITHMS)
    by_name, by_type = settings.section("layer_quant_config"), settings.section("layer_type_quant_config")

    def allowed(module: str) -> tuple[Encoding, ...]:
        for pattern in by_name.values:
            if fnmatch.fnmatchcase(module, pattern):
                return _quark_spec(by_name.section(pattern), reorders)
        if "Linear" in by_type:
            return _quark_spec(by_type.section("Linear"), reorders)
        return _quark_spec(settings.section("global_quant_config"), reorders)

    return allowed


def _quark_spec(spec: Settings, reorders: bool) -> tuple[Encoding, ...]:
    spec.refuse_others(("weight", "input_tensors", "output_tensors", "target_device"))
    if "weight" not in spec:
        return ()
    encoding = (
        _quark_nvfp4(spec) if isinstance(spec.values["weight"], list) else _quark_weight(spec, reorders)
    )
    if "output_tensors" in spec:
        # This is how Quark stores the scales of an FP8 KV cache.
        encoding = dataclasses.replace(encoding, unused=("output_scale",))
    if isinstance(spec.values.get("input_tensors"), list):
        encoding = with_inputs(encoding, "NVFP4", "input_scale_2")
    elif "input_tensors" in spec:
        inputs = spec.section("input_tensors")
        kind = str(inputs.values.get("dtype")).upper().removesuffix("_E4M3")
        encoding = with_inputs(encoding, kind, None if inputs.values.get("is_dynamic") else "input_scale")
    if encoding.format != "fp8":
        return (encoding,)
    # A layer that was in FP8 already may keep its tensors' names.
    return encoding, dataclasses.replace(encoding, scales="weight_scale_inv")


def _quark_nvfp4(spec: Settings) -> Encoding:
    """Two stages, of which the second quantises the scales of the first."""
    stages = (
        {"dtype": "fp4", "qscheme": "per_group", "group_size": 16},
        {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
    )
    if len(spec.values["weight"]) != len(stages):
        raise spec.error("weight", "one stage, or the two of NVFP4")
    for number, (given, expected) in enumerate(zip(spec.values["weight"], stages, strict=True)):
        stage = Settings(given, f"{spec.where}weight[{number}].")
        stage.refuse("is_dynamic")
        stage.choice("ch_axis", (-1, 1), -1)
        for key, value in expected.items():
            stage.choice(key, (value,))
    return encodings.MODELOPT_NVFP4


def _quark_weight(spec: Settings, reorders: bool) -> Encoding:
    weight = spec.section("weight")
    weight.refuse("is_dynamic", "is_scale_quant")
    dtype = weight.choice("dtype", ("fp4", "fp8_e4m3", "int4", "uint4", "int8"))
    schemes = {
        "fp4": ("per_group",),
        "fp8_e4m3": ("per_tensor", "per_channel", "per_block", "per_group"),
        "int8": ("per_tensor", "per_channel"),
    }
    scheme = weight.choice("qscheme", schemes.get(dtype, ("per_group", "per_channel")))
    block = (WHOLE, WHOLE)
    if scheme == "per_block":
        block = read_block(weight, "block_size")
    elif scheme == "per_channel":
        weight.choice("ch_axis", (0,))
        block = ROW
    elif scheme == "per_group":
        weight.choice("ch_axis", (-1, 1), -1)
        block = (1, read_group(weight))
    if dtype == "fp4":
        weight.choice("group_size", (32,))
        weight.choice("scale_format", ("e8m0",))
        return encodings.MXFP4
    if dtype == "fp8_e4m3":
        return dataclasses.replace(encodings.FP8, block=block)

    weight.choice("zero_point_type", ("int32",), "int32")
    by_group = scheme == "per_group"
    packing = zero_packing = encodings.SIGNED_BYTES
    if dtype != "int8":
        order = AWQ_ORDER if reorders else ()
        packing = Packing(along_rows=by_group, transposed=by_group, order=order, signed=dtype == "int4")
        zero_packing = dataclasses.replace(packing, along_rows=True, transposed=True)
    return dataclasses.replace(
        encodings.integers(packing, block),
        scales_transposed=by_group,
        zeros="weight_zero_point",
        zero_packing=zero_packing,
        symmetric=dtype != "uint4" and weight.choice("symmetric", (True, False), True),
    )
