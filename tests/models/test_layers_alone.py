"""The families in which `from_pretrained` keeps transformers' block: each layer, and the whole model."""

import copy
import json
import pickle
import re
import types
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import turnout
from models.support import (
    DEVICES,
    LAYER,
    LAYER_CONFIGS,
    assert_close,
    assert_same_model,
    block_of,
    edited,
    refused,
    run,
    stock_case,
)
from models.test_ranks import load_ranks

VARIANTS = {name: (name, {}) for name in LAYER_CONFIGS} | {
    "hash": ("deepseek_v4", {"num_hash_layers": 2}),
    # Its shared expert could be folded, but for the width of its input.
    "latent": ("nemotron_h", {"hidden_size": 192, "moe_latent_size": 128}),
}
# One of each thing that a layer can have besides its router's matrix and its experts.
SPECIAL = ["hash", "gemma4_text", "latent"]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def variant(saved, name):
    family, overrides = VARIANTS[name]
    return saved(family, attentive=True, **overrides)


@torch.no_grad()
def layer_case(model, tokens=24, dtype=torch.bfloat16):
    """x, the call's other arguments, and what transformers gives for them in float64."""
    family, layer = model.config.model_type, model.model.layers[LAYER]
    if family.startswith(("qwen", "mistral")):
        x, expected = stock_case(block_of(model), tokens, dtype)
        return x, {}, expected
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, model.config.hidden_size, generator=generator).to(dtype)
    if family == "gemma4_text":
        # Its router rounds at every step, so it runs in x's dtype. torch.topk breaks ties as it likes.
        residual = (7 * torch.randn(2 * tokens + 8, x.shape[1], generator=generator)).to(dtype)
        scores, gates, ids = copy.deepcopy(layer.router).to(dtype)(residual)
        best = scores.topk(ids.shape[1] + 1).values
        kept = (best[:, -2] > best[:, -1]).nonzero()[:tokens, 0]
        expected = copy.deepcopy(layer.experts).double()(x.double(), ids[kept], gates[kept].double())
        return x, {"router_input": residual[kept]}, expected
    block = copy.deepcopy(layer.mixer if family == "nemotron_h" else layer.mlp).double()
    if family == "deepseek_v4":
        token_ids = torch.randint(64, (tokens,), generator=generator)
        return x, {"token_ids": token_ids}, block(x.double()[None], token_ids[None])[0]
    return x, {}, block(x.double()[None])[0]


def assert_matches(folder, model, tp=1, ep=1, device="cpu", **case):
    x, for_router, expected = layer_case(model, **case)
    ranks = load_ranks(folder, LAYER, tp, ep, device=device)
    assert_close(sum(run(rank, x, **for_router).double() for rank in ranks), expected, x.dtype)
    return ranks[0]


def assert_whole_model_matches(folder, stock):
    with mock.patch.object(turnout._native, "moe", wraps=turnout._native.moe) as moe:
        assert_same_model(turnout.from_pretrained(folder, device="cpu"), stock)
    assert moe.called


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", VARIANTS)
def test_layer_matches_transformers(saved, name, device):
    for tokens in (1, 24, 200):
        assert_matches(*variant(saved, name), device=device, tokens=tokens)
    assert_matches(*variant(saved, name), device=device, dtype=torch.float16)


@pytest.mark.parametrize("name", VARIANTS)
def test_from_pretrained(saved, name):
    assert_whole_model_matches(*variant(saved, name))


@pytest.mark.parametrize("name", VARIANTS)
def test_ranks_sum_to_the_whole(saved, name):
    for tp, ep in ((3, 1), (1, 5), (6, 2)):
        assert_matches(*variant(saved, name), tp, ep)


@pytest.mark.parametrize("name", VARIANTS)
def test_names_as_transformers_holds_them(saved, tmp_path, name):
    _, model = variant(saved, name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, model, tp=2)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma4_text", {"rms_norm_eps": 30.0, "hidden_activation": "silu"}),
        ("mistral4", {"norm_topk_prob": False, "n_shared_experts": 2}),
        ("nemotron_h", {"mlp_hidden_act": "gelu", "moe_shared_expert_intermediate_size": 160}),
        ("qwen3_next", {"norm_topk_prob": False}),
    ],
    ids=str,
)
def test_config_options_are_applied(saved, family, overrides):
    assert_matches(*saved(family, **overrides))


@pytest.mark.parametrize("name", VARIANTS)
def test_check_and_explain(cli, saved, name):
    folder, _ = variant(saved, name)
    status, out, _ = cli("check", folder, "--device", "cpu", "-t", "1,20", "--tp", 2, "--ep", 2)
    assert status == 0
    assert re.search(r"([12]) of \1 layers are within tolerance", out)
    for device in ("cpu", "h100"):
        status, out, _ = cli("explain", folder, "--device", device, "--layer", LAYER)
        assert status == 0
        assert ("needs token_ids" in out) == (name == "hash")
        assert ("needs router_input" in out) == (name == "gemma4_text")
        assert ("projects x from 192 to 128" in out) == (name == "latent")


def published_deepseek_v4(source, folder, expert_dtype):
    """(The checkpoint, its matrices as transformers dequantises them.) Its 4-bit codes are random."""
    generator, values = torch.Generator().manual_seed(0), {}
    settings = transformers.FineGrainedFP8Config(scale_fmt="float" if expert_dtype == "fp8" else "ue8m0")
    quantizer = types.SimpleNamespace(quantization_config=settings)

    def pack(tensors):
        for name in list(tensors):
            weight, short = tensors.pop(name), name.removeprefix("model.").replace("embed_tokens", "embed")
            if not re.search(r"\.(w[123]|wq_[ab]|wo_[ab])\.weight", name):
                tensors[short.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")] = (
                    weight
                )
                continue
            if ".experts." in name and expert_dtype != "fp8":
                rows, columns = weight.shape
                codes = torch.randint(-128, 128, (rows, columns // 2), generator=generator, dtype=torch.int8)
                exponents = torch.randint(-7, -3, (rows, columns // 32), generator=generator)
                scales = (2.0**exponents).to(torch.float8_e8m0fnu)
            else:
                codes, scales = Fp8Quantize(quantizer).convert({name: weight}).values()
            tensors[short], tensors[short.removesuffix("weight") + "scale"] = codes, scales
            values[name] = Fp8Dequantize(quantizer)._dequantize_one(codes, scales.float())

    config = {
        "quantization_config": {**FP8, "fmt": "e4m3", "scale_fmt": "ue8m0"},
        "topk_method": "noaux_tc",
        "mlp_layer_types": None,
        "num_hash_layers": json.loads((source / "config.json").read_text())["mlp_layer_types"].count(
            "hash_moe"
        ),
    }
    packed = edited(
        source, folder / "packed", config | ({"expert_dtype": expert_dtype} if expert_dtype else {}), pack
    )
    twin = edited(source, folder / "twin", tensors=lambda tensors: tensors.update(values))
    return packed, transformers.AutoModelForCausalLM.from_pretrained(
        twin, dtype=torch.float64, experts_implementation="eager"
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "expert_dtype", "formats"),
    [
        ("hash", "fp4", ("mxfp4", "fp8")),
        ("deepseek_v4", None, ("mxfp4", "fp8")),
        ("deepseek_v4", "fp8", ("fp8",)),
    ],
)
def test_deepseek_v4_as_published(cli, saved, tmp_path, name, expert_dtype, formats, device):
    packed, twin = published_deepseek_v4(variant(saved, name)[0], tmp_path, expert_dtype)
    assert "layers.1.ffn.experts.0.w1.scale" in load_file(packed / "model.safetensors")
    layer = assert_matches(packed, twin, device=device)
    assert tuple(each.down.format for each in (layer.experts, layer.shared) if each) == formats
    assert_matches(packed, twin, 3, 2, device)
    assert_whole_model_matches(packed, twin)
    for precision in ("native", "fp8"):
        assert cli("check", packed, "--device", device, "-t", 3, "--input-precision", precision)[0] == 0
    other = {"expert_dtype": "fp4" if expert_dtype == "fp8" else "fp8"}
    refused(
        ValueError, "experts.0.w1.weight is...; expected", edited(packed, tmp_path / "other", other), LAYER
    )


@pytest.mark.parametrize(
    ("wrapper", "family", "body"),
    [
        ("qwen3_5_moe", "qwen3_5_moe_text", "model.language_model."),
        ("gemma4", "gemma4_text", "model.language_model."),
        ("mistral3", "mistral4", "language_model.model."),
    ],
)
def test_inside_its_multimodal_model(saved, tmp_path, wrapper, family, body):
    _, text = saved(family)
    sizes = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    heads = dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2)
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text.config.to_dict(), vision_config=sizes | heads
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    for as_published in (False, True):
        whole.save_pretrained(tmp_path, save_original_format=as_published)
        assert_matches(tmp_path, text)
        assert_whole_model_matches(tmp_path, whole.eval())
    assert f"{body}layers.1.input_layernorm.weight" in load_file(tmp_path / "model.safetensors")


def test_mistral_small_4_in_fp8_as_published(saved, tmp_path):
    """The experts are stacked, with one bf16 scale for each matrix and one for its input."""
    source, model = saved("mistral4")
    twin = copy.deepcopy(model).double()

    def pack(tensors):
        for name in [name for name in tensors if "experts." in name]:
            weight, stem = (
                tensors[name].float(),
                name.removesuffix("weight") if "shared" in name else name + "_",
            )
            scale = (weight.abs().amax((-2, -1), keepdim=True) / 440).bfloat16()
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale.squeeze() if "shared" in name else scale
            tensors[f"{stem}activation_scale"] = torch.full(weight.shape[:-2], 2.0**-4).bfloat16()
            twin.get_parameter(name).data = tensors[name].double() * scale.double()

    settings = {**FP8, "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    packed = edited(source, tmp_path, {"quantization_config": settings}, pack)
    assert assert_matches(packed, twin).experts.down.format == "fp8"
    assert_matches(packed, twin, 2, 2)
    assert_whole_model_matches(packed, twin)
    scales = turnout.load_layer(packed, LAYER, input_precision="fp8").experts.input_scales
    assert torch.cat(scales).tolist() == [2.0**-4] * 26


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("minimax_m2", {"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0}),
        ("qwen3_5_moe_text", {"mlp_only_layers": []}),
        ("qwen3_next", {}),
        ("latent", {"layers_block_type": None, "hybrid_override_pattern": "*E"}),
        ("nemotron_h", {"layers_block_type": ["attention", "moe"]}),
    ],
)
def test_published_configs_with_fp8_blocks(saved, tmp_path, name, config):
    source, model = variant(saved, name)
    block, values = (32, 32), {}
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = types.SimpleNamespace(quantization_config=settings)

    def pack(tensors):
        for key in [key for key in tensors if re.search(r"experts?\.|latent_proj", key)]:
            tensors.update(Fp8Quantize(quantizer).convert({key: tensors[key]}))
            values[key] = Fp8Dequantize(quantizer)._dequantize_one(tensors[key], tensors[f"{key}_scale_inv"])
            if "latent_proj" in key:
                values[key] = values[key].bfloat16()

    fmt = "float8_e4m3fn" if name == "minimax_m2" else "e4m3"
    config = {**config, "quantization_config": {**FP8, "weight_block_size": block, "fmt": fmt}}
    packed = edited(source, tmp_path / "packed", config, pack)
    twin = edited(source, tmp_path / "twin", tensors=lambda tensors: tensors.update(values))
    stock = type(model).from_pretrained(twin, dtype=torch.float64, experts_implementation="eager")
    assert assert_matches(packed, stock).experts.down.format == "fp8"
    assert_whole_model_matches(packed, stock)


def test_gemma_with_a_matrix_for_each_expert(saved, tmp_path):
    """As quantisers save it."""
    source, model = saved("gemma4_text")

    def split(tensors):
        prefix = f"model.layers.{LAYER}.experts."
        matrices = *tensors.pop(f"{prefix}gate_up_proj").chunk(2, 1), tensors.pop(f"{prefix}down_proj")
        for module, stacked in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True):
            tensors.update({f"{prefix}{n}.{module}.weight": each.clone() for n, each in enumerate(stacked)})

    assert_matches(edited(source, tmp_path, tensors=split), model)
    assert_whole_model_matches(tmp_path, model)


@pytest.mark.parametrize("name", SPECIAL)
def test_state_dicts_pickles_and_compiling(saved, name):
    folder, model = variant(saved, name)
    x, for_router, expected = layer_case(model)
    layer = turnout.load_layer(folder, LAYER)
    empty = turnout.load_layer(folder, LAYER, device="meta").to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict())
    assigned = turnout.load_layer(folder, LAYER, device="meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for twin in (empty, assigned, pickle.loads(pickle.dumps(layer)), compiled):
        assert_close(twin(x, **for_router), expected)
    with torch.autocast("cpu", torch.float16):
        under_autocast = layer.half()(x, **for_router)
    assert torch.equal(under_autocast, layer(x, **for_router))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SPECIAL)
def test_any_leading_dimensions_and_in_place(saved, name, device):
    folder, model = variant(saved, name)
    x, for_router, expected = layer_case(model)
    layer = turnout.load_layer(folder, LAYER, device=device)
    assert layer.hidden == x.shape[1]
    assert run(layer, x[:0], **{key: each[:0] for key, each in for_router.items()}).shape == (0, layer.hidden)
    batch = x.to(device).view(4, 6, -1)
    strided = {
        key: each.to(device).unflatten(0, (4, 6)).mT.contiguous().mT for key, each in for_router.items()
    }
    assert_close(layer(batch, out=batch, **strided).flatten(0, 1).cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPECIAL)
def test_a_cuda_graph_follows_new_inputs(saved, name):
    folder, model = variant(saved, name)
    x, for_router, expected = layer_case(model)
    layer = turnout.load_layer(folder, LAYER, device="cuda")
    inputs = {"x": x, **for_router}
    static = {key: torch.zeros_like(each, device="cuda") for key, each in inputs.items()}
    layer(**static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(**static)
    for key, each in inputs.items():
        static[key].copy_(each)
    graph.replay()
    assert_close(out.cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_token_outside_the_vocabulary_gets_only_the_shared_expert(saved, device):
    folder, model = variant(saved, "hash")
    x, for_router, expected = layer_case(model)
    token_ids = for_router["token_ids"]
    token_ids[:3] = torch.tensor([-1, 64, 2**32 + 5])
    expected[:3] = copy.deepcopy(block_of(model).shared_experts).double()(x[:3].double())
    layer = turnout.load_layer(folder, LAYER, device=device)
    assert_close(run(layer, x, token_ids=token_ids), expected)
    assert_close(run(layer, x[3:], token_ids=token_ids[3:].int()), expected[3:])


@pytest.mark.parametrize("family", ["minimax_m2", "deepseek_v4"])
@torch.no_grad()
def test_any_router_can_have_an_input_of_its_own(saved, family):
    folder, model = saved(family)
    x, block = layer_case(model)[0], copy.deepcopy(block_of(model)).double()
    block.gate.register_forward_pre_hook(lambda _, arguments: (arguments[0].flip(-2), *arguments[1:]))
    actual = run(turnout.load_layer(folder, LAYER), x, router_input=x.flip(0))
    assert_close(actual, block(x.double()[None])[0])


X, TOKEN_IDS = torch.ones(4, 128, dtype=torch.bfloat16), torch.arange(4)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "words"),
    [
        ("hash", {}, TypeError, "token_ids is missing; expected each token's id"),
        ("hash", {"token_ids": [0, 1, 2, 3]}, TypeError, "token_ids is .*list"),
        (
            "hash",
            {"token_ids": TOKEN_IDS.float()},
            TypeError,
            "token_ids is torch.float32; expected torch.int32",
        ),
        ("hash", {"token_ids": TOKEN_IDS[:1]}, ValueError, r"token_ids has shape \[1\]; expected \[4\]"),
        ("hash", {"token_ids": TOKEN_IDS.to("meta")}, ValueError, "token_ids is on meta"),
        ("gemma4_text", {}, TypeError, "router_input is missing; expected the residual stream"),
        ("gemma4_text", {"router_input": X.half()}, TypeError, "router_input is torch.float16"),
        ("gemma4_text", {"router_input": X[:1]}, ValueError, r"router_input has shape \[1, 128\]"),
        ("latent", {}, ValueError, r"x has shape \[4, 128\]; expected \[..., 192\]"),
    ],
)
def test_bad_calls(saved, name, arguments, error, words):
    with pytest.raises(error, match=words):
        turnout.load_layer(variant(saved, name)[0], LAYER)(X, **arguments)


TABLE = "model.layers.1.ffn.gate.tid2eid"


@pytest.mark.parametrize(
    ("name", "config", "tensors", "words"),
    [
        ("hash", {}, {TABLE: torch.full((64, 3), 12)}, "tid2eid holds 12; expected 0 to 11"),
        ("hash", {}, {TABLE: torch.full((64, 3), -1)}, "tid2eid holds -1"),
        ("hash", {}, {TABLE: torch.zeros(64, 3)}, "tid2eid is F32 [64, 3]; expected I32 or I64 [64, 3]"),
        ("hash", {"vocab_size": 65}, {}, "tid2eid is I64 [64, 3]; expected I32 or I64 [65, 3]"),
        ("hash", {"mlp_layer_types": ["moe", "moe"]}, {}, "has a tensor...tid2eid"),
        ("hash", {"mlp_layer_types": ["moe", "dense"]}, {}, "mlp_layer_types is ['moe', 'dense']"),
        (
            "deepseek_v4",
            {"scoring_func": "softmax"},
            {},
            "scoring_func is 'softmax'; expected 'sqrtsoftplus'",
        ),
        ("deepseek_v4", {"norm_topk_prob": False}, {}, "norm_topk_prob is False"),
        ("deepseek_v4", {}, {"model.layers.1.ffn.gate.bias_vl": torch.ones(12)}, "has a tensor...bias_vl"),
        ("gemma4_text", {"enable_moe_block": False}, {}, "enable_moe_block is False"),
        (
            "gemma4_text",
            {},
            {"model.layers.1.router.norm.weight": torch.ones(128)},
            "has a tensor...router.norm",
        ),
        ("minimax_m2", {"shared_intermediate_size": 128}, {}, "shared_intermediate_size is 128"),
        ("mistral4", {"n_group": 4}, {}, "n_group is 4; expected 1"),
        ("nemotron_h", {"mlp_bias": True}, {}, "mlp_bias is True, which Turnout does not apply"),
        ("nemotron_h", {"layers_block_type": ["moe", "mlp"]}, {}, "layer 1 is dense; the MoE layers are 0"),
        ("nemotron_h", {"layers_block_type": None}, {}, "hybrid_override_pattern is missing"),
        ("nemotron_h", {"layers_block_type": ["x", "moe"]}, {}, "layers_block_type is ['x', 'moe']"),
        ("latent", {"moe_latent_size": None}, {}, "has a tensor...fc1_latent_proj"),
    ],
)
def test_bad_checkpoints(saved, tmp_path, name, config, tensors, words):
    folder = edited(variant(saved, name)[0], tmp_path, config, lambda stored: stored.update(tensors))
    refused(ValueError, words, folder, LAYER)


@pytest.mark.parametrize("family", LAYER_CONFIGS)
def test_what_a_family_lacks_is_refused_by_name(cli, saved, tmp_path, family):
    folder, _ = saved(family)
    with pytest.raises(
        ValueError, match=f"model_type is '{family}'; expected a family with latent attention"
    ):
        turnout.load_attention(folder, LAYER)
    if family != "qwen3_next":
        status, _, err = cli("quantize", folder, tmp_path / "out", "--format", "fp8", "--device", "cpu")
        assert status != 0
        assert f"model_type is '{family}'; expected a family that can be quantised" in err
        assert not (tmp_path / "out").exists()
