"""The command line, through `main` as the shell calls it."""

import importlib.metadata
import io
import re
import subprocess
import sys

import pytest
import torch

import turnout
from models.support import DEVICES, edited, with_tokenizer


@pytest.fixture
def talker(saved, tmp_path):
    """A model whose every word is rich markup, in a folder named likewise."""
    return with_tokenizer(
        edited(saved("mixtral")[0], tmp_path / "[red]model", {"max_position_embeddings": 16})
    )


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "turnout", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("generate", "check", "explain", "quantize"))
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("device", DEVICES)
def test_generate_streams_the_models_words_then_its_speed(cli, talker, device):
    status, out, err = cli("generate", talker, "[/w5] [/w6]", "-n", 5, "--device", device)
    model = turnout.from_pretrained(talker, device=device)
    ids = model.generate(torch.tensor([[5, 6]], device=device), max_new_tokens=5, do_sample=False)[0, 2:]
    assert (status, out.split()) == (0, [f"[/w{n}]" for n in ids.tolist()])
    assert re.search(r"2 prompt tokens .* 4 more at [\d.]+ tokens/s", err)


def test_generate_asks_for_no_more_cache_than_fits(cli, talker, monkeypatch):
    monkeypatch.setattr("turnout._serve.engine.room_in_tokens", lambda _: 5)
    status, out, err = cli("generate", talker, "[/w5] [/w6]", "-n", 10**6)
    assert (status, len(out.split())) == (0, 3)
    assert "has memory for 3 new tokens" in err


def test_generate_from_a_folder_under_a_tilde(cli, talker, monkeypatch):
    monkeypatch.setenv("HOME", str(talker.parent))
    status, out, _ = cli("generate", f"~/{talker.name}", "[/w5]", "-n", 2)
    assert (status, len(out.split())) == (0, 2)


def test_generate_reads_standard_input_and_stops_at_the_context(cli, talker, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("[/w5]\r\n".encode("utf-8-sig") + b"[/w6] " * 12))
    )
    status, out, err = cli("generate", talker, "-", "--temperature", 1)
    assert (status, len(out.split())) == (0, 3)
    assert "13 prompt tokens" in err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [(), ("--tp", 8), ("--tp", 2, "--ep", 3)], ids=str)
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_check_passes(cli, saved, family, ranks, device):
    status, out, _ = cli("check", saved(family)[0], "--layer", 1, "--device", device, *ranks)
    assert status == 0
    assert "1 of 1 layers are within tolerance" in out
    *errors, tolerance = map(float, re.findall(r"\d\.\de-\d\d", out))
    assert len(errors) == 2
    assert all(1e-4 < error <= tolerance for error in errors)


def test_check_adds_no_error_of_its_own_when_it_sums_ranks(cli, saved):
    folder, _ = saved("olmoe", intermediate_size=512)
    outputs = (
        cli("check", folder, "--layer", 1, "--tokens", 8, "--tp", tp, "--device", "cpu")[1] for tp in (1, 16)
    )
    whole, summed = (float(re.search(r"\d\.\de-\d\d", out)[0]) for out in outputs)
    assert summed < 1.4 * whole


def test_check_fails_on_a_broken_weight(cli, saved, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.experts.down_proj"][:, 3, 5] = torch.nan

    status, out, _ = cli("check", edited(saved("gpt_oss")[0], tmp_path, tensors=spoil))
    assert status == 1
    assert re.search(r"0 .* ok\s+1 .* FAILED", out)


def test_check_fails_if_a_rank_is_cut_wrongly(cli, saved, monkeypatch):
    right = turnout._weights.sharding.channel_range
    monkeypatch.setattr(turnout._weights.sharding, "channel_range", lambda size, tp: right(size, (0, tp[1])))
    assert cli("check", saved("mixtral")[0], "--tp", 2)[0] == 1


def test_explain(cli, talker):
    status, out, _ = cli("explain", talker, "--tokens", 8, "--device", "cpu", "--tp", 2)
    assert status == 0
    assert f"{talker}: mixtral, layer 0, rank 0 of TP 2" in out
    assert str(turnout.load_layer(talker, 0, tp=(0, 2)).explain(8)) in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("check", "./[/absent]"), "'./[/absent]' is not a folder"),
        (("check", ""), "checkpoint is ''"),
        (("check", "MODEL", "--revision", "v2"), "revision is 'v2'"),
        (("check", "MODEL", "--layer", 7), "layer 7 does not exist"),
        (("check", "MODEL", "--device", "cuda:99"), "device is 'cuda:99'"),
        (("explain", "MODEL", "--kernel", "[/none]"), "[/none]"),
        (("generate", "MODEL", " "), "PROMPT is empty"),
        (("generate", "MODEL", "caf\udce9"), "not valid UTF-8"),
        (("generate", "MODEL", "[/w5] " * 16), "PROMPT has 16 tokens"),
        (("generate", "MODEL", "x", "--temperature", "inf"), "--temperature is inf"),
        (("generate", "MUTE", "x"), "has no tokenizer"),
        (("quantize", "MODEL", "MODEL"), "exists; expected a new or empty folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(cli, saved, talker, arguments, words):
    folders = {"MODEL": talker, "MUTE": saved("olmoe")[0]}
    status, out, err = cli(*(folders.get(argument, argument) for argument in arguments))
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert words in err


def test_quantize_then_check_and_generate(cli, talker, tmp_path):
    output = tmp_path / "[/small]".replace("/", "")
    status, out, _ = cli("quantize", talker, output, "--format", "fp8")
    assert status == 0
    assert str(output) in out
    assert "activations" in cli("explain", output)[1]
    assert cli("check", output, "--tp", 3, "--input-precision", "fp8")[0] == 0
    assert len(cli("generate", output, "[/w5]", "-n", 3)[1].split()) == 3


def test_quantize_says_when_transformers_cannot_read_the_result(cli, saved, tmp_path):
    status, _, err = cli("quantize", saved("granitemoe")[0], tmp_path)
    assert status == 0
    assert "transformers cannot read quantised granitemoe experts" in err


def test_explain_a_named_shape(cli):
    status, out, _ = cli("explain", "gpt-oss-120b", "--tp", 8, "--tokens", 32, "--device", "cpu")
    assert status == 0
    assert "top-4 of 128 experts, hidden 2880, intermediate 384" in out


def test_explain_applies_its_options_to_a_named_shape(cli):
    def plan(*arguments):
        status, out, _ = cli("explain", *arguments, "--device", "h100")
        assert status == 0
        return out

    as_named, native = plan("deepseek-v3-tp8"), plan("deepseek-v3-tp8", "--input-precision", "native")
    assert as_named == plan("deepseek-v3-tp8", "--input-precision", "fp8") != native
    assert re.search(r"kernel: +decode", plan("qwen3-30b", "--dtype", "fp16"))


def test_a_shapes_name_means_the_shape_even_beside_such_a_folder(cli, saved, tmp_path, monkeypatch):
    edited(saved("mixtral")[0], tmp_path / "granite-1b")
    monkeypatch.chdir(tmp_path)
    assert "a named shape" in cli("explain", "granite-1b")[1]
    assert "mixtral, layer 0" in cli("explain", "./granite-1b")[1]


def test_check_takes_a_list_of_batch_sizes(cli, saved):
    status, out, _ = cli("check", saved("mixtral")[0], "--layer", 0, "-t", "2,5", "--tokens", 3)
    assert (status, re.findall(r"T=(\d+)", out)) == (0, ["2", "5", "3"])


def test_version(cli):
    assert cli("--version")[:2] == (0, f"turnout {importlib.metadata.version('turnout')}\n")


def test_an_empty_api_key_is_refused(cli, monkeypatch):
    status, _, errors = cli("serve", "any/model", "--api-key", "")
    assert (status, "--api-key or TURNOUT_API_KEY is empty" in errors) == (2, True)
    monkeypatch.setenv("TURNOUT_API_KEY", "")
    assert cli("serve", "any/model") == (status, "", errors)


@pytest.mark.parametrize("missing", ["transformers", "fastapi"])
def test_serve_says_what_to_install(missing):
    script = f"import sys; sys.modules[{missing!r}] = None; from turnout.cli import main; main()"
    arguments = "serve", "any/model", "--port", "0", "--device", "cpu"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    assert f"Serving needs {missing}: pip install 'turnout[serve]'." in result.stderr


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"type": "yarn", "factor": 4.0}, 320),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}, 80),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 80),
        ({"rope_type": "linear", "factor": 2.0}, 160),
        (None, 80),
    ],
    ids=str,
)
def test_rope_scaling_extends_the_context(saved, cli, tmp_path, rope, context):
    config = {"max_position_embeddings": 80} | ({"rope_scaling": rope} if rope else {})
    folder = with_tokenizer(edited(saved("qwen3_moe")[0], tmp_path, config))
    status, _, errors = cli("generate", folder, "[/w2] " * context, "--device", "cpu")
    assert (status, f"context of {context}." in errors) == (2, True)
    assert cli("generate", folder, "[/w2] " * (context - 2), "--device", "cpu")[0] == 0
