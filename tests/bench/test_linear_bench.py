"""`turnout bench linear`: its matrices, its floors, its table, and that it notices a wrong output."""

import json
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import turnout
from turnout.bench import linear_workload
from turnout.bench.engine.models import MODELS
from turnout.bench.linear_workload import MATRICES, Matrix, matrices_named
from turnout.cli import app, options

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TINY = {"linear-tiny-qkv": Matrix(136, 128), "linear-tiny-out": Matrix(128, 256, "fp8")}


@pytest.fixture
def run(monkeypatch, made_up_ceilings, tmp_path):
    monkeypatch.setattr(linear_workload, "MATRICES", TINY)

    def invoke(*arguments, device="cpu"):
        path = tmp_path / "bench.json"
        result = CliRunner().invoke(app, ["bench", "--device", device, "--json", str(path), *arguments])
        return result, json.loads(path.read_text()) if path.exists() else None

    return invoke


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reports_time_floor_error_and_peer(run, device, tmp_path, monkeypatch):
    result, document = run("linear", "-t", "1,20", "--plot", str(tmp_path / "times.svg"), device=device)
    assert result.exit_code == 0, (result.exception, result.stdout)
    rows = document["linear"]
    assert [(row["name"], row["tokens"]) for row in rows] == [(name, t) for name in TINY for t in (1, 20)]
    for row in rows:
        assert 1e-4 < row["error"] <= row["tolerance"] == 6e-3
        assert 1e-4 < row["peers"][0]["error"] < 6e-3
    assert rows[0]["floor_microseconds"] == pytest.approx(136 * 128 * 2 / 1e3)
    assert (rows[2]["weight_bytes"], rows[2]["peers"][0]["weight_bytes"]) == (128 * 256 + 8, 128 * 256 * 2)
    assert "tiny-out" in result.stdout
    assert "linear-tiny-out" in (tmp_path / "times.svg").read_text()

    monkeypatch.syspath_prepend(BENCHMARKS)
    tables = runpy.run_path(str(BENCHMARKS / "tables.py"))
    tables["BLOCKS"]["linear"][0][:] = [tmp_path / "bench.json"]
    time = tables["time"](rows[2]["microseconds"])
    assert f"| `linear-tiny-out` | 128 x 256, fp8 | **{time}** (" in tables["block"]("linear")


@pytest.mark.parametrize("format", options.FORMATS)
def test_any_size_in_any_format(run, format):
    result, document = run("linear-9x96", "-t", "2", "--format", format, "--no-peers", "--dtype", "fp16")
    assert result.exit_code == 0, (result.exception, result.stdout)
    (row,) = document["linear"]
    assert (row["matrix"], row["peers"]) == ({"rows": 9, "columns": 96, "format": format}, [])


def test_calls_rotate_through_copies_that_the_cache_cannot_hold(run, monkeypatch):
    real, addresses = turnout.linear, []

    def noted(x, weight, **options):
        assert options["batch_invariant"]
        addresses.append(weight.values.data_ptr())
        return real(x, weight, **options)

    monkeypatch.setattr(turnout, "linear", noted)
    _, document = run("linear-2x32", "-t", "1,2,3", "--batch-invariant")
    assert document["linear"][0]["copies"] == len(set(addresses)) == 17
    assert addresses[17:] == addresses[:-17]


@pytest.mark.parametrize("spoil", [lambda real, x, out: real(x.roll(1, 0), out), lambda real, x, out: out])
def test_a_wrong_output_fails_the_run(run, monkeypatch, spoil):
    real = turnout.linear
    monkeypatch.setattr(
        turnout, "linear", lambda x, weight, out, **_: spoil(lambda x, out: real(x, weight, out=out), x, out)
    )
    result, _ = run("linear-tiny-qkv", "-t", "2")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("linear-8x40", "expected linear-NxK with N from 1 to 262144, and K a multiple of 32"),
        ("linear-0x32", "expected linear-NxK"),
        ("linear-262144x131072 --format fp8", "GB more memory"),
        ("linear-tin", "expected a folder, a Hub id, or one of"),
        ("linear --routing zipf", "--routing is for MoE layers"),
        ("linear --input-precision fp8", "--input-precision is for MoE layers"),
        ("linear --kernel fastest", "fastest"),
    ],
)
def test_bad_arguments(run, arguments, message):
    result, document = run(*arguments.split())
    assert message in str(result.exception)
    assert document is None


@pytest.mark.parametrize("model", [name for name in MODELS if "deepseek-v4" not in name])
def test_the_matrices_are_those_of_the_engine_benchmarks_models(model):
    config, prefix = MODELS[model], "linear-gpt-oss" if "gpt-oss" in model else f"linear-{model}"
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    expected = {"out": (hidden, heads * config.get("v_head_dim", config.get("head_dim")))}
    expected["head"] = config["vocab_size"], hidden
    if "kv_lora_rank" in config:
        rope, rank = config["qk_rope_head_dim"], config["q_lora_rank"]
        queries = heads * (config["qk_nope_head_dim"] + rope)
        expected["qkv"] = (rank or queries) + config["kv_lora_rank"] + rope, hidden
        expected |= {"q": (queries, rank)} if rank else {}
    else:
        expected["qkv"] = (heads + 2 * config["num_key_value_heads"]) * config["head_dim"], hidden
    for name, sizes in expected.items():
        matrix = MATRICES[f"{prefix}-{name}"]
        assert (matrix.rows, matrix.columns) == sizes, name


def test_a_name_chooses_by_whole_words():
    assert list(matrices_named("linear-glm-5-tp8-q")) == ["linear-glm-5-tp8-q"]
    assert len(matrices_named("linear-20mb")) == 5
    assert matrices_named("linear") == MATRICES
