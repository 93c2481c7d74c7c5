"""Quantised checkpoints against the values that each format's own library gives them."""

import json

import pytest
import torch
from safetensors.torch import load_file

import oracle
import turnout
from models.quantized import CHECKPOINTS
from models.support import (
    DEVICES,
    assert_close,
    assert_same_model,
    block_of,
    edited,
    refused,
    run,
    stock_case,
)


def last_layer(model):
    return len(model.model.layers) - 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_layer_matches_the_dequantized_block(quantized, name, device):
    folder, twin = quantized(name)
    layer = turnout.load_layer(folder, last_layer(twin), device=device)
    assert layer.experts.gate_up.format == layer.experts.down.format == CHECKPOINTS[name][0]
    assert (layer.shared is not None) == name.endswith("dense-shared")
    for tokens in (3, 100):
        x, expected = stock_case(block_of(twin, -1), tokens)
        assert_close(run(layer, x), expected, narrowest=x.shape[1])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_whole_model_keeps_its_experts_packed(quantized, name):
    folder, twin = quantized(name)
    model = turnout.from_pretrained(folder, device="cpu")
    assert block_of(model, -1).layer.experts.down.format == CHECKPOINTS[name][0]
    assert_same_model(model, twin)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["quark-gpt-oss-a-fp8", "modelopt-deepseek-fp8", "deepseek-v3-fp8"])
def test_fp8_inputs_use_the_checkpoints_scales(quantized, name, device):
    folder, twin = quantized(name)
    native, layer = (
        turnout.load_layer(folder, last_layer(twin), device=device, input_precision=precision)
        for precision in ("native", "fp8")
    )
    assert "FP8 activations" in str(native.explain(1))
    assert "go unused" in str(native.explain(1))
    assert "go unused" not in str(layer.explain(1))

    stored = load_file(folder / "model.safetensors")
    if name == "deepseek-v3-fp8":
        assert layer.experts.input_scales is None
    else:
        first = "gate_up_proj" if "gpt-oss" in name else "up_proj"
        for scales, projection in zip(layer.experts.input_scales, (first, "down_proj"), strict=True):
            names = (f"model.layers.0.mlp.experts.{expert}.{projection}.input_scale" for expert in range(3))
            assert scales[:3].tolist() == [float(stored[each]) for each in names]

    x = stock_case(block_of(twin, -1))[0].to(device)
    [(experts, ids, gates)] = layer._calls(x)
    assert oracle.row_errors(layer(x), oracle.moe(x, experts, ids, gates)).max() < 6e-2
    assert not torch.equal(layer(x), native(x))


def test_gate_and_up_share_the_larger_of_their_input_scales(quantized, tmp_path):
    name = "model.layers.0.mlp.experts.{}.{}_proj.input_scale"
    raised = {name.format(0, "gate"): torch.tensor(3.0), name.format(1, "up"): torch.tensor(5.0)}
    folder = edited(
        quantized("modelopt-deepseek-fp8")[0], tmp_path, tensors=lambda tensors: tensors.update(raised)
    )
    assert turnout.load_layer(folder, 0, input_precision="fp8").experts.input_scales[0][:2].tolist() == [3, 5]


def test_modelopt_settings_in_their_own_file(quantized, tmp_path):
    folder, twin = quantized("modelopt-deepseek-nvfp4")
    older = edited(folder, tmp_path, {"quantization_config": None})
    settings = json.loads((older / "hf_quant_config.json").read_text())
    settings["quantization"]["kv_cache_quant_algo"] = "FP8"
    (older / "hf_quant_config.json").write_text(json.dumps(settings))
    layer = turnout.load_layer(older, 0)
    x, expected = stock_case(block_of(twin, 0))
    assert_close(run(layer, x), expected, narrowest=32)
    assert "NVFP4 activations" in str(layer.explain(1))
    assert "KV-cache scales go unused" in str(layer.explain(1))


def test_fp8_method_with_a_scale_for_each_tensor(quantized, tmp_path):
    """vLLM's older convention has ModelOpt's tensors under another config."""
    folder, twin = quantized("modelopt-deepseek-fp8")
    config = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    x, expected = stock_case(block_of(twin, 0))
    assert_close(run(turnout.load_layer(edited(folder, tmp_path, config), 0), x), expected, narrowest=32)


def with_setting(folder, destination, path, value):
    settings = section = json.loads((folder / "config.json").read_text())["quantization_config"]
    *parents, key = path.split("/")
    for parent in parents:
        section = section[parent]
    section[key] = value
    return edited(folder, destination, {"quantization_config": settings})


GROUP = "config_groups/group_0/"


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("compressed-int4", GROUP + "weights/symmetric", False, "symmetric is False...zero points"),
        ("compressed-int4", GROUP + "weights/actorder", "group", "actorder is 'group'...activation order"),
        ("compressed-int4", GROUP + "weights/num_bits", 8, "num_bits is 8; expected 4"),
        ("compressed-int4", GROUP + "weights/group_size", 64, "weight_scale has shape [384, 1]...[384, 2]"),
        ("compressed-int4", GROUP + "weights/codebook", [1], "codebook is [1], which Turnout does not apply"),
        ("compressed-int4", GROUP + "format", "marlin-24", "format is 'marlin-24'"),
        ("compressed-int4", GROUP + "targets", ["re:.*attn"], "has scales that config.json does not account"),
        ("compressed-int4", GROUP + "output_activations", {"num_bits": 8}, "output_activations is"),
        ("compressed-int4", "transform_config", {"config_groups": {"u": 1}}, "transform_config is"),
        ("compressed-int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "'sparse-24-bitmask'"),
        ("deepseek-v3-fp8", "expert_dtype", "int4", "expert_dtype is 'int4'; expected one of 'fp8'"),
        ("deepseek-v3-fp8", "fmt", "e5m2", "fmt is 'e5m2'"),
        ("deepseek-v3-fp8", "weight_block_size", [64, 128], "weight_scale_inv has shape [3, 1]...[6, 1]"),
        ("deepseek-v3-fp8", "weight_block_size", [128], "weight_block_size is [128]"),
        ("deepseek-v3-fp8", "rotate", True, "rotate is True, which Turnout does not apply"),
        ("quark-gpt-oss-a-fp8", "export/weight_format", "fake_quantized", "'fake_quantized'"),
        ("quark-gpt-oss-a-fp8", "algo_config", [{"name": "rotation"}], "algo_config.name is 'rotation'"),
        ("quark-gpt-oss-a-fp8", "layer_quant_config", {"*experts*": {"weight": {"dtype": "int4"}}}, "'int4'"),
        ("modelopt-deepseek-nvfp4", "quant_algo", "NVFP4_AWQ", "quant_algo is 'NVFP4_AWQ'"),
    ],
    ids=str,
)
def test_settings_that_are_not_applied_are_refused(quantized, tmp_path, name, path, value, words):
    folder, twin = quantized(name)
    refused(ValueError, words, with_setting(folder, tmp_path, path, value), last_layer(twin))


@pytest.mark.parametrize("suffix", ["weight_zero_point", "weight_g_idx"])
def test_tensors_that_are_not_applied_are_refused_on_every_rank(quantized, tmp_path, suffix):
    name = f"model.layers.1.mlp.experts.7.down_proj.{suffix}"
    folder = edited(
        quantized("compressed-int4")[0], tmp_path, tensors=lambda t: t.update({name: torch.ones(3)})
    )
    refused(ValueError, f"{name}, which Turnout does not apply", folder, 1, ep=(0, 2))


def test_a_tensor_that_is_not_applied_outside_the_experts_is_refused(quantized, tmp_path):
    name = "model.layers.0.self_attn.o_proj.pre_quant_scale"
    folder = edited(
        quantized("deepseek-v3-fp8")[0], tmp_path, tensors=lambda t: t.update({name: torch.ones(3)})
    )
    with pytest.raises(ValueError, match="pre_quant_scale, which Turnout does not apply"):
        turnout.from_pretrained(folder, device="cpu")
