"""vLLM's MoE blocks on Turnout, loaded by vLLM's loaders rank by rank, with random weights."""

import contextlib
import copy
import dataclasses
import json
import math
import re
import types

import pytest
import torch
from safetensors.torch import load_file

import oracle
import turnout
from engines.calls import assert_rows_close
from engines.ranks import as_released, each_rank, forward
from models.quantized import FIXTURES
from models.support import LAYER, block_of, edited, stock_case
from ops.cases import Case, Draw, random_weight
from turnout._weights.codes import unpack_nibbles
from turnout.checkpoint.loader import Checkpoint
from turnout.checkpoint.writer import write_quantized

# Each rank's output is rounded to bf16, and so is the shared expert's in vLLM's own linear layers.
TOLERANCE = 8e-3


def method_of(block):
    return block.experts.routed_experts.quant_method


def summed(folder, device, x, size, layer=LAYER, inspect=None, **options):
    total = 0
    for model, config in each_rank(folder, device, size, **options):
        block = block_of(model, layer)
        assert type(method_of(block)).__name__ == "TurnoutMethod"
        if inspect is not None:
            inspect(block)
        total += forward(block, config, x.to(device)).double().cpu()
    return total


class GptOss:
    """One layer with gpt-oss's 2880 channels, whose 90 blocks divide by neither 4 nor 8."""

    def __init__(self, saved, folder, hidden):
        sizes = {"hidden_size": hidden, "intermediate_size": 2880, "num_local_experts": 8}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
        source, _ = saved("gpt_oss", **sizes | heads | {"num_hidden_layers": 1, "intermediate_size": 32})
        draw, self.prefix = Draw("cpu"), "model.layers.0.mlp."
        self.experts = turnout.Experts(
            random_weight(draw, "mxfp4", (8, 2 * 2880, hidden)),
            random_weight(draw, "mxfp4", (8, hidden, 2880)),
            activation="swiglu_oai",
            gate_layout="interleaved",
            gate_up_bias=draw.normal(8, 2 * 2880).bfloat16(),
            down_bias=draw.normal(8, hidden).bfloat16(),
        )
        self.input_scales = draw.uniform(4, 8, 8) / 448, draw.uniform(16, 32, 8) / 448
        quark = json.loads((FIXTURES / "quark-gpt-oss-a-fp8/config.json").read_text())["quantization_config"]
        quark["exclude"] += [f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"]
        forms = {"mxfp4": ({"quant_method": "mxfp4"}, self._as_openai), "quark": (quark, self._as_quark)}
        self.folders = {
            form: edited(source, folder / form, sizes | {"quantization_config": config}, pack)
            for form, (config, pack) in forms.items()
        }
        tensors = load_file(source / "model.safetensors")
        x = (draw.normal(200, hidden) * 2).bfloat16()
        router = (tensors[f"{self.prefix}router.{name}"].double() for name in ("weight", "bias"))
        logits = torch.nn.functional.linear(x.double(), *router)
        best = logits.topk(3).values
        clear = (best[:, 1] - best[:, 2] > 0.2).nonzero()[:24, 0]
        self.x, self.logits = x[clear], logits[clear]

    def _parts(self, tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        yield "gate_up_proj", self.experts.gate_up, self.experts.gate_up_bias, self.input_scales[0]
        yield "down_proj", self.experts.down, self.experts.down_bias, self.input_scales[1]

    def _as_openai(self, tensors):
        for name, weight, bias, _ in self._parts(tensors):
            stored = {"blocks": weight.values, "scales": weight.scales, "bias": bias}
            tensors |= {f"{self.prefix}experts.{name}_{key}": value for key, value in stored.items()}

    def _as_quark(self, tensors):
        for name, weight, bias, input_scale in self._parts(tensors):
            stored = {"weight": weight.values.flatten(2), "weight_scale": weight.scales}
            for key, value in (stored | {"bias": bias, "input_scale": input_scale}).items():
                tensors |= {f"{self.prefix}experts.{e}.{name}.{key}": value[e].clone() for e in range(8)}

    def answer(self, device, experts):
        ids, gates, _ = oracle.route(self.logits.bfloat16().to(device), 2)
        return oracle.moe(self.x.to(device), experts.to(device), ids, gates).cpu()


@pytest.fixture(scope="module")
def gpt_oss(vllm, saved, tmp_path_factory):
    layer = GptOss(saved, tmp_path_factory.mktemp("gpt-oss"), 2880 if torch.cuda.is_available() else 128)
    layer.expected = layer.answer("cuda" if torch.cuda.is_available() else "cpu", layer.experts)
    return layer


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("form", ["mxfp4", "quark"])
def test_gpt_oss_ranks_sum_to_the_layer(platform, gpt_oss, form, size):
    def borrows(block):
        layer = block.experts.routed_experts
        assert method_of(block).is_monolithic
        assert method_of(block).experts(layer).gate_up.values.data_ptr() == layer.w13_weight.data_ptr()

    actual = summed(gpt_oss.folders[form], platform, gpt_oss.x, size, 0, borrows)
    assert_rows_close(actual, gpt_oss.expected, TOLERANCE)


@pytest.mark.parametrize("form", ["mxfp4", "quark"])
def test_gpt_oss_by_expert(platform, gpt_oss, form):
    actual = summed(gpt_oss.folders[form], platform, gpt_oss.x, 4, 0, enable_expert_parallel=True)
    assert_rows_close(actual, gpt_oss.expected, TOLERANCE)


def test_quarks_input_scales_apply_when_asked_for(platform, gpt_oss):
    experts = dataclasses.replace(gpt_oss.experts, input_precision="fp8", input_scales=gpt_oss.input_scales)
    expected, asked = gpt_oss.answer(platform, experts), {"turnout": {"input_precision": "fp8"}}
    actual = summed(gpt_oss.folders["quark"], platform, gpt_oss.x, 4, 0, additional_config=asked)
    assert_rows_close(actual, expected, 2e-2)
    assert oracle.row_errors(gpt_oss.expected, expected).max() > 4e-2


def test_a_misspelt_setting_is_refused(platform, gpt_oss):
    with pytest.raises(ValueError, match=r"in --additional-config is \{'precision': 'fp8'\}; expected"):
        summed(
            gpt_oss.folders["quark"],
            platform,
            gpt_oss.x,
            1,
            additional_config={"turnout": {"precision": "fp8"}},
        )


FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}


@pytest.mark.parametrize(("size", "by_expert"), [(1, False), (4, False), (2, True)])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt_oss", {"intermediate_size": 160}),
        ("mixtral", {"intermediate_size": 144}),
        ("qwen3_moe", {}),
        ("deepseek_v3", {}),
    ],
)
def test_unquantised_ranks_sum_to_transformers_block(
    platform, saved, tmp_path, family, sizes, size, by_expert
):
    folder, model = saved(family, **FOUR_HEADS, **sizes)
    x, expected = stock_case(block_of(model))
    actual = summed(as_released(folder, tmp_path), platform, x, size, enable_expert_parallel=by_expert)
    assert_rows_close(actual, expected, TOLERANCE)


def _quark(**weight):
    config = json.loads((FIXTURES / "quark-deepseek-fp8/config.json").read_text())["quantization_config"]
    config["global_quant_config"]["weight"] |= weight
    config["global_quant_config"]["input_tensors"]["is_dynamic"] = True
    return config | {"exclude": ["re:.*self_attn.*", "re:.*gate$", "lm_head"]}


def _compressed(strategy, format="float-quantized", **weights):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy} | weights
    group = {"targets": ["Linear"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["re:.*self_attn.*", "re:.*gate$", "lm_head"],
    }


_LINEARS = [*(f"self_attn.{part}_proj" for part in "qkvo"), "mlp.gate"]
_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "ignored_layers": [f"model.layers.0.{name}" for name in _LINEARS] + ["lm_head"],
}
_MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "group_size": 16,
    "ignore": ["*self_attn*", "*mlp.gate", "lm_head"],
}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}},
}
_BLOCKS = {"weight_block_size": [128, 128]}
# name: (the format of `random_weight`, its config, the name of its scales, their stored shape)
QUANTISED = {
    "fp8-block": ("fp8", _FP8 | _BLOCKS, "weight_scale_inv", None),
    "fp8-tensor": ("fp8_tensor", _FP8, "weight_scale", ()),
    "quark-tensor": ("fp8_tensor", _quark(qscheme="per_tensor"), "weight_scale", ()),
    "quark-channel": ("fp8_row", _quark(qscheme="per_channel"), "weight_scale", (-1,)),
    "quark-mxfp4": (
        "mxfp4",
        _quark(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0"),
        "weight_scale",
        None,
    ),
    "compressed-block": ("fp8", _compressed("block", block_structure=[128, 128]), "weight_scale", None),
    "compressed-channel": ("fp8_row", _compressed("channel"), "weight_scale", None),
    "compressed-tensor": ("fp8_tensor", _compressed("tensor"), "weight_scale", (1,)),
    "compressed-int4": (
        "int4",
        _compressed("group", "pack-quantized", num_bits=4, type="int", group_size=32),
        "weight_scale",
        None,
    ),
    "compressed-mxfp4": (
        "mxfp4",
        _compressed("group", "mxfp4-pack-quantized", num_bits=4, group_size=32),
        "weight_scale",
        None,
    ),
    "compressed-nvfp4": (
        "nvfp4",
        _compressed("tensor_group", "nvfp4-pack-quantized", num_bits=4, group_size=16),
        "weight_scale",
        None,
    ),
    "modelopt-fp8": ("fp8_tensor", _MODELOPT | {"quant_algo": "FP8"}, "weight_scale", ()),
    "modelopt-nvfp4": ("nvfp4", _MODELOPT, "weight_scale", None),
    "modelopt-mixed": ("nvfp4", _MIXED, "weight_scale", None),
    "modelopt-mxfp8": ("fp8_mx", _MODELOPT | {"quant_algo": "MXFP8", "group_size": 32}, "weight_scale", None),
    "minimax-mxfp8": ("fp8_mx", _FP8 | {"quant_method": "mxfp8"}, "weight_scale", None),
    "compressed-mxfp8": (
        "fp8_mx",
        _compressed("group", "mxfp8-quantized", group_size=32),
        "weight_scale",
        None,
    ),
    "compressed-int4-zeros": (
        "int4_128_zeros",
        _compressed("group", "pack-quantized", num_bits=4, type="int", group_size=128, symmetric=False),
        "weight_scale",
        None,
    ),
    "gptq": ("int4_128", _GPTQ, "scales", None),
    "gptq-row": ("int4_row", _GPTQ | {"dynamic": {"+:.*experts": {"group_size": -1}}}, "scales", None),
    "awq": ("int4_128_zeros", _AWQ, "scales", None),
    "mxfp4": ("mxfp4", {"quant_method": "mxfp4"}, "weight_scale", None),
    "fp8-stored-as-mxfp4": ("mxfp4", _FP8 | _BLOCKS | {"store_dtype": "mxfp4"}, "weight_scale", None),
    "deepseek-v4": ("mxfp4", _FP8 | _BLOCKS | {"quant_method": "deepseek_v4_fp8"}, "weight_scale", None),
}


# Only their configs differ from another form's.
_TWINS = ("modelopt-mixed", "minimax-mxfp8", "fp8-stored-as-mxfp4", "mxfp4")


def _by_vllms_packers(name, weight):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols

    codes, scales = unpack_nibbles(weight.values[0]).T.int(), weight.scales[0].T.half().contiguous()
    if name == "awq":
        zeros = awq_pack(weight.zeros[0].T.int(), 4, *scales.shape)
        return {"qweight": awq_pack(codes, 4, *codes.shape), "scales": scales, "qzeros": zeros}
    return {
        "qweight": gptq_pack(codes, 4, *codes.shape).contiguous(),
        "scales": scales,
        "qzeros": pack_cols(torch.full(scales.shape, 7), 4, *scales.shape),
        "g_idx": torch.arange(len(codes), dtype=torch.int32) // (len(codes) // len(scales)),
    }


def _other_tensors(name, weight):
    """What a form stores beside its codes and their scales, or in their place."""
    if name.endswith("mxfp8"):
        return {"weight_scale": weight.scales[0].view(torch.uint8)}
    if name == "deepseek-v4":
        scales = weight.scales[0].view(torch.float8_e8m0fnu)
        return {"weight": weight.values[0].flatten(1).view(torch.int8), "weight_scale": scales}
    if name == "compressed-int4-zeros":
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        return {"weight_zero_point": pack_to_int32(weight.zeros[0].char() - 8, 4, packed_dim=0).contiguous()}
    if name == "modelopt-fp8":
        return {"input_scale": torch.tensor(0.5)}
    if name in ("modelopt-nvfp4", "modelopt-mixed"):
        return {"weight_scale_2": weight.global_scale[0], "input_scale": torch.tensor(0.5)}
    if name == "compressed-nvfp4":
        return {"weight_global_scale": 1 / weight.global_scale, "input_global_scale": torch.tensor([2.0])}
    return {"weight_shape": torch.tensor(weight.shape[1:])} if name == "compressed-int4" else {}


def quantised_qwen(saved, folder, name, packer=_by_vllms_packers):
    """A checkpoint whose experts alone are quantised, and transformers' block with their exact values."""
    format, config, scale_name, scale_shape = QUANTISED[name]
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 384, "hidden_size": 256}
    source, model = saved("qwen3_moe", **FOUR_HEADS, **sizes, mlp_only_layers=None)
    block, draw = copy.deepcopy(block_of(model, 0)).double(), Draw("cpu")
    gate, up = block.experts.gate_up_proj.data.chunk(2, 1)
    values = {"gate": gate, "up": up, "down": block.experts.down_proj.data}

    def pack(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            expert, part = re.search(r"experts\.(\d+)\.(\w+)_proj", key).groups()
            weight = random_weight(draw, format, (1, *tensors[key].shape))
            values[part][int(expert)] = oracle.matrix(weight, 0)
            scales = weight.scales[0] if scale_shape is None else weight.scales.reshape(scale_shape)
            codes = "weight_packed" if config.get("format", "").endswith("pack-quantized") else "weight"
            stored = {codes: weight.values[0].flatten(1), scale_name: scales} | _other_tensors(name, weight)
            if scale_name == "scales":
                stored = packer(name, weight)
            del tensors[key]
            tensors |= {key.replace("weight", end): tensor for end, tensor in stored.items()}

    return edited(source, folder, {"quantization_config": config}, pack), block


# At TP 4 a rank's 96 channels start inside a block of 128, which vLLM's own kernels refuse.
@pytest.mark.parametrize(("size", "by_expert"), [(1, False), (4, False), (2, True)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in _TWINS)) for name in QUANTISED]
)
def test_quantised_ranks_sum_to_transformers_block(platform, saved, tmp_path, name, size, by_expert):
    folder, block = quantised_qwen(saved, tmp_path, name)
    x, expected = stock_case(block)
    actual = summed(folder, platform, x, size, 0, enable_expert_parallel=by_expert)
    assert_rows_close(actual, expected, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "is_w8a8"),
    [
        ("fp8-block", True),
        ("quark-channel", True),
        ("compressed-channel", False),
        ("quark-mxfp4", False),
        ("modelopt-mxfp8", False),
    ],
)
def test_a_gpu_quantises_inputs_where_vllm_would(platform, saved, tmp_path, name, is_w8a8):
    folder, block = quantised_qwen(saved, tmp_path, name)
    (x, expected), precisions = stock_case(block), []

    def note_precision(ours):
        precisions.append(method_of(ours).experts(ours.experts.routed_experts).input_precision)

    actual = summed(folder, platform, x, 1, 0, note_precision, additional_config={})
    is_fp8 = is_w8a8 and platform == "cuda"
    assert precisions == ["fp8" if is_fp8 else "native"]
    assert_rows_close(actual, expected, 0.1 if is_fp8 else TOLERANCE)


def test_channel_scales_that_come_as_one_stack(platform, saved, tmp_path):
    """As Llama 4's loader passes them. Doubling the up and the down projection gives four times the layer."""
    folder, block = quantised_qwen(saved, tmp_path, "compressed-channel")
    tensors, (x, expected) = load_file(folder / "model.safetensors"), stock_case(block)

    def load_doubled(ours):
        layer = ours.experts.routed_experts
        for part, name, shard in (("up", "w13_weight_scale", "w3"), ("down", "w2_weight_scale", "w2")):
            stack = [tensors[f"model.layers.0.mlp.experts.{e}.{part}_proj.weight_scale"] for e in range(6)]
            layer.weight_loader(getattr(layer, name), 2 * torch.stack(stack), name, shard, expert_id=0)

    assert_rows_close(summed(folder, platform, x, 2, 0, load_doubled), 4 * expected, TOLERANCE)


def with_changes(folder, changes, config=None):
    """`changes` maps the ends of tensors' names to functions of them."""

    def change(tensors):
        for end, function in changes.items():
            tensors.update({name: function(tensors[name]) for name in tensors if name.endswith(end)})

    return edited(folder, folder.with_name("changed"), config, change)


@pytest.mark.parametrize(
    ("name", "value", "size"),
    [
        ("fp8-block", math.nan, 1),
        ("fp8-tensor", 0, 2),
        ("compressed-channel", -1, 1),
        ("quark-mxfp4", 255, 2),
        ("compressed-mxfp8", 255, 1),
        ("awq", math.inf, 1),
    ],
)
def test_a_bad_weight_scale_is_refused(platform, saved, tmp_path, name, value, size):
    folder, block = quantised_qwen(saved, tmp_path / "model", name)
    tensor = f"model.layers.0.mlp.experts.4.up_proj.{QUANTISED[name][2]}"
    folder = with_changes(folder, {tensor: lambda scales: torch.full_like(scales, value)})
    with pytest.raises(ValueError, match=re.escape(tensor) + " (holds|is 0)"):
        summed(folder, platform, stock_case(block)[0], size, 0, enable_expert_parallel=size > 1)


@pytest.mark.parametrize(
    ("name", "scale"), [("modelopt-nvfp4", "weight_scale_2"), ("compressed-nvfp4", "weight_global_scale")]
)
def test_a_bad_global_scale_is_refused(platform, saved, tmp_path, name, scale):
    folder, block = quantised_qwen(saved, tmp_path / "model", name)
    tensor = f"model.layers.0.mlp.experts.4.up_proj.{scale}"
    folder = with_changes(folder, {tensor: torch.zeros_like})
    with pytest.raises(ValueError, match=re.escape(tensor) + " is 0"):
        summed(folder, platform, stock_case(block)[0], 1, 0)


@pytest.mark.parametrize(("size", "found", "expected"), [(256, 3, 2), (64, 2, 4)])
def test_groups_that_the_config_denies_are_refused(platform, saved, tmp_path, size, found, expected):
    folder, block = quantised_qwen(saved, tmp_path / "model", "awq")
    folder = with_changes(folder, {}, {"quantization_config": _AWQ | {"group_size": size}})
    with pytest.raises(ValueError, match=f"has {found} groups in a row; expected {expected}"):
        summed(folder, platform, stock_case(block)[0], 1, 0)


@pytest.mark.parametrize("value", [0, 0.5])
def test_gptqs_biases_apply_though_the_model_has_none(platform, saved, tmp_path, value):
    folder, block = quantised_qwen(saved, tmp_path / "model", "gptq")
    biases = {
        f"model.layers.0.mlp.experts.{e}.down_proj.bias": torch.full((256,), value).half() for e in range(6)
    }
    folder, (x, expected) = (
        edited(folder, tmp_path / "biased", None, lambda t: t.update(biases)),
        stock_case(block),
    )

    def holds_only_what_it_needs(ours):
        experts = method_of(ours).experts(ours.experts.routed_experts)
        assert experts.down.zeros is None
        assert value or experts.down_bias is None

    assert_rows_close(
        summed(folder, platform, x, 2, 0, holds_only_what_it_needs), expected + value, TOLERANCE
    )


def test_awq_weights_reload(platform, saved, tmp_path):
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    folder, block = quantised_qwen(saved, tmp_path / "model", "awq")
    doubled = load_file(
        with_changes(folder, {"down_proj.scales": lambda scales: 2 * scales}) / "model.safetensors"
    )
    x, expected = stock_case(block)
    for model, config in each_rank(folder, platform):
        initialize_layerwise_reload(model)
        model.load_weights(doubled.items())
        finalize_layerwise_reload(model, config.model_config)
        assert_rows_close(forward(block_of(model, 0), config, x.to(platform)), 2 * expected, TOLERANCE)


def test_fp8_scales_in_e8m0_bytes(platform, saved, tmp_path):
    folder, block = quantised_qwen(saved, tmp_path / "model", "fp8-block")
    x = stock_case(block)[0]
    powers = with_changes(folder, {"scale_inv": lambda scales: scales.float().log2().round().exp2()})
    expected = summed(powers, platform, x, 1, 0)
    as_bytes = with_changes(
        folder, {"scale_inv": lambda scales: (scales.float().log2().round() + 127).byte()}
    )
    assert_rows_close(summed(as_bytes, platform, x, 1, 0), expected, 0)


@pytest.mark.parametrize(
    ("gate", "up", "down"), [(0.02, 1e-4, 0.1), (1e-4, 0.02, 0.1), (0.02, math.nan, 0.1), (0, 0, 0)], ids=str
)
def test_input_scales_that_differ_or_were_never_calibrated(platform, saved, tmp_path, gate, up, down):
    folder, block = quantised_qwen(saved, tmp_path / "model", "fp8-tensor")
    scales = {
        f"model.layers.0.mlp.experts.{expert}.{part}_proj.input_scale": torch.tensor(float(value))
        for expert in range(6)
        for part, value in (("gate", gate), ("up", up), ("down", down))
    }
    config = {"quantization_config": _FP8 | {"activation_scheme": "static"}}
    folder = edited(folder, tmp_path / "static", config, lambda tensors: tensors.update(scales))
    x, expected = stock_case(block)
    actual = summed(folder, platform, x, 1, 0, additional_config={"turnout": {"input_precision": "fp8"}})
    assert_rows_close(actual, expected, 0.1)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_what_turnout_quantize_writes(platform, saved, tmp_path, monkeypatch, family):
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    # As in a new process: each model with a dense layer adds its fused MLP to this.
    monkeypatch.delitem(Qwen3MoeForCausalLM.packed_modules_mapping, "gate_up_proj", raising=False)
    source, stock = saved(family)
    write_quantized(Checkpoint(source), tmp_path, "fp8", torch.device("cpu"))
    block, experts = copy.deepcopy(block_of(stock)).double(), turnout.load_layer(tmp_path, LAYER).experts
    block.experts.gate_up_proj.data.copy_(experts.gate_up.dequantize())
    block.experts.down_proj.data.copy_(experts.down.dequantize())
    x, expected = stock_case(block)
    for model, config in each_rank(tmp_path, platform):
        assert_rows_close(forward(block_of(model), config, x.to(platform)).cpu(), expected, TOLERANCE)
        if family == "qwen3_moe":
            assert block_of(model, 0).gate_up_proj.weight.dtype == torch.bfloat16


def test_reloaded_weights_are_used(platform, saved):
    from vllm.model_executor.model_loader.reload import (
        finalize_layerwise_reload,
        initialize_layerwise_reload,
    )

    folder, stock = saved("mixtral")
    doubled = {
        name: tensor * (1 + name.endswith("w2.weight"))
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    x, expected = stock_case(block_of(stock))
    for model, config in each_rank(folder, platform):
        assert_rows_close(forward(block_of(model), config, x.to(platform)), expected, TOLERANCE)
        initialize_layerwise_reload(model)
        model.load_weights(doubled.items())
        finalize_layerwise_reload(model, config.model_config)
        assert_rows_close(forward(block_of(model), config, x.to(platform)), 2 * expected, TOLERANCE)


def test_a_parameter_that_moves_by_itself_is_followed(platform, saved):
    folder, stock = saved("mixtral")
    x, expected = stock_case(block_of(stock))
    for model, config in each_rank(folder, platform):
        forward(block_of(model), config, x.to(platform))
        parameter = block_of(model).experts.routed_experts.w13_weight
        old, parameter.data = parameter.data, parameter.data.clone()
        old.zero_()
        assert_rows_close(forward(block_of(model), config, x.to(platform)), expected, TOLERANCE)


def test_padding_rows_wake_no_experts_of_their_own(platform, saved):
    from vllm.forward_context import set_forward_context

    folder, stock = saved("mixtral")
    x, expected = stock_case(block_of(stock))
    x, is_padding = x.to(platform), torch.arange(len(x), device=platform) >= 2
    for model, config in each_rank(folder, platform):
        block = block_of(model)
        unused = torch.ones(6, dtype=torch.bool, device=platform)
        unused[block.gate(x[:2])[0].topk(2).indices] = False
        block.experts.routed_experts.w2_weight[unused] = math.nan
        with set_forward_context(None, config, is_padding=is_padding):
            actual = block(x)
        assert actual.isfinite().all()
        assert_rows_close(actual[:2], expected[:2], TOLERANCE)


def bare_layer(problem, **options):
    """vLLM's layer with a model's own routing function, which Turnout cannot fuse."""
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    experts = problem.experts
    with torch.device(experts.device):
        return FusedMoEFactory(
            experts.count,
            problem.ids.shape[1],
            experts.hidden,
            experts.intermediate,
            params_dtype=torch.bfloat16,
            prefix="bare",
            custom_routing_function=lambda **_: (problem.gates, problem.ids),
            **options,
        )


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"activation": "gelu_pytorch_tanh"}, {"activation": "gelu_tanh"}),
        ({"swiglu_limit": 0.5}, {"limit": 0.5}),
        ({"apply_router_weight_on_input": True}, {"top_k": 1}),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_alpha": 1.702,
                "swiglu_beta": 1,
                "swiglu_limit": 2,
            },
            {"activation": "swiglu_oai", "limit": 2},
        ),
    ],
    ids=str,
)
def test_a_layers_options_apply(platform, saved, options, ours):
    problem = Case("dense", bias=False, **ours).build(platform)
    expected = oracle.moe(*problem, gate_input="top_k" in ours)
    for _, config in each_rank(saved("mixtral")[0], platform):
        layer = bare_layer(problem, **options)
        layer.routed_experts.w13_weight.copy_(problem.experts.gate_up.values)
        layer.routed_experts.w2_weight.copy_(problem.experts.down.values)
        assert not layer.is_monolithic
        assert_rows_close(forward(layer, config, problem.x, problem.gates), expected, TOLERANCE)


@pytest.mark.parametrize(
    ("options", "function", "arguments"),
    [
        ({"activation": "swiglustep"}, "SwigluStepAndMul", {"limit": 7}),
        ({"activation": "swiglustep", "swiglu_limit": 0.5}, "SwigluStepAndMul", {"limit": 0.5}),
        ({"activation": "situ", "activation_situ_beta": 2}, "SituAndMul", {"beta": 2, "linear_beta": None}),
        (
            {"activation": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 3},
            "SituAndMul",
            {"beta": 4, "linear_beta": 3},
        ),
    ],
    ids=str,
)
def test_activations_are_as_vllm_defines_them(platform, saved, options, function, arguments):
    from vllm.model_executor.layers import activation

    problem = Case("dense", bias=False).build(platform)
    # Large enough to reach every clamp.
    gate_up, down = 16 * problem.experts.gate_up.values, problem.experts.down.values
    projected = torch.einsum("tknh,th->tkn", gate_up.double()[problem.ids], problem.x.double())
    inner = getattr(activation, function).forward_native(types.SimpleNamespace(**arguments), projected)
    expected = torch.einsum("tkhi,tki,tk->th", down.double()[problem.ids], inner, problem.gates.double())
    for _, config in each_rank(saved("mixtral")[0], platform):
        layer = bare_layer(problem, **options)
        layer.routed_experts.w13_weight.copy_(gate_up)
        layer.routed_experts.w2_weight.copy_(down)
        assert_rows_close(forward(layer, config, problem.x, problem.gates), expected, TOLERANCE)


def test_a_layer_that_turnout_cannot_run_stays_with_vllm(platform, saved, caplog):
    for _ in each_rank(saved("mixtral")[0], platform):
        # vLLM's CPU kernels lack this activation too.
        refusal = pytest.raises(NotImplementedError, match="No Unquantized MoE backend")
        with refusal if platform == "cpu" else contextlib.nullcontext():
            layer = bare_layer(
                Case("dense").build(platform), activation="situ", activation_situ_beta=4, swiglu_limit=2
            )
            assert type(layer.routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert "stays on vLLM's kernels, not Turnout's: its situ has a beta of 4 and a limit of 2" in caplog.text
