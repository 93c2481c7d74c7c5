"""compressed-tensors' config, which llm-compressor writes."""

import dataclasses
import re

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE, Encoding
from turnout.checkpoint.packings import Packing
from turnout.checkpoint.schemes.common import ROW, Encodings, read_block, read_group, with_inputs
from turnout.checkpoint.settings import Settings


def read_compressed_tensors(settings: Settings) -> Encodings:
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
    # "weight" and its alias "static" order the columns during calibration only.
    if weights.values.get("actorder", False) not in (False, "weight", "static"):
        raise weights.error("actorder", "null or 'weight', since Turnout does not apply activation order")
    is_integer = weights.choice("type", ("int", "float"), "int") == "int"
    symmetric = weights.choice("symmetric", (True, False) if is_integer else (True,), True)
    bits, formatted = weights.choice("num_bits", (4, 8)), group if "format" in group else settings

    if not is_integer and bits == 4:
        is_nvfp4 = weights.choice("group_size", (16, 32)) == 16
        formatted.choice("format", ("nvfp4-pack-quantized" if is_nvfp4 else "mxfp4-pack-quantized",))
        encoding = encodings.COMPRESSED_NVFP4 if is_nvfp4 else encodings.COMPRESSED_MXFP4
    elif not is_integer:
        formatted.choice("format", ("float-quantized", "naive-quantized", "mxfp8-quantized"))
        encoding = dataclasses.replace(encodings.FP8, block=_compressed_block(weights))
    else:
        stored = formatted.choice("format", ("pack-quantized", "int-quantized", "naive-quantized"))
        block, packing, zero_packing = (
            _compressed_block(weights),
            encodings.SIGNED_BYTES,
            encodings.SIGNED_BYTES,
        )
        if stored == "pack-quantized":
            weights.choice("strategy", ("group", "channel"), "group")
            packing, zero_packing = Packing(bits), Packing(bits, along_rows=True)
        encoding = dataclasses.replace(
            encodings.integers(packing, block, "weight_packed" if stored == "pack-quantized" else "weight"),
            zeros=None if symmetric else "weight_zero_point",
            zero_packing=zero_packing,
            symmetric=symmetric,
            unused=("weight_shape",),
        )

    if "input_activations" not in group:
        return encoding
    inputs = group.section("input_activations")
    kind = f"{'FP' if inputs.values.get('type') == 'float' else 'INT'}{inputs.integer('num_bits')}"
    dynamic = inputs.choice("dynamic", (True, False, "local"), False)
    scale = "input_global_scale" if dynamic == "local" else None if dynamic else "input_scale"
    return with_inputs(encoding, kind, scale)


def _compressed_block(weights: Settings) -> tuple[int, int]:
    usual = "group" if "group_size" in weights else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), usual)
    if strategy == "group":
        return 1, read_group(weights)
    return {"tensor": (WHOLE, WHOLE), "channel": ROW}.get(strategy) or read_block(weights, "block_structure")
