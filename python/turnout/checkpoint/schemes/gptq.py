"""GPTQ and AWQ, whose libraries share most of their config."""

import re
from collections.abc import Callable

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE, Encoding
from turnout.checkpoint.schemes.common import Encodings, read_group
from turnout.checkpoint.settings import Settings

# How GPTQ's and AWQ's libraries calibrate, which modules they skip, and which kernels they would choose.
_CALIBRATION_KEYS = (
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse"),
    *("dataset", "tokenizer", "batch_size", "model_seqlen", "pad_token_id", "cache_block_outputs", "meta"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "modules_in_block_to_quantize"),
    *("modules_to_not_convert", "lm_head", "model_name_or_path", "model_file_base_name", "name_or_path"),
    *("backend", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "provider", "autoround_version", "iters", "lr"),
    *("minmax_lr", "nsamples", "seqlen", "amp", "gradient_accumulate_steps", "enable_minmax_tuning"),
    *("enable_norm_bias_tuning", "enable_quanted_input", "enable_alg_ext", "low_gpu_mem_usage"),
    *("scale_dtype", "to_quant_block_names"),
)
_GPTQ_KEYS = (
    *("quant_method", "method", "bits", "group_size", "sym", "desc_act", "dynamic", "data_type"),
    *("format", "checkpoint_format", "pack_dtype", *_CALIBRATION_KEYS),
)


def _by_dynamic_rules(settings: Settings, read: Callable[[Settings], Encoding]) -> Encodings:
    """In GPTQModel's `dynamic`, the first pattern that matches overrides settings, or with "-:" skips."""
    usual, rules = read(settings), settings.section("dynamic")

    def allowed(module: str) -> tuple[Encoding, ...]:
        for pattern in rules.values:
            try:
                matches = re.match(re.sub("^[+-]:", "", pattern), module)
            except re.error as error:
                raise settings.error("dynamic", f"valid patterns ({error})") from None
            if matches and pattern.startswith("-:"):
                return ()
            if matches:
                rule = rules.section(pattern)
                return (read(Settings(settings.values | rule.values, rule.where)),)
        return (usual,)

    return allowed


def _check_words(settings: Settings, *own_keys: str) -> None:
    settings.refuse_others((*_GPTQ_KEYS, *own_keys))
    settings.choice("pack_dtype", ("int32",), "int32")
    settings.choice("data_type", ("int",), "int")


def _gptq_encoding(settings: Settings) -> Encoding:
    _check_words(settings)
    group = read_group(settings)
    # With one group, or static ones, the order matters only during calibration.
    if settings.values.get("desc_act") and group != WHOLE and not settings.values.get("static_groups"):
        raise settings.error("desc_act", "false, since Turnout does not apply activation order")
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    first_version = settings.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    symmetric = settings.choice("sym", (True, False), True)
    return encodings.gptq(settings.choice("bits", (4, 8)), group, symmetric, first_version)


def _awq_encoding(settings: Settings) -> Encoding:
    _check_words(settings, "version", "zero_point")
    settings.choice("bits", (4,))
    settings.choice("version" if "version" in settings else "format", ("gemm", "GEMM"), "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise settings.error("backend", "one that packs as AutoAWQ's GEMM does")
    # A rule of GPTQModel's may change `sym`, and then leaves `zero_point` as it was.
    has_zeros = settings.choice("zero_point", (True, False), True) or settings.values.get("sym") is False
    return encodings.awq(read_group(settings), not has_zeros)


def read_gptq(settings: Settings) -> Encodings:
    return _by_dynamic_rules(settings, _gptq_encoding)


def read_awq(settings: Settings) -> Encodings:
    return _by_dynamic_rules(settings, _awq_encoding)
