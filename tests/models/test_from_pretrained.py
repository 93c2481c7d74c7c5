"""Whole transformers models on Turnout."""

import pytest
import torch

import turnout
from models.support import (
    CONFIGS,
    DEVICES,
    IDS,
    LAYER,
    assert_close,
    assert_same_model,
    block_of,
    edited,
    load_stock,
    relative_error,
    stock_case,
)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in CONFIGS),
        *(pytest.param(family, None, marks=pytest.mark.gpu) for family in ("gpt_oss", "granitemoe")),
    ],
)
def test_runs_on_turnout_and_matches_stock(saved, family, device):
    folder, original = saved(family)
    model = turnout.from_pretrained(folder, device=device)
    assert type(model) is type(original)
    assert model.device.type == (device or "cuda")
    assert isinstance(block_of(model).layer, turnout.MoeLayer)
    assert not [name for name, _ in model.named_parameters() if "expert" in name]
    assert_same_model(model, load_stock(folder))

    x, expected = stock_case(block_of(original))
    out = block_of(model)(x[None].to(model.device))
    assert_close((out[0] if family == "gpt_oss" else out)[0].cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_generates_what_its_own_logits_say(saved, device):
    model = turnout.from_pretrained(saved("mixtral")[0], device_map=device, dtype="float16")
    assert block_of(model).layer.experts.down.values.dtype == torch.float16
    result = model.generate(
        IDS[:1].to(device),
        max_new_tokens=4,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    at_once = model(result.sequences).logits[0, -5:-1].detach().cpu()
    assert relative_error(torch.cat(result.logits), at_once) < 0.02


def test_router_logits_are_still_recorded(saved):
    folder, original = saved("mixtral")
    ours = turnout.from_pretrained(folder, device="cpu")(IDS, output_router_logits=True).router_logits
    stock = original(IDS, output_router_logits=True).router_logits
    assert len(ours) == len(stock) == 2
    assert relative_error(ours[0].detach(), stock[0].detach()) < 0.01


def test_config_overrides_reach_the_layers(saved):
    folder, _ = saved("olmoe")
    overrides = {"num_experts_per_tok": 4, "hidden_act": "gelu", "norm_topk_prob": True}
    assert_same_model(
        turnout.from_pretrained(folder, device="cpu", **overrides), load_stock(folder, **overrides)
    )


def test_a_folder_takes_the_hubs_default_revision(saved):
    folder, original = saved("olmoe")
    assert_same_model(turnout.from_pretrained(folder, device="cpu", revision="main"), original)


def test_kimi_k2_runs_on_deepseeks_classes(saved, tmp_path):
    folder, _ = saved("deepseek_v3")
    kimi = edited(folder, tmp_path, {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "absent.Config"}})
    assert_same_model(turnout.from_pretrained(kimi, device="cpu"), load_stock(folder))


def test_stock_loading_is_left_alone(saved):
    folder, original = saved("granitemoe")
    turnout.from_pretrained(folder, device="cpu")
    assert type(block_of(load_stock(folder))) is type(block_of(original))


def test_what_would_be_silently_wrong_is_refused(saved, tmp_path):
    folder, _ = saved("mixtral")
    model = turnout.from_pretrained(folder, device="cpu")
    with pytest.raises(RuntimeError, match="for inference"):
        model(IDS).logits.sum().backward()
    with pytest.raises(ValueError, match="serializable"):
        model.save_pretrained(tmp_path / "without experts")
    incomplete = edited(folder, tmp_path, tensors=lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"no tensor model\.norm\.weight"):
        turnout.from_pretrained(incomplete, device="cpu")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": torch.float32}, TypeError, "dtype is torch.float32; expected"),
        ({"experts_implementation": "eager"}, ValueError, "does not apply experts_implementation"),
        ({"quantization_config": {}}, ValueError, "does not apply quantization_config"),
        ({"torch_dtype": "float16"}, ValueError, "does not apply torch_dtype; expected device, dtype"),
        ({"low_cpu_mem_usage": True}, ValueError, "does not apply low_cpu_mem_usage"),
        ({"trust_remote_code": True}, ValueError, "does not apply trust_remote_code"),
        ({"use_safetensors": True}, ValueError, "does not apply use_safetensors"),
        ({"revision": "v2"}, ValueError, "revision is 'v2'; expected none"),
        ({"tp_plan": "auto"}, ValueError, "does not apply tp_plan"),
        ({"hidden_act": "tanh"}, ValueError, "hidden_act is 'tanh'"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, ValueError, "expected one device"),
        ({"mlp_only_layers": [0, LAYER]}, ValueError, "no MoE layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_are_applied_or_refused(saved, options, error, words):
    with pytest.raises(error, match=words):
        turnout.from_pretrained(saved("qwen3_moe")[0], **options)
