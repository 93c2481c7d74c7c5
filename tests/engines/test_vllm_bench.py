"""`turnout bench-vllm` on the real engine, with a small model."""

import json
from unittest import mock

import pytest
import torch
import transformers
from typer.testing import CliRunner

from engines.ranks import one_process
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


def assert_answers_are_the_drawn_models(runs, device, folder):
    prompts = []
    workload = Workload([], [200], 16, 16)
    method.Method(lambda asked, *_: prompts.extend(asked) or [], 512, workload, Run(turnout=False)).check()
    model = oracle(models.config_of("small", 2, 256), device, folder)
    for run in runs:
        errors = []
        for prompt, tokens, logprobs in zip(prompts, run["tokens"], run["logprobs"], strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            errors.append(logits.log_softmax(1)[range(len(tokens)), tokens] - torch.tensor(logprobs))
        # With other weights, the likeliest tokens would be about 1 less likely.
        assert torch.cat(errors).abs().max() < 0.03


@pytest.mark.slow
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
    assert_answers_are_the_drawn_models(runs, platform, tmp_path)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "deepseek-v2-lite", "deepseek-v3-tp8", "glm-5-tp8"])
def test_the_drawn_tensors_fill_every_parameter(platform, monkeypatch, tmp_path, name):
    from vllm import EngineArgs, ModelRegistry
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    experts = "num_local_experts" if name.startswith("gpt-oss") else "n_routed_experts"
    config = models.config_of(name, 2, 256) | {"vocab_size": 64, experts: 16}
    options = {"skip_tokenizer_init": True, "max_model_len": 256, "enforce_eager": True}
    if platform == "cpu":
        config["hidden_size"] = 256
        options |= {"attention_backend": "CUSTOM", "compilation_config": {"custom_ops": ["none"]}}
        # Its FP8 linear layers need AMX to run, though not to load.
        monkeypatch.setattr("vllm.model_executor.layers.quantization.fp8.init_fp8_linear_kernel", mock.Mock())
    (architecture,) = config["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = EngineArgs(model=str(tmp_path), **options).create_engine_config()
    with one_process(engine), torch.no_grad():
        with torch.device(platform), set_default_torch_dtype(torch.bfloat16):
            model = initialize_model(engine)
        # The rest are the KV cache's scales, which have defaults.
        contents = {key: each.data.view(torch.uint8) for key, each in model.named_parameters() if each.dim()}
        for each in contents.values():
            each.fill_(255)
        model.load_weights(weights.draw(config, torch.device(platform)))
    assert any("experts" in key for key in contents)
    assert [key for key, each in contents.items() if (each == 255).float().mean() > 0.1] == []
