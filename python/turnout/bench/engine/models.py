"""The models by name, as their config.json. What is left out takes transformers' default."""

from typing import Any

Config = dict[str, Any]

_GPT_OSS: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
# A rank of eight has an eighth of the heads, of each MLP's channels and of the vocabulary. The rest is whole.
_FP8_RANK: Config = {
    "num_hidden_layers": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 2048 // 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}

MODELS: dict[str, Config] = {
    "gpt-oss-120b": _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128},
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3-30b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "deepseek-v2-lite": {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "vocab_size": 102400,
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "first_k_dense_replace": 1,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "deepseek-v3-tp8": _FP8_RANK
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 129280 // 8,
        "hidden_size": 7168,
        "intermediate_size": 18432 // 8,
        "n_group": 8,
        "topk_group": 4,
        "num_attention_heads": 128 // 8,
        "num_key_value_heads": 128 // 8,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    },
    # Of its 43 layers, as many as fit in 80 GB beside their caches.
    "deepseek-v4-flash-part": {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 12,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
        "num_hash_layers": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "topk_method": "noaux_tc",
        "expert_dtype": "fp4",
        "num_attention_heads": 64,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "quantization_config": _FP8_RANK["quantization_config"] | {"scale_fmt": "ue8m0"},
    },
    "glm-5-tp8": _FP8_RANK
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 154880 // 8,
        "hidden_size": 6144,
        "intermediate_size": 12288 // 8,
        "n_group": 1,
        "topk_group": 1,
        "num_attention_heads": 64 // 8,
        "num_key_value_heads": 64 // 8,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "indexer_rope_interleave": True,
    },
}


def has_all_layers(name: str, config: Config) -> bool:
    return (
        not name.endswith(("-tp8", "-part"))
        and config["num_hidden_layers"] == MODELS[name]["num_hidden_layers"]
    )


def config_of(name: str, layers: int | None, context: int) -> Config:
    if name not in MODELS:
        raise ValueError(f"MODEL is {name!r}; expected one of {', '.join(MODELS)}.")
    config = MODELS[name]
    return config | {
        "dtype": "bfloat16",
        "num_hidden_layers": layers or config["num_hidden_layers"],
        "max_position_embeddings": max(config.get("max_position_embeddings", 0), context),
    }
