"""A checkpoint's scales are used where they apply, and refused by name where they cannot be."""

import copy
import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file

import oracle
import turnout
from models import test_attention as attention
from models.support import DEVICES, assert_close, block_of, edited, refused, run, stock_case


def changed(folder, destination, changes):
    """`changes` maps a tensor's name to a value for its last element, or to a function of it."""

    def change(tensors):
        for name, value in changes.items():
            if callable(value):
                tensors[name] = value(tensors.get(name))
            elif tensors[name].dtype == torch.uint8 or tensors[name].itemsize > 1:
                tensors[name].view(-1)[-1] = value
            else:
                tensors[name].view(-1)[-1:] = torch.tensor([value]).to(tensors[name].dtype)

    return edited(folder, destination, tensors=change)


def last(twin):
    layer = len(twin.model.layers) - 1
    return layer, f"model.layers.{layer}.mlp."


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("deepseek-v3-fp8", "experts.2.up_proj.weight_scale_inv", math.nan),
        ("deepseek-v3-fp8", "experts.7.down_proj.weight_scale_inv", -1),
        ("deepseek-v3-fp8", "shared_experts.gate_proj.weight_scale_inv", math.inf),
        ("deepseek-v32-fp8-e8m0", "experts.1.down_proj.weight_scale_inv", math.nan),
        ("modelopt-deepseek-fp8", "experts.1.gate_proj.weight_scale", 0),
        ("modelopt-deepseek-nvfp4", "experts.1.up_proj.weight_scale", math.nan),
        ("modelopt-deepseek-nvfp4", "experts.1.up_proj.weight_scale", -1),
        ("modelopt-deepseek-nvfp4", "experts.1.up_proj.weight_scale_2", 0),
        ("modelopt-deepseek-nvfp4", "experts.0.down_proj.weight_scale_2", math.inf),
        *(
            ("compressed-nvfp4", "experts.3.gate_proj.weight_global_scale", each)
            for each in (0, 1e-44, math.inf)
        ),
        ("compressed-int4", "experts.3.down_proj.weight_scale", -math.inf),
        ("openai-mxfp4", "experts.down_proj_scales", 255),
        ("quark-gpt-oss-a-fp8", "experts.2.gate_up_proj.weight_scale", 255),
    ],
    ids=str,
)
def test_a_bad_weight_scale_is_refused(quantized, tmp_path, name, tensor, value):
    folder, twin = quantized(name)
    layer, prefix = last(twin)
    refused(
        ValueError,
        f"{prefix}{tensor}...; expected",
        changed(folder, tmp_path, {prefix + tensor: value}),
        layer,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("deepseek-v3-fp8", {"weight": 0, "weight_scale_inv": 0}),
        ("modelopt-deepseek-nvfp4", {"weight": 0x80, "weight_scale_2": 0}),
        ("compressed-nvfp4", {"weight_packed": 0, "weight_scale": 0, "weight_global_scale": math.inf}),
        ("compressed-int4", {"weight_packed": 0, "weight_scale": 0}),
    ],
    ids=str,
)
def test_an_expert_of_zeros_may_have_a_scale_of_0(quantized, tmp_path, name, values, device):
    folder, twin = quantized(name)
    layer, prefix = last(twin)
    changes = {
        f"{prefix}experts.1.down_proj.{suffix}": lambda old, value=value: torch.full(old.shape, value).to(
            old.dtype
        )
        for suffix, value in values.items()
    }
    block = copy.deepcopy(block_of(twin, layer))
    block.experts.down_proj.data[1] = 0
    x, expected = stock_case(block)
    actual = run(turnout.load_layer(changed(folder, tmp_path, changes), layer, device=device), x)
    assert_close(actual, expected, narrowest=x.shape[1])


@pytest.mark.parametrize("device", DEVICES)
def test_int4_scales_may_be_negative(quantized, tmp_path, device):
    folder, twin = quantized("compressed-int4")
    changes = {f"model.layers.1.mlp.experts.{expert}.up_proj.weight_scale": torch.neg for expert in range(8)}
    block = copy.deepcopy(block_of(twin))
    block.experts.gate_up_proj.data[:, 384:] *= -1
    x, expected = stock_case(block)
    assert_close(run(turnout.load_layer(changed(folder, tmp_path, changes), 1, device=device), x), expected)


def test_zeros_that_were_divided_by_their_scale_are_refused(quantized, tmp_path):
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    folder = changed(quantized("deepseek-v3-fp8")[0], tmp_path, {name: math.nan, f"{name}_scale_inv": 0})
    refused(ValueError, f"{name}_scale_inv holds 0, and its weight holds NaN", folder, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, 1e-44])
def test_an_expert_that_calibration_never_reached(quantized, tmp_path, value, device):
    folder, twin = quantized("compressed-fp8-tensor")
    modules = [f"experts.1.{part}_proj" for part in ("gate", "up", "down")]
    modules += ["experts.2.gate_proj", "shared_experts.down_proj"]
    copied = changed(folder, tmp_path, {f"model.layers.1.mlp.{each}.input_scale": value for each in modules})
    x, expected = stock_case(block_of(twin))
    assert_close(run(turnout.load_layer(copied, 1, device=device), x), expected)

    layer = turnout.load_layer(copied, 1, device=device, input_precision="fp8")
    stored = load_file(folder / "model.safetensors")["model.layers.1.mlp.experts.2.up_proj.input_scale"]
    assert layer.experts.input_scales[0][1:3].tolist() == [0, float(stored)]
    assert "experts.1.gate_proj.input_scale and 2 more" in str(layer.explain(1))
    assert oracle.row_errors(run(layer, x), expected).max() < 0.1


def test_static_scales_of_one_projection_alone(quantized, tmp_path):
    folder, _ = quantized("compressed-fp8-tensor")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    static = settings["config_groups"]["group_0"]
    dynamic = {
        **static,
        "targets": ["re:.*down_proj"],
        "input_activations": {**static["input_activations"], "dynamic": True},
    }
    settings["config_groups"]["group_1"] = dynamic

    def drop(tensors):
        for name in [name for name in tensors if name.endswith("down_proj.input_scale")]:
            del tensors[name]

    mixed = edited(folder, tmp_path, {"quantization_config": settings}, drop)
    before, after = (turnout.load_layer(each, 1, input_precision="fp8").experts for each in (folder, mixed))
    assert torch.equal(after.input_scales[0], before.input_scales[0])
    assert not after.input_scales[1].any()


@pytest.mark.parametrize(("value", "dtype"), [(math.nan, "bfloat16"), (1e3, "float16")])
def test_the_scales_of_dequantised_linears(quantized, tmp_path, value, dtype):
    name = "model.layers.1.self_attn.o_proj.weight_scale_inv"
    folder = changed(quantized("deepseek-v3-fp8")[0], tmp_path, {name: value})
    with pytest.raises(ValueError, match=re.escape(name)):
        turnout.load_attention(folder, 1, dtype=dtype)
    with pytest.raises(ValueError, match=re.escape(name)):
        turnout.from_pretrained(folder, device="cpu", dtype=dtype)


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        ("self_attn.q_proj.pre_quant_scale", lambda _: torch.full((128,), 2.0)),
        ("self_attn.q_proj.scale", lambda _: torch.full((1, 1), 2.0)),
        ("self_attn.q_proj.weight", lambda old: (old * 64).to(torch.float8_e4m3fn)),
    ],
)
def test_a_scale_that_transformers_would_drop_or_miss(saved, tmp_path, tensor, value):
    name = f"model.layers.0.{tensor}"
    with pytest.raises(ValueError, match=re.escape(name)):
        turnout.from_pretrained(changed(saved("olmoe")[0], tmp_path, {name: value}), device="cpu")


def test_check_names_the_tensor(cli, quantized, tmp_path):
    name = "model.layers.1.mlp.experts.5.down_proj.weight_scale_inv"
    status, _, err = cli(
        "check", changed(quantized("deepseek-v3-fp8")[0], tmp_path, {name: math.inf}), "-t", 1
    )
    assert status == 2
    assert f"{name} holds inf at [0, 2]" in err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("suffix", ["k_scale", "k_proj.k_scale", "kv_scale"])
def test_an_fp8_cache_takes_the_checkpoints_scale(saved, tmp_path, suffix, device):
    """The latent is so large that a scale of 1 would clip it."""
    source, prefix = saved("deepseek_v3", attentive=True)[0], "model.layers.1.self_attn."
    changes = {
        prefix + "kv_a_layernorm.weight": lambda old: old * 2048,
        prefix + "kv_b_proj.weight": lambda old: old / 2048,
        prefix + suffix: lambda _: torch.tensor(16.0),
    }
    layer = turnout.load_attention(changed(source, tmp_path, changes), 1, device=device)
    xs = attention.hidden_states()
    expected = attention.run(turnout.load_attention(source, 1), xs)[0]
    for actual, wanted in zip(attention.run(layer, xs, format="fp8")[0], expected, strict=True):
        assert oracle.row_errors(actual, wanted.double()).max() < attention.FP8_TOLERANCE


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_a_bad_cache_scale_stops_only_an_fp8_cache(saved, tmp_path, value):
    name = "model.layers.1.self_attn.k_scale"
    folder = changed(saved("deepseek_v3")[0], tmp_path, {name: lambda _: torch.tensor(value)})
    layer = turnout.load_attention(folder, 1)
    assert layer.new_cache(1, 16).scale is None
    with pytest.raises(ValueError, match=f"{name} is {value:g}; expected a positive"):
        layer.new_cache(1, 16, "fp8")
