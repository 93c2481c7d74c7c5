"""SGLang's server and `turnout bench-sglang`, on a GPU. PyPI's SGLang has no kernels for a CPU."""

import contextlib
import json
import random
import sys

import pytest
import torch
from typer.testing import CliRunner

from engines.serving import running
from engines.test_vllm_bench import SMALL, assert_answers_are_the_drawn_models
from engines.test_vllm_moe import GptOss
from turnout.bench.engine import models
from turnout.cli import app

pytestmark = pytest.mark.gpu

# A small share of the GPU, and the kernels that compile soonest.
FLAGS = (
    "--max-total-tokens 4096 --mem-fraction-static 0.9 --attention-backend triton --sampling-backend pytorch"
)
FLAGS += " --cuda-graph-bs-decode 1 8 --cuda-graph-bs-prefill 64 512 --chunked-prefill-size 512"


@contextlib.contextmanager
def served(folder, log, plugins):
    """Starts the server on a free port. Yields a function that waits for it, and posts to /generate."""
    import requests

    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder, *FLAGS.split()]
    command += ["--skip-tokenizer-init", "--context-length", "512", "--max-running-requests", "8"]
    command += ["--disable-radix-cache", "--disable-hybrid-swa-memory"]
    variables = {"SGLANG_PLUGINS": plugins, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{log}.ranks"}
    with running(command, log, variables, "The server is fired up", 900) as url:

        def generate(**request):
            answer = requests.post(f"{url()}/generate", json=request, timeout=600)
            answer.raise_for_status()
            return answer.json()

        yield generate


def scored(generate, prompts, new):
    """The log-probabilities of the prompts' tokens, a greedy answer's tokens, and their log-probabilities."""
    greedy = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
    answers = generate(input_ids=prompts, sampling_params=greedy, return_logprob=True, logprob_start_len=0)

    def column(key, start):
        return torch.tensor([[row[0] for row in each["meta_info"][key][start:]] for each in answers])

    tokens = torch.tensor([each["output_ids"] for each in answers])
    return column("input_token_logprobs", 1), tokens, column("output_token_logprobs", 0)


@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_the_server_agrees_with_stock(sglang, saved, tmp_path, format):
    """These models' experts outweigh their embeddings, so wrong ones would change every figure."""
    if format == "dense":
        folder, _ = saved("qwen3_moe", attentive=True, hidden_size=256, head_dim=128, mlp_only_layers=None)
    else:
        folder = GptOss(saved, tmp_path, 2880).folders["mxfp4"]
    draw = random.Random(0)
    prompts = [draw.choices(range(64), k=48) for _ in range(8)]
    with (
        served(folder, tmp_path / "turnout.log", "turnout") as turnout,
        served(folder, tmp_path / "stock.log", "") as stock,
    ):
        (our_prefill, our_tokens, our_decode), (prefill, tokens, decode) = (
            scored(each, prompts, 16) for each in (turnout, stock)
        )
    for name in ("turnout", "stock"):
        log = (tmp_path / f"{name}.log").read_text()
        assert (f"Turnout runs the {format} experts" in log) == (name == "turnout")
    same_context = (our_tokens == tokens).cumprod(1).bool()
    differences = (our_prefill - prefill).abs(), (our_decode - decode).abs()[same_context]
    print(
        f"{format}: log-probabilities of deviation {prefill.std():.3f} differ from stock's by",
        *(f"{each.mean():.4f} (median {each.median():.4f}) over {each.numel()}" for each in differences),
    )
    assert same_context.sum() >= 32
    # A near tie in a router moves a few tokens much further.
    assert all(each.median() < 0.03 * prefill.std() for each in differences)


def test_the_command_times_the_model_that_it_drew(sglang, monkeypatch, tmp_path):
    monkeypatch.setitem(models.MODELS, "small", models.MODELS["qwen3-30b"] | SMALL)
    arguments = ["small", "--layers=2", "--batch=1,8", "--prefill=200", "--input-len=16", "--output-len=16"]
    arguments += [f"--json={tmp_path / 'run.json'}", f"--logs={tmp_path}", f"--engine-args={FLAGS}"]
    result = CliRunner().invoke(app, ["bench-sglang", *arguments])
    assert result.exit_code == 0, result.output
    runs = json.loads((tmp_path / "run.json").read_text())["engines"][0]["runs"]
    assert [run["name"] for run in runs] == ["turnout", "stock"]
    for run in runs:
        assert [each["name"] for each in run["figures"]] == [
            "Batch 1",
            "8 at once",
            "Prefill 200",
            "Start-up",
        ]
        assert [(len(each["names"]), each["turnout"]) for each in run["layers"]] == [(2, run["turnout"])]
    assert_answers_are_the_drawn_models(runs, "cuda", tmp_path)
