"""Unmodified clients against `turnout serve` with a pretrained model. `make test-slow` installs them."""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from models.recording import MODEL

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
VLLM = os.environ.get("TURNOUT_VLLM", ROOT / ".venv/vllm/bin/vllm")
LOCAL = {"no_proxy": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "name": "get_weather",
    "description": "Gets the current weather in a city.",
    "parameters": PARAMETERS,
}


@pytest.fixture(scope="module")
def address():
    command = [sys.executable, "-m", "turnout", "serve", MODEL, "--port", "0", "--cache-tokens", "4096"]
    # In bf16, rounding alone moves the log-likelihood of an unlikely answer by up to 1.
    with subprocess.Popen([*command, "--dtype", "fp16"], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith(("Serving", "error")))
            assert line.startswith("Serving"), line
            yield re.search(r"(http://\S+)/v1", line)[1]
        finally:
            process.terminate()


def run(*command):
    subprocess.run(list(map(str, command)), check=True, cwd=ROOT, env=os.environ | LOCAL)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_openai_client_streams_a_tool_call_and_sends_its_result_back(address, choice, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    completions = openai.OpenAI(base_url=f"{address}/v1", api_key="-").chat.completions
    messages = [{"role": "user", "content": "What is the weather in Boston right now?"}]
    options = {"model": MODEL, "tools": [{"type": "function", "function": WEATHER}], "max_tokens": 60}
    stream = completions.create(messages=messages, tool_choice=choice, stream=True, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in stream:
        state.handle_chunk(chunk)
    [answer] = state.get_final_completion().choices
    assert answer.finish_reason == "tool_calls", answer
    [call] = answer.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})
    messages += [answer.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    assert "17" in completions.create(messages=messages, **options).choices[0].message.content


def test_vllms_benchmark_counts_the_tokens(address, tmp_path):
    sizes = "--random-input-len", 32, "--random-output-len", 8, "--num-prompts", 6
    result = "--save-result", "--result-filename", tmp_path / "result.json"
    run(
        VLLM,
        "bench",
        "serve",
        "--base-url",
        address,
        "--model",
        MODEL,
        "--dataset-name",
        "random",
        *sizes,
        *result,
    )
    found = json.loads((tmp_path / "result.json").read_text())
    assert [found[key] for key in ("completed", "total_input_tokens", "total_output_tokens")] == [
        6,
        6 * 32,
        6 * 8,
    ]


def test_lm_eval_agrees_with_its_own_back_end(address, tmp_path):
    def evaluate(kind, arguments):
        options = (
            "--tasks",
            "capitals,capital_choice",
            "--include_path",
            "examples/lm_eval",
            "--batch_size",
            4,
        )
        model = "--model", kind, "--model_args", arguments, "--device", "cpu"
        run(sys.executable, "-m", "lm_eval", *model, *options, "--log_samples", "-o", tmp_path / kind)
        [summary] = (tmp_path / kind).rglob("results_*.json")
        scores = json.loads(summary.read_text())["results"]
        samples = [
            [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]
            for task in ("capitals", "capital_choice")
            for path in summary.parent.glob(f"samples_{task}_*.jsonl")
        ]
        likelihoods = [float(score) for choices in samples[1] for score, _ in choices]
        return (
            scores["capitals"]["exact_match,none"],
            scores["capital_choice"]["acc,none"],
            samples[0],
            likelihoods,
        )

    *ours, likelihoods = evaluate("local-completions", f"model={MODEL},base_url={address}/v1/completions")
    *theirs, expected = evaluate("hf", f"pretrained={MODEL},dtype=float32")
    errors = [abs(a - b) for a, b in zip(likelihoods, expected, strict=True)]
    print(f"{ours}; log-likelihoods differ by {statistics.median(errors):.3f}, at most {max(errors):.3f}")
    assert ours == theirs
    assert min(ours[:2]) > 0.5
    assert likelihoods == pytest.approx(expected, rel=0.03, abs=0.05)
    assert statistics.median(errors) < 0.02
