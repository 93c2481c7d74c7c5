"""`turnout bench-vllm` without vLLM. engines/test_vllm_bench.py runs it on the engine."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import turnout
from turnout.bench.engine import launch, method, models, weights
from turnout.bench.engine.results import Comparison, Layers, Run, Workload
from turnout.cli import app

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")

# Stands in for the worker. Turnout is 1.25 times as fast as stock in all but start-up.
WORKER = """
import json, os, sys, time
folder = sys.argv[1]
job = json.load(open(folder + "/job.json"))
run, words = job["run"], job["arguments"]
speed = 1.25 if run["turnout"] else 1
seen = {"arguments": words, "environment": dict(os.environ), "name": run["arguments"]}
open(os.environ["SEEN"], "a").write(json.dumps(seen) + "\\n")
figures = [("Batch 1", "tokens/s", 200 * speed), ("Prefill 8k", "ms", 100 / speed), ("Start-up", "s", 60)]
run |= {"versions": {"vllm": "0.36.0", "torch": "2"}, "device": "H100", "card": os.environ.get("CARD", "a")}
run |= {"tokens": [[7 if "--wrong" in words else 1, 2]], "logprobs": [[-1, -2]]}
broken = "--crash" in words or "--hang" in words
run["figures"] = [dict(zip(("name", "unit", "value"), each)) for each in figures[: 1 if broken else 3]]
run["error"] = run["error"] if broken else None
json.dump(run, open(folder + "/result.json", "w"))
print(*(f"line {number}" for number in range(100)), sep="\\n")
time.sleep(60 * ("--hang" in words))
sys.exit(3 * broken)
"""


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Returns the command's result, its JSON's runs by name, and what each process was given."""
    monkeypatch.setattr(launch, "_WORKER", ("-c", WORKER))
    monkeypatch.setattr(launch, "check_installed", lambda engine: None)
    monkeypatch.setattr(
        launch, "_SGLANG_WORKER", ("-c", WORKER.replace('"vllm": "0.36.0"', '"sglang": "1.0.1"'))
    )
    path, seen = tmp_path / "run.json", tmp_path / "seen"
    monkeypatch.setenv("SEEN", str(seen))

    def invoke(*arguments, model="qwen3-30b", engine="vllm"):
        seen.write_text("")
        result = CliRunner().invoke(app, [f"bench-{engine}", model, "--json", str(path), *arguments])
        runs = json.loads(path.read_text())["engines"][-1]["runs"] if path.exists() else []
        return (
            result,
            {run["name"]: run for run in runs},
            list(map(json.loads, seen.read_text().splitlines())),
        )

    return invoke


@pytest.mark.parametrize("name", [name for name in models.MODELS if "deepseek-v4" not in name])
def test_the_tensors_are_those_of_transformers_model(name):
    config = models.config_of(name, 2, 4096)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**plain))
    expected = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    entries = [each for each in weights.entries(config) if not each.kind.endswith("_scale")]
    assert {each.name: each.shape for each in entries if ".experts." not in each.name} == {
        key: shape for key, shape in expected.items() if ".experts." not in key
    }
    # transformers stacks the experts, and MXFP4 has two values in a byte.
    values = sum(math.prod(each.shape) * (1 + (each.kind == "mxfp4")) for each in entries)
    assert values == sum(map(math.prod, expected.values()))


def test_deepseek_v4_has_the_shapes_of_transformers_model():
    """Its published names are not transformers'. The engine's own test loads them."""
    config = models.config_of("deepseek-v4-flash-part", 4, 4096)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**plain))
    expected = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    entries = [each for each in weights.entries(config) if not each.kind.endswith("_scale")]
    assert sorted(each.shape for each in entries if ".experts." not in each.name) == sorted(
        shape for key, shape in expected.items() if ".experts." not in key
    )
    values = sum(math.prod(each.shape) * (1 + (each.kind == "mxfp4")) for each in entries)
    assert values == sum(map(math.prod, expected.values()))


@pytest.mark.parametrize(
    ("name", "billions"),
    [("gpt-oss-120b", 116.8), ("gpt-oss-20b", 20.9), ("qwen3-30b", 30.5), ("deepseek-v2-lite", 15.7)],
)
def test_whole_models_have_their_published_sizes(name, billions):
    entries = [each for each in weights.entries(models.MODELS[name]) if each.kind != "mxfp4_scale"]
    values = sum(math.prod(each.shape) * (1 + (each.kind == "mxfp4")) for each in entries)
    assert round(values / 1e9, 1) == billions


def test_fp8_weights_repeat_and_have_the_size_of_the_others():
    small = {"vocab_size": 64, "hidden_size": 256, "q_lora_rank": 128, "n_routed_experts": 2}
    config = models.config_of("glm-5-tp8", 2, 256) | small
    first, second = (dict(weights.draw(config, CPU)) for _ in range(2))
    assert all(torch.equal(first[name].float(), second[name].float()) for name in first)
    one, other = (f"model.layers.1.mlp.experts.{expert}.up_proj.weight" for expert in (0, 1))
    assert not torch.equal(first[one].float(), first[other].float())
    values = turnout.Weight.fp8(first[one][None], first[f"{one}_scale_inv"][None], (128, 128)).dequantize()
    assert 0.015 < values.float().std() < 0.025


class Engine:
    """Takes 1 ms for each prompt token, and 10 ms for each later step."""

    now = 0.0

    def generate(self, prompts, new, greedy):
        self.now += 1e-3 * sum(map(len, prompts)) + 1e-2 * (new - 1)
        return [(list(range(new)), [-1.0] * new * greedy) for _ in prompts]


def test_the_figures_are_as_the_guide_defines_them():
    engine, run = Engine(), Run(turnout=False)
    timed = method.Method(engine.generate, 5000, Workload([1, 32], [8192, 100], 1024, 1024), run)
    timed.clock = lambda: engine.now
    timed.check()
    assert list(map(len, run.logprobs)) == [8] * 32 + [1, 1]
    assert {each.name: each.value for each in timed.figures()} == pytest.approx(
        {"Batch 1": 100, "32 at once": 32768 / (32.768 + 10.23), "Prefill 8k": 8192, "Prefill 100": 100}
    )


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (([3] * 8, [-1.0] * 8), "1 of them distinct"),
        (([1, 2], []), "has 2 tokens"),
        (([1], [math.nan]), "nan"),
    ],
)
def test_an_answer_that_is_not_sane_is_refused(answer, message):
    timed = method.Method(lambda *_: [answer], 5000, Workload([2], [], 16, 8), Run(turnout=False))
    with pytest.raises(RuntimeError, match=message):
        timed.check() or list(timed.figures())


@pytest.mark.parametrize("is_turnout", [False, True])
@pytest.mark.parametrize("has_layers", [False, True])
@pytest.mark.parametrize("has_calls", [False, True])
def test_turnout_must_run_in_its_configuration_alone(is_turnout, has_layers, has_calls):
    run = Run(
        is_turnout, layers=[Layers("moe", "X", has_layers, ["a"])], calls={"moe": 2} if has_calls else {}
    )
    if is_turnout == has_layers == has_calls:
        run.check_dispatch()
    else:
        with pytest.raises(RuntimeError, match="layers on Turnout"):
            run.check_dispatch()


def test_answers_are_compared_up_to_their_first_difference():
    stock = Run(False, tokens=[[1, 2, 3], [4, 5, 6]], logprobs=[[-1, -1, -1], [-1, -1, -1]])
    ours = Run(True, tokens=[[1, 2, 3], [4, 9, 6]], logprobs=[[-1.1, -0.9, -1], [-1.2, -5, -5]])
    agreement = Comparison("m", 2, True, Workload([], [], 1, 8), "", [stock, ours]).agreement(ours)
    assert (agreement.positions, agreement.same_tokens) == (5, 0.8)
    assert agreement.mean_difference == pytest.approx(0.1)


def test_each_configuration_gets_its_own_process_caches_and_arguments(bench, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "turnout,other")
    result, runs, seen = bench("--engine-args", "--max-num-seqs 4", "--stock", "A='b c' --moe-backend x")
    assert result.exit_code == 0
    assert "250.0 (1.25x)" in result.stdout
    speeds = {"Batch 1": 1.25, "Prefill 8k": 1.25, "Start-up": 1}
    assert runs["turnout"]["speed_over_stock"] == pytest.approx(speeds)
    assert [each["environment"]["VLLM_PLUGINS"] for each in seen] == ["other,turnout", "other", "other"]
    assert [each["environment"].get("A") for each in seen] == [None, None, "b c"]
    assert len({each["environment"]["VLLM_CACHE_ROOT"] for each in seen}) == 3
    assert seen[2]["arguments"][-4:] == ["--max-num-seqs", "4", "--moe-backend", "x"]


def test_sglang_gets_its_own_switch_and_arguments_and_shares_a_file(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("SGLANG_PLUGINS", "turnout,other")
    bench()
    result, runs, seen = bench("--resume", "--batch=1,32", engine="sglang")
    assert "SGLang 1.0.1 on H100" in result.stdout
    assert runs["turnout"]["speed_over_stock"]["Batch 1"] == 1.25
    assert [each["environment"]["SGLANG_PLUGINS"] for each in seen] == ["other,turnout", "other"]
    assert len({each["environment"]["SGLANG_CACHE_DIR"] for each in seen}) == 2
    assert "--max-running-requests=32" in seen[0]["arguments"]
    engines = json.loads((tmp_path / "run.json").read_text())["engines"]
    assert [each["engine"] for each in engines] == ["vllm", "sglang"]
    assert bench("--resume", engine="sglang")[2] == []


def test_failures_are_reported_and_the_others_go_on(bench, tmp_path):
    extras = "--stock=--crash", "--stock=--hang", "--turnout=--wrong"
    result, runs, _ = bench(*extras, "--timeout=2", f"--logs={tmp_path / 'logs'}")
    assert result.exit_code == 1
    assert "line 99" in result.stderr
    assert result.stdout.count("FAILED") == 3
    assert runs["stock --crash"]["error"] == "Its process ended with status 3."
    assert "--timeout" in runs["stock --hang"]["error"]
    assert runs["stock --hang"]["speed_over_stock"] == {"Batch 1": 1}
    assert [name for name, run in runs.items() if not run["agrees"]] == ["turnout --wrong"]
    assert len(list((tmp_path / "logs").iterdir())) == 5


def test_an_interrupted_run_is_kept_and_resumed(bench, monkeypatch):
    real = subprocess.run

    def interrupt_stock(command, env, **options):
        if "turnout" not in env["VLLM_PLUGINS"]:
            raise KeyboardInterrupt
        return real(command, env=env, **options)

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", interrupt_stock)
        _, runs, _ = bench()
    assert [run["error"] for run in runs.values()] == [None, "It was interrupted."]
    result, runs, seen = bench("--resume")
    assert (result.exit_code, len(seen), runs["turnout"]["speed_over_stock"]["Batch 1"]) == (0, 1, 1.25)
    monkeypatch.setenv("CARD", "b")
    result, runs, seen = bench("--resume", "--only=turnout")
    assert (len(seen), len(runs)) == (1, 2)
    assert "different cards" in result.stdout
    assert len(bench("--resume", "--batch=4")[2]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt-5"], "MODEL is 'gpt-5'; expected one of gpt-oss-120b"),
        (["--batch=1,0"], "--batch is '1,0'"),
        (["--prefill=8k"], "--prefill is '8k'"),
        (["--stock=marlin"], "--stock is 'marlin'; expected the engine's options"),
        (["--engine-args=--a 'b"], "No closing quotation"),
        (["--only=ours"], "expected one of 'turnout', 'stock'"),
        (
            ["--resume", f"--json={Path(__file__).with_name('fixtures')}/bench-v1.json"],
            "expected a file from",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_starts(bench, arguments, message):
    result, _, seen = bench(*arguments)
    assert message in str(result.exception)
    assert seen == []


def test_the_command_line_loads_without_vllm_or_torch():
    code = "import sys, turnout.cli; sys.exit(bool({'vllm', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_stored_runs_become_the_tables_and_the_plot(bench, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))
    bench("--stock=--crash", "--stock=--other")
    bench("--resume", model="glm-5-tp8")
    runs = [tables["read"](tmp_path / "run.json")]
    headline, whole = tables["engine_headline"](runs), tables["engine_table"](runs)
    assert "| `qwen3-30b` | **1.25x** | **1.25x** |\n| `glm-5-tp8`, 20 layers | **1.25x**" in headline
    assert "|  | `turnout` | 250 (1.25x) | 80 (1.25x) | 60 (1.00x) | 100% |" in whole
    assert "--other" in whole
    assert "--crash" not in whole
    tables["engine_runs"].draw(tmp_path / "plot.svg", runs)
    assert "1.25x" in (tmp_path / "plot.svg").read_text()
    for arguments, message in (
        (["--only=turnout"], "lacks a finished run"),
        (["--turnout=--wrong"], "wrong output"),
        (["--stock=CARD=b"], "across cards"),
    ):
        bench(*arguments)
        with pytest.raises(SystemExit, match=message):
            tables["read"](tmp_path / "run.json")
