"""Small models with random weights that transformers makes and saves, and its own blocks as the oracle."""

import copy
import json
import re
import shutil
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import oracle
import turnout

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYER = 1
IDS = torch.randint(2, 64, (2, 24), generator=torch.Generator().manual_seed(0))

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_MLA = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
}
_DEEPSEEK = {
    "moe_intermediate_size": 128,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.25,
}
_GROUPS = {"n_group": 4, "topk_group": 2}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 64}
_QWEN = {"num_experts": 6, "moe_intermediate_size": 128, "intermediate_size": 64, "mlp_only_layers": [0]}

# gpt-oss is square on purpose: no shape check can then catch a missed transpose.
CONFIGS = {
    "deepseek_v2": {**_MLA, **_DEEPSEEK, **_GROUPS, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {**_MLA, **_DEEPSEEK, **_GROUPS},
    "deepseek_v32": {**_MLA, **_DEEPSEEK, **_GROUPS, **_INDEXER},
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": {**_MLA, **_DEEPSEEK},
    "glm_moe_dsa": {**_MLA, **_DEEPSEEK, **_INDEXER},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 32},
    "granitemoe": {"num_local_experts": 6},
    "mixtral": {"num_local_experts": 6},
    "olmoe": {"num_experts": 6},
    "qwen2_moe": {**_QWEN, "shared_expert_intermediate_size": 256},
    "qwen3_moe": {**_QWEN, "norm_topk_prob": True},
}
_LINEAR_ATTENTION = {
    "num_experts": 6,
    "moe_intermediate_size": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
# The families in which `from_pretrained` keeps transformers' own block.
LAYER_CONFIGS = {
    "deepseek_v4": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "num_hash_layers": 1,
        "swiglu_limit": 1.5,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "o_groups": 1,
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        **_INDEXER,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 160,
        "head_dim": 32,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "minimax_m2": {"num_local_experts": 6, "head_dim": 32},
    "mistral4": {**_MLA, **_DEEPSEEK},
    "nemotron_h": {
        **_GROUPS,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 2.25,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 256,
        "layers_block_type": ["full_attention", "moe"],
        "head_dim": 32,
    },
    "qwen3_5_moe_text": {**_LINEAR_ATTENTION, "shared_expert_intermediate_size": 128},
    "qwen3_next": {**_LINEAR_ATTENTION, "shared_expert_intermediate_size": 160},
}


@torch.no_grad()
def make_model(family, attentive=False, **overrides):
    """In bf16. Its experts are large enough to reach gpt-oss's clamp, and no bias is left at zero.

    transformers' own initial weights attend to every key alike. With `attentive`, the keys matter.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **_COMMON | (CONFIGS | LAYER_CONFIGS)[family] | overrides
    )
    # transformers does not list Mistral 4 among its causal models.
    auto = transformers.AutoModelForPreTraining if family == "mistral4" else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if "e_score_correction_bias" in name:
            tensor.normal_(0, 0.1)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif name.endswith(("router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5).mul_(1 if "expert" in name else config.hidden_size**0.5)
        elif re.search(r"\.(mlp|block_sparse_moe|mixer|experts|router)\.", name):
            gain = 4 if "gate_up" in name and family == "gpt_oss" else 1
            tensor.normal_(0, 0.5 if name.endswith("bias") else gain * config.hidden_size**-0.5)
        elif attentive and "norm.weight" in name:
            tensor.uniform_(0.5, 1.5)
        elif attentive and (".self_attn." in name or "embed" in name):
            fan_in = tensor.shape[1] if tensor.dim() == 2 and "embed" not in name else 1
            tensor.normal_(0, 0.3 if name.endswith("bias") else fan_in**-0.5)
    return as_trained(model.eval())


def load_stock(folder, dtype=torch.float64, **options):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", **options
    )
    as_trained(loaded[0] if options.get("output_loading_info") else loaded)
    return loaded


def as_trained(model):
    """transformers does not give latent attention's norms the config's epsilon."""
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
    return model


def block_of(model, layer=LAYER):
    layer = model.model.layers[layer]
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


@torch.no_grad()
def stock_case(block, tokens=24, dtype=torch.bfloat16):
    """x, and what transformers' block gives for it in float64, its router's GEMM rounded as in `dtype`."""
    block = copy.deepcopy(block).double()
    router = block.router if hasattr(block, "router") else block.gate
    linear = torch.nn.functional.linear

    def rounding_logits(x, weight, bias=None):
        if weight is not router.weight:
            return linear(x, weight, bias)
        return linear(x, weight.to(dtype).double(), bias).to(dtype).double()

    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(2 * tokens + 8, router.weight.shape[1], generator=generator).to(dtype)
    # torch.topk breaks ties as it likes.
    best = linear(x.double(), router.weight, getattr(router, "bias", None)).topk(router.top_k + 1).values
    x = x[best[:, -2] - best[:, -1] > 0.03][:tokens]
    assert len(x) == tokens
    with mock.patch("torch.nn.functional.linear", rounding_logits):
        expected = block(x.double()[None])
    return x, (expected[0] if isinstance(expected, tuple) else expected)[0]


def run(layer, x, **for_router):
    out = torch.full_like(x, torch.nan, device=layer.device)
    for_router = {name: each.to(layer.device) for name, each in for_router.items()}
    assert layer(x.to(layer.device), out=out, **for_router) is out
    return out.cpu()


def assert_close(actual, expected, dtype=torch.bfloat16, narrowest=128):
    assert expected.norm() > 0
    assert actual.shape == expected.shape
    assert oracle.row_errors(actual, expected).max() <= oracle.tolerance(dtype, narrowest, narrowest)


@torch.no_grad()
def assert_same_model(ours, stock):
    """By the median token: a near tie may send a few to other experts."""
    actual, expected = (
        ours(IDS.to(ours.device)).logits.cpu().float(),
        copy.deepcopy(stock).float()(IDS).logits,
    )
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.025


def as_indices(chosen, count):
    """A mask's keys as an indexer's choices. A query with fewer than `count` repeats one."""
    is_chosen, indices = chosen.int().topk(min(count, chosen.shape[-1]))
    return indices.where(is_chosen.bool(), indices[..., :1])


def relative_error(actual, expected):
    return float((actual.double().cpu() - expected.double()).norm() / expected.double().norm())


def edited(source, folder, config=None, tensors=None):
    """A copy of a one-file checkpoint. `config` overrides keys, and `tensors` changes the dict in place."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (config or {})))
    if tensors is not None:
        stored = load_file(source / "model.safetensors")
        tensors(stored)
        save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def refused(error, words, *arguments, **options):
    """`load_layer` raises one line that has `words`, in which "..." is any text."""
    with pytest.raises(error, match=".*".join(map(re.escape, words.split("...")))) as caught:
        turnout.load_layer(*arguments, **options)
    assert "\n" not in str(caught.value)


def with_tokenizer(folder):
    """Gives the model 64 words, each of which is rich markup: [/w0] and so on."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"[/w{n}]": n for n in range(64)}, "[/w0]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder
