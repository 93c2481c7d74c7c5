"""Checkpoints as people really have them. Each loads, or gets one line that names the file and the cause."""

import json
import re

import pytest
import torch

import turnout
from models.support import LAYER, assert_close, assert_same_model, block_of, edited, run, stock_case

FAMILY = "deepseek_v3"


def sharded(model, folder):
    """Saves it, and returns the shard of one expert."""
    model.save_pretrained(folder, max_shard_size="300KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return folder / shards[f"model.layers.{LAYER}.mlp.experts.3.up_proj.weight"]


def links_to_blobs(source, model, folder):
    sharded(model, folder / "snapshot")
    (folder / "blobs").mkdir()
    for number, file in enumerate(list((folder / "snapshot").iterdir())):
        file.rename(folder / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    return folder / "snapshot"


def odd_path(source, model, folder):
    return edited(source, folder / "modèle [v2] *")


def byte_order_mark(source, model, folder):
    config = edited(source, folder) / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    return folder


def prediction_layer(source, model, folder):
    def add(tensors):
        last = {name: tensor for name, tensor in tensors.items() if "layers.1." in name}
        tensors |= {name.replace("layers.1.", "layers.2."): -tensor for name, tensor in last.items()}
        tensors["model.layers.2.eh_proj.weight"] = torch.zeros(128, 256)

    return edited(source, folder, {"num_nextn_predict_layers": 1}, add)


@pytest.mark.parametrize("make", [links_to_blobs, odd_path, byte_order_mark, prediction_layer])
def test_loads(saved, tmp_path, make):
    source, model = saved(FAMILY)
    folder = make(source, model, tmp_path)
    x, expected = stock_case(block_of(model))
    assert_close(run(turnout.load_layer(folder, LAYER), x), expected)
    assert_same_model(turnout.from_pretrained(folder), model)


def model_is_refused(folder, words):
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(words)) as caught:
        turnout.from_pretrained(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, ", which model.safetensors.index.json lists, is missing"),
        (lambda whole: whole[:-999], " is not a whole safetensors file"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", " is not a whole safetensors file"),
    ],
    ids=["dangling link", "cut short", "LFS pointer"],
)
def test_a_broken_shard_is_named(saved, tmp_path, content, words):
    shard = sharded(saved(FAMILY)[1], tmp_path)
    whole = shard.read_bytes()
    shard.unlink()
    if content is None:
        shard.symlink_to("absent")
    else:
        shard.write_bytes(content(whole))
    model_is_refused(tmp_path, shard.name + words)


def test_a_model_around_a_text_config_is_named(saved, tmp_path):
    config = edited(saved(FAMILY)[0], tmp_path) / "config.json"
    config.write_text(json.dumps({"model_type": "kimi_k25", "text_config": json.loads(config.read_text())}))
    model_is_refused(tmp_path, "config.json: model_type is 'kimi_k25'")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"hidden_size": 256}, "from config.json"),
        ({"kv_lora_rank": 64}, "from config.json"),
        ({"vocab_size": 10**11}, "from config.json"),
        ({"intermediate_size": 256}, "from config.json"),
        ({"n_routed_experts": 8}, "config.json does not account for"),
        ({"num_hidden_layers": 3}, "which its config.json calls for"),
    ],
    ids=str,
)
def test_a_config_that_disagrees_with_the_tensors(saved, tmp_path, config, words):
    model_is_refused(edited(saved(FAMILY)[0], tmp_path, config), words)
