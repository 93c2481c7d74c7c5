"""What the loader cannot read rightly, it refuses in one line that names the cause."""

import json

import pytest
import torch

from models.support import LAYER, edited, refused

EXPERT = "model.layers.1.mlp.experts.3."


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        (
            "qwen3_moe",
            {"model_type": "llama"},
            "model_type is 'llama'; expected one of...'gpt_oss'...'mixtral'",
        ),
        ("qwen3_moe", {"model_type": ["x"]}, "model_type is ['x']"),
        (
            "qwen3_moe",
            {"quantization_config": {"quant_method": "hqq"}},
            "quant_method is 'hqq'...'fp8'...'mxfp4'",
        ),
        ("qwen3_moe", {"quantization_config": "fp8"}, "quantization_config is 'fp8'; expected a JSON object"),
        ("qwen3_moe", {"hidden_act": "tanh"}, "hidden_act is 'tanh'; expected one of 'silu'"),
        ("qwen3_moe", {"hidden_size": "128"}, "hidden_size is '128'; expected an integer"),
        (
            "qwen3_moe",
            {"num_experts_per_tok": 7},
            "num_experts_per_tok is 7; expected an integer from 1 to 6",
        ),
        ("qwen3_moe", {"moe_intermediate_size": None}, "moe_intermediate_size is missing"),
        (
            "qwen3_moe",
            {"moe_intermediate_size": 2**17},
            "gate_proj.weight has shape [128, 128]; expected [131072",
        ),
        (
            "qwen3_moe",
            {"hidden_size": 64},
            "gate.weight has shape [6, 128]; expected [6, 64] from config.json",
        ),
        ("qwen3_moe", {"swiglu_limit": 10.0}, "swiglu_limit is 10.0, which Turnout does not apply"),
        ("mixtral", {"num_local_experts": 8}, "no tensor...experts.6.w1.weight"),
        ("mixtral", {"num_local_experts": 4}, "has a tensor...experts.4.w1.weight"),
        ("granitemoe", {"intermediate_size": 64}, "[6, 256, 128]; expected [6, 128, 128]"),
        ("deepseek_v3", {"n_shared_experts": 0}, "has a tensor...shared_experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'; expected 'sigmoid'"),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5; expected a divisor of the 12 experts"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob is True"),
    ],
    ids=str,
)
def test_config(saved, tmp_path, family, config, words):
    refused(ValueError, words, edited(saved(family)[0], tmp_path, config), LAYER)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"up_proj.weight": None}, "no tensor...experts.3.up_proj.weight"),
        ({"up_proj.bias": torch.ones(128)}, "experts.3.up_proj.bias, which Turnout does not apply"),
        ({"up_proj.weight_scale": torch.ones(1)}, "experts.3.up_proj has scales...quantisation is none"),
        ({"up_proj.weight": torch.ones(128, 128).to(torch.float8_e4m3fn)}, "up_proj.weight is F8_E4M3"),
        ({"up_proj.weight": torch.ones(128, 128)}, "experts.3.up_proj is dense (float32)...(bfloat16)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors(saved, tmp_path, changes, words):
    def change(tensors):
        for name, tensor in changes.items():
            tensors.pop(EXPERT + name, None)
            if tensor is not None:
                tensors[EXPERT + name] = tensor

    refused(ValueError, words, edited(saved("qwen3_moe")[0], tmp_path, tensors=change), LAYER)


def test_layers(saved, tmp_path):
    folder, _ = saved("qwen3_moe")
    refused(ValueError, "layer 0 is dense; the MoE layers are 1", folder, 0)
    refused(ValueError, "layer 2 does not exist", folder, 2)
    refused(ValueError, "layer -1 does not exist", folder, -1)
    refused(TypeError, "layer is of type str", folder, "1")
    refused(ValueError, "no experts for layer 0", edited(folder, tmp_path, {"mlp_only_layers": []}), 0)


def test_arguments(saved):
    folder, _ = saved("deepseek_v3")
    refused(TypeError, "checkpoint is of type int", 3, LAYER)
    refused(ValueError, "device is 'tpu'", folder, LAYER, device="tpu")
    refused(ValueError, "device is 'cuda:99'", folder, LAYER, device="cuda:99")
    refused(ValueError, "tp is (2, 2)", folder, LAYER, tp=(2, 2))
    refused(TypeError, "ep is 2", folder, LAYER, ep=2)
    refused(ValueError, "input_precision is 'fp4'", folder, LAYER, input_precision="fp4")
    refused(ValueError, "capacity is 8", folder, LAYER, capacity=8)
    refused(TypeError, "tp_group is of type str", folder, LAYER, tp_group="world")
    refused(ValueError, "expert_map has 2 entries", folder, LAYER, expert_map=[0, 1])
    refused(ValueError, "0 to 1, each once", folder, LAYER, expert_map=[0, 0] + [-1] * 10)
    refused(ValueError, "shared experts count once", folder, LAYER, expert_map=[0, 1] + [-1] * 10)


def test_files(saved, tmp_path):
    folder, _ = saved("olmoe")
    refused(FileNotFoundError, "is not a folder, and not a valid Hub id", tmp_path / "absent", LAYER)
    refused(FileNotFoundError, "has no config.json", tmp_path, LAYER)
    refused(ValueError, "is a file; expected the folder", folder / "model.safetensors", LAYER)
    weights = edited(folder, tmp_path) / "model.safetensors"
    for content in (weights.read_bytes()[:-100], b""):
        weights.write_bytes(content)
        refused(ValueError, "model.safetensors is not a whole safetensors file", tmp_path, LAYER)
    weights.unlink()
    refused(FileNotFoundError, "reads safetensors only", tmp_path, LAYER)
    (tmp_path / "config.json").write_text("{")
    refused(ValueError, "config.json is not valid JSON", tmp_path, LAYER)


def test_shards(saved, tmp_path):
    saved("olmoe")[1].save_pretrained(tmp_path, max_shard_size="100KB")
    path = tmp_path / "model.safetensors.index.json"
    shards = json.loads(path.read_text())["weight_map"]
    name = EXPERT + "up_proj.weight"
    for file, words in [("../other", "a file inside the folder"), (shards["lm_head.weight"], "says so")]:
        path.write_text(json.dumps({"weight_map": shards | {name: file}}))
        refused(ValueError, words, tmp_path, LAYER)
    path.write_text(json.dumps({"weight_map": shards}))
    (tmp_path / shards[name]).unlink()
    refused(FileNotFoundError, f"the file {shards[name]}...is missing", tmp_path, LAYER)
