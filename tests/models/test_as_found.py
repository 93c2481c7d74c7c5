"""Checkpoints as people really have them. Each loads, or gets one line that names the file and the cause."""

import codecs
import itertools
import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file

import turnout
from models.support import (
    LAYER,
    assert_close,
    assert_same_model,
    block_of,
    edited,
    run,
    stock_case,
    with_tokenizer,
)
from turnout.checkpoint.files import Files

FAMILY = "deepseek_v3"
EXPERT = f"model.layers.{LAYER}.mlp.experts.3.up_proj.weight"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def sharded(model, folder, tensor=EXPERT):
    """Saves it, and returns the file of one tensor."""
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][tensor]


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


def is_refused(cli, folder, words):
    """By `from_pretrained`, and by the command line."""
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(words)) as caught:
        turnout.from_pretrained(folder)
    assert "\n" not in str(caught.value)
    status, out, err = cli("generate", with_tokenizer(folder), "[/w5]")
    assert (status, out, err.splitlines()[-1]) == (2, "", f"error: {caught.value}")
    assert "Traceback" not in err


@pytest.fixture
def no_unpickling(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was unpickled"))


@pytest.mark.parametrize("tensor", [EXPERT, "lm_head.weight"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("absent", ", which model.safetensors.index.json lists, is missing"),
        ("link", " is a link to absent, which is missing"),
        (lambda whole: whole[:-999], " is not a whole safetensors file"),
        (lambda whole: LFS_POINTER, " is a Git LFS pointer"),
    ],
    ids=["absent", "dangling link", "cut short", "LFS pointer"],
)
def test_a_broken_shard_is_named(cli, saved, tmp_path, content, words, tensor):
    """Turnout reads an expert's shard, and transformers the output layer's."""
    shard = sharded(saved(FAMILY)[1], tmp_path, tensor)
    whole = shard.read_bytes()
    shard.unlink()
    if content == "link":
        shard.symlink_to("absent")
    elif content != "absent":
        shard.write_bytes(content(whole))
    is_refused(cli, tmp_path, shard.name + words)


DAMAGE = {
    " is a Git LFS pointer": lambda whole: LFS_POINTER,
    " is not valid JSON": lambda whole: whole[:20],
    " starts with a byte-order mark": lambda whole: codecs.BOM_UTF8 + whole,
}


def damage(path, words):
    path.write_bytes(DAMAGE[words](path.read_bytes()))


@pytest.mark.parametrize("words", DAMAGE)
@pytest.mark.parametrize("file", [INDEX, "generation_config.json"])
def test_a_damaged_file_beside_the_weights(cli, saved, tmp_path, file, words):
    sharded(saved(FAMILY)[1], tmp_path)
    damage(tmp_path / file, words)
    is_refused(cli, tmp_path, file + words)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        *itertools.product(["tokenizer.json", "tokenizer_config.json"], DAMAGE),
        ("chat_template.jinja", " is a Git LFS pointer"),
    ],
)
def test_a_damaged_tokenizer(cli, saved, tmp_path, file, words):
    folder = with_tokenizer(edited(saved(FAMILY)[0], tmp_path / "in"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    damage(folder / file, words)
    for command, argument in (("generate", "[/w5]"), ("quantize", tmp_path / "out")):
        status, _, err = cli(command, folder, argument)
        assert (status, err.count("\n")) == (2, 1)
        assert file + words in err
    assert list(tmp_path.iterdir()) == [folder]


def test_a_chat_template_that_is_cut_short_matters_only_in_chat(cli, saved, tmp_path):
    (with_tokenizer(edited(saved(FAMILY)[0], tmp_path)) / "chat_template.jinja").write_text("{{ messa")
    status, _, err = cli("generate", tmp_path, "[/w5]")
    assert (status, err.startswith(f"error: {tmp_path}: its chat template fails")) == (2, True)
    assert cli("generate", tmp_path, "[/w5]", "--raw", "-n", 1)[0] == 0


def test_a_path_that_is_not_utf8(saved, tmp_path):
    with pytest.raises(ValueError, match="is not a UTF-8 path"):
        turnout.load_layer(edited(saved(FAMILY)[0], tmp_path / os.fsdecode(b"mod\xe8le")), LAYER)


def test_the_folder_above_a_caches_snapshots(cli, saved, tmp_path):
    edited(saved(FAMILY)[0], tmp_path / "snapshots" / "ab12")
    is_refused(cli, tmp_path, "has no config.json; expected its Hub id, or a folder in its snapshots")


def test_a_pickle_is_never_opened(cli, saved, tmp_path, no_unpickling):
    source, model = saved(FAMILY)
    alone = edited(source, tmp_path / "alone")
    (alone / "model.safetensors").unlink()
    torch.save(model.state_dict(), alone / "pytorch_model.bin")
    is_refused(cli, alone, "Turnout reads safetensors only")

    named = edited(source, tmp_path / "named", {"transformers_weights": "adapter_model.bin"})
    torch.save(model.state_dict(), named / "adapter_model.bin")
    is_refused(cli, named, "config.json: transformers_weights is 'adapter_model.bin'")

    listed = tmp_path / "listed"
    shard = sharded(model, listed, "lm_head.weight")
    torch.save(load_file(shard), listed / "a.bin")
    (listed / INDEX).write_text((listed / INDEX).read_text().replace(shard.name, "a.bin"))
    is_refused(cli, listed, "a.bin is not a whole safetensors file")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"hidden_size": 256}, "from config.json"),
        ({"kv_lora_rank": 64}, "from config.json"),
        ({"q_lora_rank": 2**30}, "from config.json"),
        ({"vocab_size": 10**11}, "from config.json"),
        ({"intermediate_size": 256}, "from config.json"),
        ({"qk_rope_head_dim": 2**30}, "from config.json"),
        ({"num_attention_heads": 0}, "config.json"),
        ({"vocab_size": "64"}, "transformers cannot use its config.json"),
        ({"pad_token_id": 999}, "transformers cannot use its config.json"),
        ({"rope_parameters": {"rope_type": "unknown"}}, "transformers cannot use its config.json"),
        ({"routed_scaling_factor": float("nan")}, "config.json: routed_scaling_factor is nan"),
        ({"n_routed_experts": 8}, "config.json does not account for"),
        ({"num_hidden_layers": 3}, "which its config.json calls for"),
    ],
    ids=str,
)
def test_a_config_that_disagrees_with_the_tensors(cli, saved, tmp_path, config, words):
    is_refused(cli, edited(saved(FAMILY)[0], tmp_path, config), words)


def test_a_wrong_shape_is_found_before_any_weight_is_read(saved, tmp_path, monkeypatch):
    folder = edited(saved("qwen3_moe")[0], tmp_path, {"head_dim": 2**31})
    monkeypatch.setattr(Files, "mapped", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(ValueError, match=r"self_attn\..* has shape .* from config\.json"):
        turnout.from_pretrained(folder)


@pytest.mark.parametrize("predicting", [0, 1])
def test_tensors_that_the_config_leaves_out_are_named(saved, tmp_path, capsys, predicting):
    prediction_layer(*saved(FAMILY), tmp_path)
    turnout.from_pretrained(tmp_path, num_nextn_predict_layers=predicting)
    assert ("of its tensors, such as model.layers.2." in capsys.readouterr().err) != predicting
