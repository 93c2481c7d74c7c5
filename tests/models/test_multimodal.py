"""The text model inside a multimodal checkpoint, against the whole model as transformers runs it on text."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import turnout
from models.support import (
    LAYER,
    assert_close,
    assert_same_model,
    block_of,
    edited,
    refused,
    run,
    stock_case,
    with_tokenizer,
)

VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def around(text, wrapper, **options):
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text.config.to_dict(), vision_config=dict(VISION), **options
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.set_experts_implementation("eager")
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model.eval()


@pytest.mark.parametrize(
    ("wrapper", "family", "tied", "renamed", "prefix"),
    [
        ("kimi_k25", "deepseek_v3", False, True, "language_model.model.blocks."),
        ("kimi_k25", "deepseek_v3", True, False, "model.language_model.layers."),
        ("internvl", "qwen3_moe", True, True, "language_model.model.layers."),
        ("internvl", "gpt_oss", False, False, "model.language_model.layers."),
        ("llava", "mixtral", False, True, "language_model.model.layers."),
    ],
)
def test_as_transformers_saves_it(cli, saved, tmp_path, wrapper, family, tied, renamed, prefix):
    text = saved(family, attentive=True)[1]
    whole = around(text, wrapper, tie_word_embeddings=tied)
    whole.save_pretrained(tmp_path, save_original_format=renamed)
    assert f"{prefix}{LAYER}.input_layernorm.weight" in load_file(tmp_path / "model.safetensors")

    x, expected = stock_case(block_of(text))
    assert_close(run(turnout.load_layer(tmp_path, LAYER), x), expected)
    model = turnout.from_pretrained(tmp_path, device="cpu")
    assert type(model) is type(text)
    assert_same_model(model, whole)

    status, out, err = cli("generate", with_tokenizer(tmp_path), "[/w5]", "-n", 2, "--device", "cpu")
    assert (status, len(out.split())) == (0, 2)
    assert "Only the checkpoint's text model is loaded." in err


def wrapped(source, folder, body="language_model.model.", outer=()):
    """Laid out as Kimi-K2.5 is published, with an FP8 layer in its vision tower. `outer` keys move out."""
    folder.mkdir(exist_ok=True)
    text = json.loads((source / "config.json").read_text()) | {"model_type": "kimi_k2", "eos_token_id": 9}
    config = {key: text.pop(key) for key in outer} | {"model_type": "kimi_k25", "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        body + name.removeprefix("model.") if name.startswith("model.") else f"language_model.{name}": tensor
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    tensors["vision_tower.fc.weight"] = torch.ones(32, 32).to(torch.float8_e4m3fn)
    tensors["vision_tower.fc.weight_scale_inv"] = torch.ones(1, 1)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("name", "body", "outer"),
    [
        ("compressed-int4-dense-shared", "language_model.model.", ()),
        ("deepseek-v3-fp8", "language_model.model.", ("quantization_config",)),
        ("modelopt-deepseek-nvfp4", "language_model.", ("quantization_config",)),
    ],
)
def test_quantised(quantized, tmp_path, name, body, outer):
    source, twin = quantized(name)
    model = turnout.from_pretrained(wrapped(source, tmp_path, body, outer), device="cpu")
    assert block_of(model, -1).layer.experts.down.format != "dense"
    assert model.generation_config.eos_token_id == 9
    assert_same_model(model, twin)


def test_attention_is_that_of_the_text_model_alone(saved, tmp_path):
    source = saved("deepseek_v3", attentive=True)[0]
    inside, alone = (turnout.load_attention(each, LAYER) for each in (wrapped(source, tmp_path), source))
    assert inside.output.norm() > 0
    torch.testing.assert_close(dict(inside.named_buffers()), dict(alone.named_buffers()), rtol=0, atol=0)


def test_the_wrappers_dtype_is_the_models(saved, tmp_path):
    source = saved("deepseek_v3")[0]
    folder = edited(wrapped(source, tmp_path / "a"), tmp_path / "b", {"dtype": "float16"})
    inside = turnout.from_pretrained(folder, device="cpu")
    alone = turnout.from_pretrained(source, device="cpu", dtype="float16")
    assert inside.dtype == torch.float16
    torch.testing.assert_close(inside.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_only_the_text_models_stray_tensors_are_reported(saved, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    stray = {"model.layers.0.stray.weight": torch.ones(1)}
    source = edited(saved("deepseek_v3")[0], tmp_path / "a", tensors=lambda tensors: tensors.update(stray))
    turnout.from_pretrained(wrapped(source, tmp_path / "b"), device="cpu")
    assert "stray.weight" in caplog.text
    assert "vision_tower" not in caplog.text


def test_refusals(cli, saved, tmp_path):
    folder = wrapped(saved("deepseek_v3")[0], tmp_path / "source")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    for config, words in [
        (text | {"model_type": "llama"}, "config.json: text_config.model_type is 'llama'; expected one of"),
        (text | {"hidden_size": 64}, "language_model.model.layers.1.mlp.gate.weight has shape [12, 128]"),
        ("kimi_k2", "config.json: text_config is 'kimi_k2'; expected a JSON object"),
    ]:
        refused(ValueError, words, edited(folder, tmp_path / "edited", {"text_config": config}), LAYER)
    status, _, err = cli("quantize", folder, tmp_path / "out")
    assert (status, "has a text_config; expected a model of text alone" in err) == (2, True)
    assert not (tmp_path / "out").exists()
