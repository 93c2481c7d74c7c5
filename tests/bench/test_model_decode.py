"""`turnout bench --model`, on a tiny gpt-oss."""

import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

from turnout.bench import model_decode, random_model
from turnout.cli import app

TINY = {
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


@pytest.fixture
def run(monkeypatch, made_up_ceilings, tmp_path):
    monkeypatch.setitem(random_model.MODELS, "tiny", TINY)

    def invoke(*arguments, device="cpu"):
        path = tmp_path / "bench.json"
        result = CliRunner().invoke(app, ["bench", "--device", device, "--json", str(path), *arguments])
        return result, json.loads(path.read_text()) if path.exists() else None

    return invoke


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reports_speed_floor_and_stock(run, device):
    result, document = run("--model", "tiny", "-t", "1,3", device=device)
    assert result.exit_code == 0, result.exception
    assert "expanded to bf16" in result.output
    one, three = document["models"][0]["results"]
    expert = 3 * 128 * 128 * 17 / 32 + 2 * 3 * 128
    attention = 2 * ((512 + 2 * 128) * 129 + 128 * 513 + 8)
    layer = 4 * expert + attention + 2 * (8 * 129 + 2 * 128)
    cache = (1024 + 128) * 2 * 128 * 2
    assert one["experts_touched"] == 4
    assert one["bytes_read"] == 2 * layer + 2 * (96 + 1) * 128 + cache
    assert one["floor_microseconds"] == pytest.approx(one["bytes_read"] / 1e3)
    assert 4 < three["experts_touched"] <= 8
    assert three["tokens_per_second"] == pytest.approx(3e6 / three["microseconds"])
    assert all(0 < each["stock"]["difference"] < 0.03 for each in (one, three))
    assert all(each["stock"]["agreement"] > 0.9 for each in (one, three))


def test_logits_unlike_stocks_fail(run, monkeypatch):
    step = model_decode._Decode.step
    monkeypatch.setattr(model_decode._Decode, "step", lambda self, number: step(self, number).roll(1, -1))
    result, _ = run("--model", "tiny", "-t", "1")
    assert (result.exit_code, "FAILED" in result.output) == (1, True)


def test_the_full_sizes_are_those_of_the_published_models():
    def billions(name):
        tensors = random_model.stored_tensors(transformers.GptOssConfig(**random_model.MODELS[name]))
        weights = (
            torch.Size(shape).numel() * (2 if name.endswith("blocks") else not name.endswith("scales"))
            for name, (_, shape) in tensors.items()
        )
        return round(sum(weights) / 1e9, 2)

    assert (billions("gpt-oss-120b"), billions("gpt-oss-20b")) == (116.83, 20.91)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "gpt-2"], "--model is 'gpt-2'; expected one of gpt-oss-120b"),
        (["--model", "tiny", "qwen3-30b"], "LAYER was given with --model"),
        (["--model", "tiny", "--dtype", "fp16"], "--dtype was given with --model"),
        (["--model", "gpt-oss-120b", "-t", "65536"], "GB free on cpu"),
    ],
)
def test_refusals(run, arguments, words):
    result, document = run(*arguments)
    assert words in str(result.exception)
    assert document is None
