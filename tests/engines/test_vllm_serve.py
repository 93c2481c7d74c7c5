"""`vllm serve` on Turnout, over HTTP on the loopback interface, on models with random weights."""

import contextlib
import copy
import json
import random
import statistics
import subprocess

import pytest
import torch

from engines.serving import VLLM, served, with_tokenizer
from models.support import edited
from turnout.bench.engine import models


def test_vllm_serve(platform, saved, tmp_path):
    source, stock = saved("qwen3_moe", attentive=True, head_dim=64)
    folder, log = with_tokenizer(edited(source, tmp_path / "model")), tmp_path / "log"
    flags = "--max-model-len 128 --max-num-seqs 4 --kv-cache-memory-bytes 16M"
    flags += " --gpu-memory-utilization 0.05 --max-num-batched-tokens 128"
    if platform == "cpu":
        flags += ' --enforce-eager --compilation-config {"custom_ops":["none"]}'
    else:
        # Whole graphs for prefill too, which the default of the test above does not capture.
        flags += ' --compilation-config {"mode":0,"cudagraph_mode":"FULL"}'
    prompt = list(range(5, 45))
    with served(folder, log, *flags.split()) as connect:
        words = " ".join(f"w{token}" for token in prompt)
        answer = connect().completions.create(
            model=str(folder), prompt=words, max_tokens=12, temperature=0, logprobs=0
        )
    assert "Turnout runs the dense experts" in log.read_text()
    assert "Turnout runs the paged attention" in log.read_text()
    tokens = [int(word[1:]) for word in answer.choices[0].text.split()]
    assert len(tokens) == 12
    with torch.no_grad():
        logits = copy.deepcopy(stock).float()(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(1)[range(12), tokens]
    actual = torch.tensor(answer.choices[0].logprobs.token_logprobs)
    assert (actual - expected).abs().median() < 0.05 * logits.std()


def bench_serve(client, folder, requests, length):
    """What `vllm bench serve` reports of that many requests at once, with `length` tokens in and out."""
    flags = f"--dataset-name random --random-input-len {length} --random-output-len {length} --save-result"
    flags += f" --num-prompts {requests} --max-concurrency {requests} --port {client.base_url.port}"
    paths = ["--model", folder, "--result-filename", folder / "bench.json"]
    subprocess.run([*VLLM, "bench", "serve", "--host", "127.0.0.1", *flags.split(), *paths], check=True)
    return json.loads((folder / "bench.json").read_text())


def scores(client, folder, prompts):
    """For each prompt, its tokens' log-probabilities from the prefill, and then a greedy answer's."""
    options = {"max_tokens": 32, "temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    choices = client.completions.create(model=str(folder), prompt=prompts, echo=True, **options).choices
    return [list(zip(each.logprobs.tokens, each.logprobs.token_logprobs, strict=True)) for each in choices]


def mean_difference(first, second, positions):
    """Over the positions up to which both have the same tokens."""
    differences = []
    for one, other in zip(first, second, strict=True):
        for (token, logprob), (its_token, its_logprob) in zip(one[positions], other[positions], strict=True):
            if token != its_token:
                break
            differences.append(abs(logprob - its_logprob))
    assert len(differences) > 10 * len(first)
    return statistics.fmean(differences)


@pytest.mark.gpu
def test_agrees_with_stock_as_stocks_own_back_ends_do(vllm, tmp_path):
    """With six of gpt-oss-20b's layers, so that three servers share a GPU."""
    vocabulary, length = 32768, 256
    folder = with_tokenizer(tmp_path / "model", vocabulary)
    config = models.config_of("gpt-oss-20b", 6, 4096) | {"vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps(config))
    flags = "--load-format turnout_random --worker-extension-cls turnout.bench.engine.extension.Extension"
    flags += " --max-model-len 4096 --max-num-seqs 32 --max-num-batched-tokens 2048"
    flags += " --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 1G"
    kinds = {"turnout": "", "stock": "", "other": " --moe-backend humming --attention-backend TRITON_ATTN"}
    draw = random.Random(0)
    prompts = [draw.choices(range(vocabulary), k=length) for _ in range(256)]
    with contextlib.ExitStack() as stack:
        servers = {}
        for kind, more in kinds.items():
            variables = {"VLLM_PLUGINS": "turnout" * (kind == "turnout"), "VLLM_CACHE_ROOT": tmp_path / kind}
            server = served(folder, tmp_path / f"{kind}.log", *(flags + more).split(), **variables)
            servers[kind] = stack.enter_context(server)
        turnout, stock, other = (scores(connect(), folder, prompts) for connect in servers.values())
        report = bench_serve(servers["turnout"](), folder, 32, 1024)
    for kind in kinds:
        log = (tmp_path / f"{kind}.log").read_text()
        for part in ("mxfp4 experts", "paged attention"):
            assert (f"Turnout runs the {part}" in log) == (kind == "turnout")
    assert (report["completed"], report["total_output_tokens"]) == (32, 32 * 1024)
    for phase, positions in {"prefill": slice(1, length), "decode": slice(length, None)}.items():
        ours, theirs = (mean_difference(each, stock, positions) for each in (turnout, other))
        print(f"{phase}: Turnout differs from stock by {ours:.5f}, and stock's other kernels by {theirs:.5f}")
        # The margin is for the means' own scatter.
        assert ours < 1.1 * theirs
