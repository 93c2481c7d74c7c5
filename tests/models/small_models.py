"""Every MoE family of the installed transformers, as a small random model."""

import copy
import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

_MODELS = Path(transformers.__file__).parent / "models"
FAMILIES = sorted(
    path.parent.name
    for path in _MODELS.glob("*/modeling_*.py")
    if re.search(r"^class \w*Experts\w*\(", path.read_text(), re.MULTILINE)
)
VOCABULARY = 96

# Each config takes those that it has.
_SIZES = {
    ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"): VOCABULARY,
    ("hidden_size", "d_model", "out_hidden_size", "ple_embed_dim", "text_hidden_size", "projection_dim"): 64,
    ("num_hidden_layers", "n_layers"): 4,
    ("num_layers", "depth"): 2,
    ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "num_sliding_attention_heads"): 2,
    ("swa_num_attention_heads", "swa_num_key_value_heads", "index_n_heads", "index_num_heads"): 2,
    ("linear_num_heads", "linear_num_key_heads", "linear_num_value_heads"): 2,
    ("head_dim", "swa_head_dim", "global_head_dim", "index_head_dim", "query_pre_attn_scalar"): 32,
    ("linear_head_dim", "linear_key_head_dim", "linear_value_head_dim", "rotary_dim"): 16,
    ("q_lora_rank", "kv_lora_rank", "v_head_dim", "o_lora_rank", "hidden_size_per_layer_input"): 32,
    ("qk_nope_head_dim", "qk_rope_head_dim"): 16,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 4,
    ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"): 2,
    ("n_group", "topk_group", "num_expert_group", "first_k_dense_replace", "n_groups", "o_groups"): 1,
    ("zero_expert_num",): 2,
    ("moe_hidden_size", "share_expert_dim", "router_hidden_size", "hc_lowrank"): 32,
    ("pad_token_id", "bos_token_id", "eos_token_id", "sep_token_id", "eod_token_id"): 0,
    ("mamba_n_heads", "mamba_num_heads"): 4,
    ("mamba_d_head", "mamba_head_dim"): 32,
    ("mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size"): 16,
    ("ngram_vocab_size_base",): 128,
}
_WIDTHS = re.compile(r"intermediate_size|ffn_hidden_size|^d_ff$|^mlp_dim$")
_WIDTH = 96
_HYBRID = ["linear_attention", "full_attention"] * 2
_SAM = {"output_channels": 8, "downsample_channels": [8, 64], "image_size": 64}
# What else a config needs, by its `model_type`, to be small, to be valid and to have experts.
_SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2, "expert_swiglu_limit_list": [0, 0, 4, 7]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": _WIDTH},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", *["sparse"] * 3]},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"layer_types": ["full_attention"] * 4},
    "dots3_note_audio_encoder": {
        "adapter_input_size": 64,
        "adapter_out_dim": 64,
        "downsample_hidden_size": 8,
    },
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0], "adapter_in_dim": 64, "adapter_out_dim": 64},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [_WIDTH, 32], "head_dim": 128},
    "deepseek_ocr2_sam_vision_model": _SAM,
    "unlimited_ocr_sam_vision_model": _SAM,
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"head_dim": 128},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64, "index_head_dim": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _HYBRID},
    "kolibri1_1": {"num_key_value_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": dict.fromkeys(("projector_input_dim", "projector_output_dim"), 64),
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark": {"projector_hidden_size": 64},
    "muse_spark_audio": {"patch_sizes": [4], "hidden_sizes": [16], "depths": [1]},
    "nllb-moe": dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 16),
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_audio_encoder": {
        **{"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16},
        **{"output_dim": 64, "downsample_hidden_size": 8},
    },
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCABULARY},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32},
        **{"indexer_budget": 64, "indexer_compress_ratio": 4},
    },
    "step3p5": {
        "sliding_window": 8,
        "swiglu_limits": [0, 0, 4, 7],
        "mlp_layer_types": ["dense", *["sparse"] * 3],
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _small(config_class, overrides, is_text=True):
    """The keywords of a small config. `overrides` are for its text model, and other towers have one layer."""
    fields = {field.name for field in dataclasses.fields(config_class)}
    sizes = {key: size for keys, size in _SIZES.items() for key in keys if key in fields}
    sizes |= {key: _WIDTH for key in fields if _WIDTHS.search(key)}
    if not is_text:
        sizes |= dict.fromkeys(fields & {"num_hidden_layers", "depth"}, 1)
    defaults = config_class() if config_class.sub_configs else None
    for name in config_class.sub_configs:
        if (part := getattr(defaults, name, None)) is not None:
            holds_text = is_text and name in ("text_config", "thinker_config")
            sizes[name] = _small(type(part), overrides, holds_text) | {"model_type": part.model_type}
    sizes |= copy.deepcopy(_SPECIAL.get(config_class.model_type, {}))
    return sizes | (overrides if is_text and not config_class.sub_configs else {})


def small_config(family, **overrides):
    """Of the family's whole model, with its other towers."""
    types = [each for each in CONFIG_MAPPING_NAMES if model_type_to_module_name(each) == family]
    classes = {each: transformers.CONFIG_MAPPING[each] for each in types}
    config_class = classes.get(family) or max(classes.values(), key=lambda each: len(each.sub_configs))
    return config_class(**_small(config_class, overrides))


def _model_class(config):
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise LookupError(config.model_type)


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


@torch.no_grad()
def small_model(family, **overrides):
    """In bf16, as the family is published. Its experts decide the output, and reach a clamp at 7."""
    torch.manual_seed(0)
    config = small_config(family, **overrides)
    model = _model_class(config)._from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    for module in experts_of(model):
        for name, parameter in module.named_parameters(recurse=False):
            parameter.normal_(0, 0.5 if "up_proj" in name or "bias" in name else 0.01)
    return model.eval()
