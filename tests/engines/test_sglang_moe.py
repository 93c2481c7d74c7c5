"""SGLang's MoE blocks on Turnout, loaded by SGLang's loaders rank by rank, with random weights."""

import copy
import json
import math
import re
from unittest import mock

import pytest
import torch

import oracle
import turnout
from engines.calls import assert_rows_close
from engines.ranks import as_released
from engines.sglang_ranks import each_rank, forward
from engines.test_vllm_moe import FOUR_HEADS, TOLERANCE, GptOss, quantised_qwen, with_changes
from models.support import LAYER, block_of, edited, stock_case
from turnout._weights.codes import unpack_nibbles

LAYOUTS = pytest.mark.parametrize(("size", "by_expert"), [(1, 1), (4, 1), (2, 2)], ids=["tp1", "tp4", "ep2"])


def summed(folder, device, x, size=1, layer=0, inspect=None, **options):
    total = 0
    for model in each_rank(folder, device, size, **options):
        block = block_of(model, layer)
        assert type(block.experts.quant_method).__name__ == "TurnoutMethod"
        if inspect is not None:
            inspect(block)
        total += forward(block, x.to(device)).double().cpu()
    return total


@torch.no_grad()
def clear_case(block):
    """Tokens whose experts survive some noise. Groups and biases make ties that `stock_case` does not see."""
    (x, expected), block = stock_case(block, 40), copy.deepcopy(block).double()
    noise = torch.randn(16, *x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    outputs = block(x * (1 + 0.01 * noise))
    outputs = outputs[0] if isinstance(outputs, tuple) else outputs
    clear = torch.stack([oracle.row_errors(each, expected) for each in outputs]).amax(0) < 0.06
    assert clear.sum() >= 20
    return x[clear], expected[clear]


@pytest.fixture
def native_inputs(sglang_device, monkeypatch):
    """16-bit inputs are held to a tighter bound than FP8 ones."""
    monkeypatch.setattr("turnout.integrations.sglang.moe._input_precision", lambda _: "native")


@pytest.fixture(scope="module")
def gpt_oss(sglang, saved, tmp_path_factory):
    layer = GptOss(saved, tmp_path_factory.mktemp("gpt-oss"), 2880 if torch.cuda.is_available() else 128)
    layer.expected = layer.answer("cuda" if torch.cuda.is_available() else "cpu", layer.experts)
    return layer


@LAYOUTS
def test_gpt_oss_ranks_sum_to_the_layer(sglang_device, gpt_oss, size, by_expert):
    def borrows(block):
        layer = block.experts
        assert layer.quant_method.experts(layer).gate_up.values.data_ptr() == layer.w13_weight.data_ptr()

    with mock.patch("turnout.moe_from_logits", wraps=turnout.moe_from_logits) as in_one_launch:
        actual = summed(
            gpt_oss.folders["mxfp4"], sglang_device, gpt_oss.x, size, 0, borrows, ep_size=by_expert
        )
    assert_rows_close(actual, gpt_oss.expected, TOLERANCE)
    assert in_one_launch.called == (by_expert == 1)


# SGLang needs keys that the released configs have, and gives Qwen experts in every layer.
_DEEPSEEK = {"moe_layer_freq": 1}
FAMILIES = {
    "deepseek_v2": _DEEPSEEK | {"scoring_func": "softmax"},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_head_dim": 128},
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "glm_moe_dsa": _DEEPSEEK | {"index_head_dim": 128},
    "gpt_oss": {"intermediate_size": 256},
    "granitemoe": {},
    "minimax_m2": {"use_routing_bias": True},
    "mixtral": {"intermediate_size": 144},
    "olmoe": {},
    "qwen2_moe": {"mlp_only_layers": None},
    "qwen3_moe": {"mlp_only_layers": None},
}


def test_every_architecture_that_the_plugin_takes_is_tested(sglang_device, saved):
    from turnout.integrations.sglang.eligibility import ARCHITECTURES

    models = (saved(family, **FOUR_HEADS, **sizes)[1] for family, sizes in FAMILIES.items())
    assert {type(model).__name__ for model in models} == set(ARCHITECTURES)


@LAYOUTS
@pytest.mark.parametrize("family", FAMILIES)
def test_unquantised_ranks_sum_to_transformers_block(sglang_device, saved, tmp_path, family, size, by_expert):
    if family == "gpt_oss" and by_expert > 1:
        pytest.skip("SGLang's loader does not divide unquantised gpt-oss by expert")
    folder, model = saved(family, **FOUR_HEADS, **FAMILIES[family])
    x, expected = clear_case(block_of(model))
    folder = folder if family == "deepseek_v2" else as_released(folder, tmp_path)
    assert_rows_close(summed(folder, sglang_device, x, size, LAYER, ep_size=by_expert), expected, TOLERANCE)


def _words(codes, order=range(8)):
    """Eight neighbours in a row to an int32, the first of `order` lowest."""
    fields = codes.long().unflatten(1, (-1, 8))[..., list(order)]
    return (fields << torch.arange(0, 32, 4)).sum(2).int()


def _gptq_or_awq(name, weight):
    codes, scales = unpack_nibbles(weight.values[0]), weight.scales[0].T.half().contiguous()
    if name == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {
            "qweight": _words(codes.T, order),
            "scales": scales,
            "qzeros": _words(weight.zeros[0].T, order),
        }
    return {
        "qweight": _words(codes).T.contiguous(),
        "scales": scales,
        "qzeros": _words(torch.full(scales.shape, 7)),
        "g_idx": torch.arange(codes.shape[1], dtype=torch.int32) // (codes.shape[1] // len(scales)),
    }


def quantised(saved, folder, name):
    """A checkpoint whose experts alone are quantised, x, and the float64 block's output."""
    source, block = quantised_qwen(saved, folder / "model", name, _gptq_or_awq)
    config = json.loads((source / "config.json").read_text())["quantization_config"]
    if name == "awq":
        config["modules_to_not_convert"] = ["self_attn"]
    elif name.startswith("gptq"):
        config["dynamic"] = config.get("dynamic", {}) | {"-:.*self_attn.*": {}}
    return edited(source, folder / "told", {"quantization_config": config}), *stock_case(block)


FORMATS = [
    *("fp8-block", "fp8-tensor", "gptq", "gptq-row", "awq"),
    *(f"compressed-{each}" for each in ("block", "channel", "tensor", "int4", "int4-zeros")),
    *(f"compressed-{each}" for each in ("mxfp4", "mxfp8", "nvfp4")),
]


# At TP 4 a rank's 96 channels start inside a block of 128.
@LAYOUTS
@pytest.mark.parametrize("name", FORMATS)
def test_quantised_ranks_sum_to_transformers_block(
    sglang_device, native_inputs, saved, tmp_path, name, size, by_expert
):
    folder, x, expected = quantised(saved, tmp_path, name)
    assert_rows_close(summed(folder, sglang_device, x, size, ep_size=by_expert), expected, TOLERANCE)


@LAYOUTS
@pytest.mark.parametrize(("name", "precision"), [("fp8-block", "fp8"), ("compressed-channel", "native")])
def test_inputs_are_quantised_where_the_checkpoint_says(
    sglang_device, saved, tmp_path, name, precision, size, by_expert
):
    def has_precision(block):
        assert block.experts.quant_method.experts(block.experts).input_precision == precision

    folder, x, expected = quantised(saved, tmp_path, name)
    actual = summed(folder, sglang_device, x, size, 0, has_precision, ep_size=by_expert)
    assert_rows_close(actual, expected, 0.1 if precision == "fp8" else TOLERANCE)


def test_static_input_scales_reach_their_experts(sglang_device, saved, tmp_path):
    """The gate's is the larger for odd experts, and the up projection's for even ones."""
    folder, x, expected = quantised(saved, tmp_path, "fp8-tensor")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    larger = torch.arange(6, 12) / 448

    def add_scales(tensors):
        for e, scale in enumerate(larger):
            parts = {
                "gate": scale / (1 if e % 2 else 50),
                "up": scale / (50 if e % 2 else 1),
                "down": 2 * scale,
            }
            tensors |= {f"model.layers.0.mlp.experts.{e}.{key}_proj.input_scale": parts[key] for key in parts}

    found = []
    static = {"quantization_config": config | {"activation_scheme": "static"}}
    folder = edited(folder, tmp_path / "static", static, add_scales)

    def note(block):
        found.append(torch.stack(block.experts.quant_method.experts(block.experts).input_scales).cpu())

    assert_rows_close(summed(folder, sglang_device, x, 2, 0, note, ep_size=2), expected, 0.1)
    assert torch.equal(torch.cat(found, 1), torch.stack((larger, 2 * larger)))


def test_shared_experts_that_sglang_fuses_with_the_routed_ones(sglang_device, saved, tmp_path):
    def is_fused(block):
        assert block.experts.num_fused_shared_experts == 1

    folder, model = saved("deepseek_v3", **FOUR_HEADS, **_DEEPSEEK)
    x, expected = clear_case(block_of(model))
    options = {"enforce_shared_experts_fusion": True}
    actual = summed(as_released(folder, tmp_path), sglang_device, x, 2, LAYER, is_fused, **options)
    assert_rows_close(actual, expected, TOLERANCE)


def test_weights_that_are_loaded_again_take_effect(sglang_device, native_inputs, saved, tmp_path):
    """As in reinforcement learning. Doubling the down projections doubles the layer."""
    from safetensors.torch import load_file

    folder, x, expected = quantised(saved, tmp_path, "fp8-block")
    tensors = load_file(folder / "model.safetensors")
    for model in each_rank(folder, sglang_device):
        assert_rows_close(forward(block_of(model, 0), x.to(sglang_device)), expected, TOLERANCE)
        model.load_weights(
            (key, 2 * each) for key, each in tensors.items() if "down_proj.weight_scale" in key
        )
        assert_rows_close(forward(block_of(model, 0), x.to(sglang_device)), 2 * expected, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "scales", "value"), [("fp8-block", "weight_scale_inv", math.nan), ("awq", "scales", math.inf)]
)
def test_a_bad_weight_scale_is_refused_by_name(sglang_device, saved, tmp_path, name, scales, value):
    folder, x, _ = quantised(saved, tmp_path, name)
    tensor = f"model.layers.0.mlp.experts.4.up_proj.{scales}"
    folder = with_changes(folder, {tensor: lambda stored: torch.full_like(stored, value)})
    with pytest.raises(ValueError, match=re.escape(tensor) + " holds"):
        summed(folder, sglang_device, x, 2, ep_size=2)
