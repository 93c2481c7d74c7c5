"""Each family's layer against transformers' own block."""

import json

import pytest
import torch
import transformers

import turnout
from models.support import (
    CONFIGS,
    DEVICES,
    LAYER,
    LAYER_CONFIGS,
    assert_close,
    block_of,
    edited,
    make_model,
    run,
    stock_case,
)
from turnout.checkpoint.families import FAMILIES


def test_every_family_has_a_case():
    assert {*CONFIGS, "kimi_k2"} == {name for name, family in FAMILIES.items() if family.replaces_block}
    assert {*CONFIGS, *LAYER_CONFIGS, "kimi_k2"} == set(FAMILIES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", CONFIGS)
def test_layer_matches_transformers(saved, family, device):
    folder, model = saved(family)
    layer = turnout.load_layer(folder, LAYER, device=device)
    for tokens in (1, 24, 200):
        x, expected = stock_case(block_of(model), tokens)
        assert_close(run(layer, x), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen2_moe"])
def test_fp16_input(saved, family, device):
    folder, model = saved(family)
    x, expected = stock_case(block_of(model), dtype=torch.float16)
    assert_close(run(turnout.load_layer(folder, LAYER, device=device), x), expected, torch.float16)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("olmoe", {"norm_topk_prob": True, "hidden_act": "gelu"}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("granitemoe", {"hidden_act": "relu2"}),
        ("granitemoe", {"num_local_experts": 3, "intermediate_size": 136}),
        ("gpt_oss", {"intermediate_size": 160}),
        ("deepseek_v2", {"topk_method": "greedy", "n_shared_experts": 1}),
        ("deepseek_v3", {"norm_topk_prob": False, "n_shared_experts": 2}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 160}),
    ],
    ids=str,
)
def test_config_options_are_applied(saved, family, overrides):
    folder, model = saved(family, **overrides)
    x, expected = stock_case(block_of(model))
    assert_close(run(turnout.load_layer(folder, LAYER), x), expected)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3"])
@pytest.mark.parametrize("how", [{"save_original_format": False}, {"max_shard_size": "100KB"}], ids=str)
def test_other_ways_of_saving(saved, tmp_path, family, how):
    _, model = saved(family)
    model.save_pretrained(tmp_path, **how)
    x, expected = stock_case(block_of(model))
    assert_close(run(turnout.load_layer(tmp_path, LAYER), x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_weights_keep_their_dtype(tmp_path, dtype):
    model = make_model("olmoe").to(dtype)
    model.save_pretrained(tmp_path)
    layer = turnout.load_layer(tmp_path, LAYER)
    assert layer.experts.down.values.dtype == dtype
    x, expected = stock_case(block_of(model))
    assert_close(run(layer, x), expected)


def test_kimi_k2_is_deepseek_v3_with_384_experts(saved, tmp_path):
    sizes = {
        "hidden_size": 32,
        "moe_intermediate_size": 32,
        "n_routed_experts": 384,
        "num_experts_per_tok": 8,
    }
    folder, model = saved("deepseek_v3", **sizes, n_group=1, topk_group=1, routed_scaling_factor=2.827)
    published = {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    layer = turnout.load_layer(edited(folder, tmp_path, published), LAYER)
    x, expected = stock_case(block_of(model), tokens=2)
    assert_close(run(layer, x), expected, narrowest=32)


@torch.no_grad()
def test_deepseeks_gates_fade_when_every_score_is_tiny(tmp_path):
    """Its router adds 1e-20 to the sum that it divides by. Here each logit is -50, and the bias chooses."""
    model, x = make_model("deepseek_v3"), torch.ones(1, 128, dtype=torch.bfloat16)
    block_of(model).gate.weight.fill_(-50 / 128)
    model.save_pretrained(tmp_path)
    assert_close(run(turnout.load_layer(tmp_path, LAYER), x), block_of(model).double()(x.double()[None])[0])


def test_gpt_oss_rows_are_contiguous(saved):
    """The tuned GPU kernels do not take the checkpoint's transposed form."""
    experts = turnout.load_layer(saved("gpt_oss")[0], LAYER).experts
    assert experts.gate_up.values.is_contiguous()
    assert experts.down.values.is_contiguous()


def test_gpt_oss_limit_and_alpha_come_from_the_config(saved, tmp_path):
    folder, _ = saved("gpt_oss")
    block = block_of(make_model("gpt_oss"))
    block.experts.limit, block.experts.alpha = 2.0, 1.1
    x, expected = stock_case(block)
    assert_close(
        run(turnout.load_layer(edited(folder, tmp_path, {"swiglu_limit": 2, "swiglu_alpha": 1.1}), LAYER), x),
        expected,
    )


@pytest.mark.parametrize("family", CONFIGS | LAYER_CONFIGS)
def test_defaults_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family)
    for key, default in FAMILIES[family].defaults.items():
        # These are derived, fixed in the model's code, or None for "no groups".
        if default not in (None, []) and getattr(config, key, None) is not None:
            assert getattr(config, key) == default, key


def test_config_saved_by_an_editor_or_an_older_transformers(saved, tmp_path):
    folder, model = saved("qwen3_moe")
    config = json.loads((edited(folder, tmp_path) / "config.json").read_text())
    config["num_experts"] = config.pop("num_local_experts", 6)
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    x, expected = stock_case(block_of(model))
    assert_close(run(turnout.load_layer(str(tmp_path), LAYER), x), expected)
