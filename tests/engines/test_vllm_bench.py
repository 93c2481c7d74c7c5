"""`turnout bench-vllm` on the real engine, with a small model."""

import json

import torch
import transformers
from typer.testing import CliRunner

from turnout.bench.engine import method, models, weights
from turnout.bench.engine.results import Run, Workload
from turnout.cli import app

SMALL = {"vocab_size": 512, "hidden_size": 256, "moe_intermediate_size": 1024, "num_experts": 8}
SMALL |= {"num_experts_per_tok": 2, "num_attention_heads": 32, "num_key_value_heads": 4}
CPU_ARGUMENTS = """--enforce-eager --attention-backend CUSTOM -cc '{"custom_ops": ["none"]}'"""


def oracle(config, device, folder):
    """transformers, in fp32, on the same tensors as a checkpoint."""
    from safetensors.torch import save_file

    (folder / "config.json").write_text(json.dumps(config))
    save_file(dict(weights.draw(config, torch.device(device))), folder / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_it_times_the_model_that_it_drew(platform, monkeypatch, tmp_path):
    """PyPI's vLLM has no kernels of its own for a CPU, so stock runs only on a GPU."""
    monkeypatch.setitem(models.MODELS, "small", models.MODELS["qwen3-30b"] | SMALL)
    engine = "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 16777216 --max-num-batched-tokens 128"
    arguments = ["small", "--layers=2", "--batch=1,4", "--prefill=200", "--input-len=16", "--output-len=16"]
    arguments += [f"--json={tmp_path / 'run.json'}", f"--logs={tmp_path}"]
    arguments += [f"--engine-args={engine} {CPU_ARGUMENTS if platform == 'cpu' else '--enforce-eager'}"]
    result = CliRunner().invoke(app, ["bench-vllm", *arguments, *["--only=turnout"] * (platform == "cpu")])
    assert result.exit_code == 0, result.output
    runs = json.loads((tmp_path / "run.json").read_text())["engines"][0]["runs"]
    assert [run["name"] for run in runs] == ["turnout", "stock"][: 1 if platform == "cpu" else 2]
    assert [each["name"] for each in runs[0]["figures"]] == [
        "Batch 1",
        "4 at once",
        "Prefill 200",
        "Start-up",
    ]
    assert all(each["value"] > 0 for each in runs[0]["figures"])
    assert {each["kind"]: len(each["names"]) for each in runs[0]["layers"] if each["turnout"]} == {
        "attention": 2,
        "moe": 2,
    }

    prompts = []
    workload = Workload([], [200], 16, 16)
    method.Method(lambda asked, *_: prompts.extend(asked) or [], 512, workload, Run(turnout=False)).check()
    model = oracle(models.config_of("small", 2, 256), platform, tmp_path)
    for run in runs:
        errors = []
        for prompt, tokens, logprobs in zip(prompts, run["tokens"], run["logprobs"], strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            errors.append(logits.log_softmax(1)[range(len(tokens)), tokens] - torch.tensor(logprobs))
        # With other weights, the likeliest tokens would be about 1 less likely.
        assert torch.cat(errors).abs().max() < 0.03
