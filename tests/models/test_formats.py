"""Quantised checkpoints against the values that each format's own library gives them."""

import copy
import functools
import json
import math

import pytest
import torch
from safetensors.torch import load_file

import oracle
import turnout
from models.quantized import CHECKPOINTS
from models.support import (
    CONFIGS,
    DEVICES,
    IDS,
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


@pytest.mark.parametrize("name", [name for name, (format, _) in CHECKPOINTS.items() if format == "int4"])
def test_only_asymmetric_weights_hold_zero_points(quantized, name):
    folder, twin = quantized(name)
    experts = turnout.load_layer(folder, last_layer(twin)).experts
    asymmetric = "zeros" in name or name in ("awq", "gptq-v1", "gptq-v2", "quark-qwen-uint4")
    assert (experts.gate_up.zeros is not None) == (experts.down.zeros is not None) == asymmetric
    assert experts.down.values.untyped_storage().nbytes() == math.prod(experts.down.shape) // 2
    if name == "gptq-v1":
        assert (experts.down.zeros[:, 3] == 0).all()


def with_tensors(folder, destination, tensors):
    return edited(folder, destination, tensors=lambda stored: stored.update(tensors))


@pytest.mark.parametrize("module", ["mlp.experts.2.down_proj", "self_attn.o_proj"])
def test_activation_order_that_the_config_denies_is_refused(quantized, tmp_path, module):
    name, folder = f"model.layers.0.{module}.g_idx", quantized("gptq-v2")[0]
    order = load_file(folder / "model.safetensors")[name]
    with pytest.raises(ValueError, match=f"{name} reorders the groups.*activation order"):
        turnout.from_pretrained(with_tensors(folder, tmp_path, {name: 1 - order}), device="cpu")


def test_gptq_settings_by_module(quantized, tmp_path):
    folder, twin = quantized("gptq-v1")
    rules = {"-:.*attn": {}, r"+:.*\.experts\.": {"group_size": 64, "sym": False}, ".*": {"bits": 3}}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "dynamic": rules}
    layer = turnout.load_layer(edited(folder, tmp_path, {"quantization_config": settings}), 0)
    x, expected = stock_case(block_of(twin, 0))
    assert_close(run(layer, x), expected, narrowest=32)


@pytest.mark.parametrize(
    "module", ["mlp.experts.2.down_proj", "mlp.shared_experts.down_proj", "self_attn.o_proj"]
)
def test_autogptqs_spare_biases_must_be_zeros(quantized, tmp_path, module):
    (folder, twin), name = quantized("gptq-v2"), f"model.layers.0.{module}.bias"
    blank = with_tensors(folder, tmp_path / "blank", {name: torch.zeros(32).half()})
    assert_same_model(turnout.from_pretrained(blank, device="cpu"), twin)
    turnout.load_attention(blank, 0)
    biased = with_tensors(folder, tmp_path / "biased", {name: torch.ones(32).half()})
    for load in (
        functools.partial(turnout.from_pretrained, device="cpu"),
        *[functools.partial(turnout.load_attention, layer=0)] * ("attn" in module),
    ):
        with pytest.raises(ValueError, match=f"{name}, which Turnout does not apply"):
            load(biased)


def test_modelopts_input_factors_join_the_weights(quantized, tmp_path):
    (folder, twin), factors = quantized("modelopt-qwen-int4"), 2.0 ** (torch.arange(32) % 3)
    scaled = with_tensors(folder, tmp_path, {"model.layers.0.self_attn.o_proj.pre_quant_scale": factors})
    weight = turnout.from_pretrained(scaled, device="cpu").model.layers[0].self_attn.o_proj.weight
    assert torch.equal(weight.double(), twin.model.layers[0].self_attn.o_proj.weight * factors)
    name = "model.layers.0.mlp.experts.1.up_proj.pre_quant_scale"
    layer = turnout.load_layer(with_tensors(folder, tmp_path, {name: factors}), 0)
    block = copy.deepcopy(block_of(twin, 0))
    block.experts.gate_up_proj.data[1, 64:] *= factors
    x, expected = stock_case(block)
    assert_close(run(layer, x), expected, narrowest=32)
    assert layer.experts.down.format == "int4"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("compressed-int8", "0.gate_proj is int8"),
        ("compressed-int4-but-one", "3.gate_proj is not quantised as"),
        ("modelopt-gpt-oss-mxfp8", "groups along its outputs"),
    ],
)
def test_experts_that_no_kernel_reads_say_that_they_are_dequantised(quantized, caplog, name, reason):
    folder, twin = quantized(name)
    text = " ".join(str(turnout.load_layer(folder, last_layer(twin), device="meta").explain(1)).split())
    assert "held dequantised" in text
    assert reason in text
    assert "dequantises" not in caplog.text
    for load in (functools.partial(turnout.load_layer, layer=last_layer(twin)), turnout.from_pretrained):
        caplog.clear()
        load(folder, device="cpu")
        [line] = [each for each in caplog.messages if "dequantises experts to torch.bfloat16" in each]
        assert reason in line


def test_packed_experts_load_without_a_warning(quantized, caplog):
    turnout.load_layer(quantized("awq")[0], 0)
    assert not caplog.messages


def test_dequantised_experts_take_the_models_dtype(quantized, tmp_path):
    folder, twin = quantized("compressed-int8")
    layer, stored = last_layer(twin), load_file(folder / "model.safetensors")
    name = f"model.layers.{layer}.mlp.experts.1.down_proj.weight"
    down = turnout.load_layer(edited(folder, tmp_path, {"dtype": "float16"}), layer).experts.down
    assert torch.equal(down.values[1], (stored[name] * stored[f"{name}_scale"].float()).half())
    assert down.values.dtype == torch.float16

    huge = {f"{name}_scale": torch.full_like(stored[f"{name}_scale"], 1e4)}
    too_large = edited(folder, tmp_path, {"dtype": "float16"}, lambda tensors: tensors.update(huge))
    refused(ValueError, f"{name}_scale...infinity in torch.float16", too_large, layer)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_dequantised_experts_take_8_bit_inputs(quantized, precision):
    folder, twin = quantized("compressed-int8")
    layer = turnout.load_layer(folder, last_layer(twin), input_precision=precision)
    x, expected = stock_case(block_of(twin, -1))
    assert oracle.row_errors(run(layer, x), expected).max() < 0.1


@pytest.mark.parametrize("kept", ["lm_head", "model.embed_tokens"])
def test_quantised_embeddings_that_are_tied(quantized, tmp_path, kept):
    folder, twin = quantized("compressed-int4-zeros-everywhere")
    dropped = "model.embed_tokens." if kept == "lm_head" else "lm_head."

    def drop(tensors):
        for name in [name for name in tensors if name.startswith(dropped)]:
            del tensors[name]

    model = turnout.from_pretrained(
        edited(folder, tmp_path, {"tie_word_embeddings": True}, drop), device="cpu"
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.allclose(model.lm_head.weight.double(), twin.get_submodule(kept).weight, rtol=1e-2)


@pytest.mark.parametrize("family", CONFIGS)
def test_every_matrix_of_a_family_may_be_quantised(saved, tmp_path, family):
    source, values = saved(family)[0], {}

    def pack(tensors):
        for name, matrix in list(tensors.items()):
            if name.endswith(".weight") and matrix.dim() == 2:
                tensors[name] = codes = (matrix * 64).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale"], values[name] = torch.tensor(1 / 64), codes.to(matrix.dtype) / 64

    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
    model = turnout.from_pretrained(edited(source, tmp_path / "packed", config, pack), device="cpu")
    twin = turnout.from_pretrained(with_tensors(source, tmp_path / "twin", values), device="cpu")
    with torch.no_grad():
        assert oracle.row_errors(model(IDS).logits[0], twin(IDS).logits[0].double()).median() < 0.025


@pytest.mark.parametrize("command", [("check", "-t", "3", "--tp", "2"), ("explain",)], ids=str)
def test_commands_read_zero_points(cli, quantized, command):
    status, output, _ = cli(command[0], quantized("awq")[0], *command[1:], "--device", "cpu")
    assert (status, "int4" in output) == (0, True)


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
        ("compressed-int4", GROUP + "weights/symmetric", False, "no tensor...weight_zero_point"),
        ("compressed-mxfp8", GROUP + "weights/symmetric", False, "symmetric is False; expected True"),
        ("gptq-v1", "desc_act", True, "desc_act is True...does not apply activation order"),
        ("gptq-v1", "dynamic", {"+:.*down": {"desc_act": True}}, "dynamic.+:.*down.desc_act is True"),
        ("gptq-v1", "dynamic", {"-:.*experts": {}}, "has scales that config.json does not account"),
        ("gptq-v1", "dynamic", {"(": {}}, "dynamic is...valid patterns"),
        ("gptq-v1", "sym", True, "qzeros holds a zero point of...expected 8 throughout"),
        ("gptq-v1", "bits", 3, "bits is 3"),
        ("gptq-v1", "checkpoint_format", "marlin", "checkpoint_format is 'marlin'"),
        ("gptq-v1", "rotation", "hadamard", "rotation is 'hadamard', which Turnout does not apply"),
        ("gptq-v1", "group_size", 16, "group_size is 16; expected a multiple of 32"),
        ("awq", "version", "gemv", "version is 'gemv'"),
        ("awq", "group_size", 64, "scales has shape [2, 96]; expected [1, 96]"),
        ("modelopt-gpt-oss-nvfp4", "quant_algo", "W4A16_AWQ", "group_size is 16"),
        ("modelopt-deepseek-mixed", "quantized_layers", {}, "has scales that config.json does not account"),
        ("compressed-int4", GROUP + "weights/actorder", "group", "actorder is 'group'...activation order"),
        ("compressed-int4", GROUP + "weights/num_bits", 3, "num_bits is 3; expected one of 4, 8"),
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
        ("quark-gpt-oss-a-fp8", "layer_quant_config", {"*experts*": {"weight": {"dtype": "mx6"}}}, "'mx6'"),
        ("modelopt-deepseek-nvfp4", "quant_algo", "NVFP4_SVD", "quant_algo is 'NVFP4_SVD'"),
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
