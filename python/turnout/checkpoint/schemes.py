"""Each library's `quantization_config`, read into the encodings that a module may have.

What a reader does not know, it refuses by name. Lists of unquantised modules need no reading: a module whose
weight is a plain float tensor is dense.
"""

import dataclasses
import fnmatch
import re
from collections.abc import Callable

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE, Encoding
from turnout.checkpoint.files import Files
from turnout.checkpoint.settings import Settings

_MODELOPT_CONFIG = "hf_quant_config.json"
_KV_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config")

Encodings = Callable[[str], tuple[Encoding, ...]]
"""From a module's name to the encodings that the config allows it."""


@dataclasses.dataclass(frozen=True)
class Scheme:
    method: str | None
    encodings: Encodings
    quantizes_kv: bool = False


def read_scheme(files: Files, config: Settings) -> Scheme:
    key = "compression_config" if "compression_config" in config else "quantization_config"
    if key in config:
        settings = config.section(key)
        method = settings.choice("quant_method", _READERS, "modelopt" if "quant_algo" in settings else None)
        if method == "fp8" and "expert_dtype" in config:
            settings.values.setdefault("expert_dtype", config.values["expert_dtype"])
    elif (beside := files.json(_MODELOPT_CONFIG)) is not None:
        settings = Settings(beside, f"{files.name}: {_MODELOPT_CONFIG}: ").section("quantization")
        method = "modelopt"
    else:
        return Scheme(None, lambda _: ())
    return Scheme(method, _READERS[method](settings), any(settings.values.get(key) for key in _KV_KEYS))


def _with_inputs(encoding: Encoding, inputs: str, scale: str | None = None) -> Encoding:
    """`scale` names the tensor of a static input scale."""
    label = f"{'static' if scale else 'dynamic'} {inputs}"
    if scale is None or inputs == "FP8":
        return dataclasses.replace(encoding, inputs=label, input_scale=scale)
    return dataclasses.replace(encoding, inputs=label, unused=(*encoding.unused, scale))


def _block(settings: Settings, key: str) -> tuple[int, int]:
    block = settings.items(key, int)
    if len(block) != 2 or min(block) < 1 or block[1] % 32 != 0:
        raise settings.error(key, "[rows, columns], with the columns a multiple of 32")
    return block[0], block[1]


def _mxfp4(settings: Settings) -> Encodings:
    settings.refuse_others(("quant_method", "modules_to_not_convert", "dequantize"))
    return lambda _: (encodings.OPENAI_MXFP4,)


def _fp8(settings: Settings) -> Encodings:
    settings.refuse_others(
        (
            *("quant_method", "fmt", "scale_fmt", "activation_scheme", "weight_block_size", "dequantize"),
            *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "kv_cache_scheme"),
            "expert_dtype",
        )
    )
    fp4 = settings.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
    settings.choice("fmt", ("e4m3",), "e4m3")
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")
    static = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    block = _block(settings, "weight_block_size") if "weight_block_size" in settings else (WHOLE, WHOLE)
    conventions = ((encodings.DEEPSEEK_FP8, "activation_scale"), (encodings.FP8, "input_scale"))
    allowed = tuple(
        _with_inputs(dataclasses.replace(encoding, block=block), "FP8", scale if static else None)
        for encoding, scale in conventions
    )
    packed = _with_inputs(encodings.DEEPSEEK_MXFP4, "FP8", "activation_scale" if static else None)
    short, short_packed = (
        dataclasses.replace(each, scales=encodings.SHORT_SCALE) for each in (allowed[0], packed)
    )
    # Under DeepSeek-V4's own names, vLLM takes a config without the key for FP4.
    experts = (
        (packed, short_packed) if fp4 else (*allowed, short if "expert_dtype" in settings else short_packed)
    )
    return lambda module: experts if ".experts." in module else (*allowed, short)


def _modelopt(settings: Settings) -> Encodings:
    settings.refuse_others(
        (
            *("quant_method", "quant_algo", "group_size", "producer", "config_groups"),
            *("ignore", "exclude_modules", *_KV_KEYS),
        )
    )
    if settings.choice("quant_algo", ("NVFP4", "FP8")) == "FP8":
        return lambda _: (_with_inputs(encodings.FP8, "FP8", "input_scale"),)
    settings.choice("group_size", (16,), 16)
    return lambda _: (_with_inputs(encodings.MODELOPT_NVFP4, "NVFP4", "input_scale"),)


def _compressed_tensors(settings: Settings) -> Encodings:
    settings.refuse_others(
        (
            *("quant_method", "version", "config_groups", "format", "quantization_status", "ignore"),
            *("global_compression_ratio", "kv_cache_scheme", "sparsity_config"),
        )
    )
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    sections = settings.section("config_groups")
    groups = [sections.section(name) for name in sections.values]

    def closeness(group: Settings, module: str) -> int:
        """As in compressed-tensors, a name beats a pattern, and a pattern a class."""
        targets = group.items("targets", str)
        try:
            matches = any(each.startswith("re:") and re.match(each[3:], module) for each in targets)
        except re.error as error:
            raise group.error("targets", f"valid patterns ({error})") from None
        return 3 if module in targets else 2 if matches else int("Linear" in targets)

    def allowed(module: str) -> tuple[Encoding, ...]:
        group = max(groups, key=lambda group: closeness(group, module), default=None)
        if group is None or closeness(group, module) == 0 or "weights" not in group:
            return ()
        return (_compressed_group(group, settings),)

    return allowed


def _compressed_group(group: Settings, settings: Settings) -> Encoding:
    group.refuse_others(("targets", "weights", "input_activations", "format"))
    weights = group.section("weights")
    weights.refuse_others(
        (
            *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
            *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
        )
    )
    if not weights.choice("symmetric", (True, False), True):
        raise weights.error("symmetric", "true, since Turnout does not apply zero points")
    # "weight" and its alias "static" order the columns during calibration only.
    if weights.values.get("actorder", False) not in (False, "weight", "static"):
        raise weights.error("actorder", "null or 'weight', since Turnout does not apply activation order")

    stored: tuple[str, ...]
    if weights.choice("type", ("int", "float"), "int") == "int":
        weights.choice("num_bits", (4,))
        stored, encoding = ("pack-quantized",), encodings.COMPRESSED_INT4
        per_row = weights.choice("strategy", ("group", "channel"), "group") == "channel"
        columns = WHOLE if per_row else weights.integer("group_size")
        if columns % 32 != 0:
            raise weights.error("group_size", "a multiple of 32")
        encoding = dataclasses.replace(encoding, block=(1, columns))
    elif weights.choice("num_bits", (4, 8)) == 8:
        strategy = weights.choice("strategy", ("tensor", "channel", "block"), "tensor")
        blocks = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}
        block = blocks.get(strategy) or _block(weights, "block_structure")
        stored = ("float-quantized", "naive-quantized")
        encoding = dataclasses.replace(encodings.FP8, block=block)
    elif weights.choice("group_size", (16, 32)) == 16:
        stored, encoding = ("nvfp4-pack-quantized",), encodings.COMPRESSED_NVFP4
    else:
        stored, encoding = ("mxfp4-pack-quantized",), encodings.COMPRESSED_MXFP4
    (group if "format" in group else settings).choice("format", stored)

    if "input_activations" not in group:
        return encoding
    inputs = group.section("input_activations")
    kind = f"{'FP' if inputs.values.get('type') == 'float' else 'INT'}{inputs.integer('num_bits')}"
    dynamic = inputs.choice("dynamic", (True, False, "local"), False)
    scale = "input_global_scale" if dynamic == "local" else None if dynamic else "input_scale"
    return _with_inputs(encoding, kind, scale)


# These leave their whole effect in the stored weights.
_QUARK_OFFLINE_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "autosmoothquant")


def _quark(settings: Settings) -> Encodings:
    settings.refuse_others(
        (
            *("quant_method", "version", "quant_mode", "export", "exclude", "algo_config"),
            *("global_quant_config", "layer_quant_config", "layer_type_quant_config"),
            *("kv_cache_quant_config", "kv_cache_post_rope", "softmax_quant_spec"),
        )
    )
    export = settings.section("export")
    export.choice("weight_format", ("real_quantized",), "real_quantized")
    algorithms = settings.values.get("algo_config", [])
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        Settings(algorithm, f"{settings.where}algo_config.").choice("name", _QUARK_OFFLINE_ALGORITHMS)
    by_name, by_type = settings.section("layer_quant_config"), settings.section("layer_type_quant_config")

    def allowed(module: str) -> tuple[Encoding, ...]:
        for pattern in by_name.values:
            if fnmatch.fnmatchcase(module, pattern):
                return _quark_spec(by_name.section(pattern))
        if "Linear" in by_type:
            return _quark_spec(by_type.section("Linear"))
        return _quark_spec(settings.section("global_quant_config"))

    return allowed


def _quark_spec(spec: Settings) -> tuple[Encoding, ...]:
    spec.refuse_others(("weight", "input_tensors", "output_tensors", "target_device"))
    if "weight" not in spec:
        return ()
    weight = spec.section("weight")
    weight.refuse("is_dynamic", "is_scale_quant")
    if weight.choice("dtype", ("fp4", "fp8_e4m3")) == "fp4":
        for key, value in {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}.items():
            weight.choice(key, (value,))
        weight.choice("ch_axis", (-1, 1), -1)
        encoding = encodings.MXFP4
    elif weight.choice("qscheme", ("per_tensor", "per_channel")) == "per_channel":
        weight.choice("ch_axis", (0,))
        encoding = dataclasses.replace(encodings.FP8, block=(1, WHOLE))
    else:
        encoding = encodings.FP8
    if "output_tensors" in spec:
        # This is how Quark stores the scales of an FP8 KV cache.
        encoding = dataclasses.replace(encoding, unused=("output_scale",))
    if "input_tensors" not in spec:
        return (encoding,)
    inputs = spec.section("input_tensors")
    kind = str(inputs.values.get("dtype")).upper().removesuffix("_E4M3")
    return (_with_inputs(encoding, kind, None if inputs.values.get("is_dynamic") else "input_scale"),)


_READERS: dict[str, Callable[[Settings], Encodings]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mxfp4": _mxfp4,
    "quark": _quark,
}
