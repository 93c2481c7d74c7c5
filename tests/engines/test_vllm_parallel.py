"""`vllm serve` with a process for each of two ranks, on the CPU, against one rank."""

import concurrent.futures
import functools
import gc
import statistics
from pathlib import Path

import pytest
import torch

from engines.ranks import as_released, engine_options
from engines.serving import served, with_tokenizer
from engines.test_vllm_step import MODELS
from models.recording import MODEL
from models.support import edited
from ops.cases import Draw

STEPS = 8
TOP = 5
PARALLELISMS = {
    "tensor": ["--tensor-parallel-size", "2"],
    "data-and-expert": ["--data-parallel-size", "2", "--enable-expert-parallel"],
}
PROMPTS = tuple(tuple(Draw("cpu", size).bytes(size, low=2, high=64).tolist()) for size in (40, 3, 17))
TEXTS = (
    "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is",
    "1, 2, 3, 4, 5, 6,",
    "Monday, Tuesday, Wednesday,",
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM takes the GPU where there is one"),
]


def _real_granite():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    return folder, AutoTokenizer.from_pretrained(folder)(list(TEXTS)).input_ids


@functools.cache
def _on_one_rank(folder, prompts):
    """For each prompt and step: the token, and the best tokens' log-probabilities."""
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    sizes = {"max_num_seqs": 4, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.05}
    llm = LLM(**engine_options(folder, "cpu", **sizes))
    try:
        sampling = SamplingParams(
            temperature=0, max_tokens=STEPS, logprobs=TOP, ignore_eos=True, detokenize=False
        )
        answers = llm.generate(
            [{"prompt_token_ids": list(each)} for each in prompts], sampling, use_tqdm=False
        )
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()
    return [
        [
            (token, {f"token_id:{id}": each.logprob for id, each in best.items()})
            for token, best in zip(answer.outputs[0].token_ids, answer.outputs[0].logprobs, strict=True)
        ]
        for answer in answers
    ]


@pytest.fixture(scope="module", params=["tiny", "real"])
def granite(request, vllm, saved, tmp_path_factory):
    """(its folder, prompts)"""
    if request.param == "real":
        folder, prompts = _real_granite()
    else:
        folder = with_tokenizer(
            edited(saved("granitemoe", attentive=True)[0], tmp_path_factory.mktemp("granite"))
        )
        prompts = PROMPTS
    return Path(folder), tuple(map(tuple, prompts))


def _compare_two_ranks_with_one(folder, prompts, tmp_path, monkeypatch, parallelism):
    """Returns the server's log."""
    expected = _on_one_rank(folder, prompts)
    # Lets the ranks share a NUMA node, and its cores.
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "0")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    flags = "--max-model-len 256 --max-num-seqs 4 --kv-cache-memory-bytes 64M --gpu-memory-utilization 0.05"
    flags += ' --enforce-eager --compilation-config {"custom_ops":["none"]} --api-server-count 1'
    log, ranks = tmp_path / "log", 2 if parallelism == "data-and-expert" else 1

    with served(folder, log, *flags.split(), *PARALLELISMS[parallelism]) as connect:
        client = connect()

        def complete(index):
            answer = client.completions.create(
                model=str(folder),
                prompt=list(prompts[index]),
                max_tokens=STEPS,
                temperature=0,
                logprobs=TOP,
                extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True},
                extra_headers={"X-data-parallel-rank": str(index % ranks)},
            )
            return answer.choices[0].logprobs

        # First one rank has no tokens of its own, and then they have unequal numbers.
        answers = [complete(0)]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            answers += pool.map(complete, range(1, len(prompts)))

    assert "Turnout runs the dense experts" in log.read_text()
    assert "stays on vLLM's kernels" not in log.read_text()
    errors, spreads, same = [], [], 0
    for answer, steps in zip(answers, expected, strict=True):
        for token, actual, (expected_token, best) in zip(
            answer.tokens, answer.top_logprobs, steps, strict=True
        ):
            errors += [abs(actual[each] - best[each]) for each in best if each in actual]
            spreads.append(max(best.values()) - min(best.values()))
            # After a near tie the texts differ, and nothing more can be compared.
            if token != f"token_id:{expected_token}":
                break
            same += 1
    error, spread = statistics.median(errors), statistics.median(spreads)
    print(f"{same} tokens agree. The median error is {error:.2g}, and the median spread {spread:.2g}.")
    assert same >= 2 * STEPS
    assert error < 0.03 * spread
    return log.read_text()


@pytest.mark.parametrize("parallelism", PARALLELISMS)
def test_two_ranks_agree_with_one(granite, tmp_path, monkeypatch, parallelism):
    _compare_two_ranks_with_one(*granite, tmp_path, monkeypatch, parallelism)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_two_ranks_of_the_fused_step_agree_with_one(vllm, saved, tmp_path, monkeypatch, family):
    """gpt-oss has biases that one rank alone may add, and DeepSeek a shared expert."""
    monkeypatch.setenv("GPU_ROUTERS", "1")
    folder, _ = saved(family, attentive=True, **MODELS[family][0])
    copy = as_released if family == "deepseek_v3" else edited
    folder = with_tokenizer(copy(folder, tmp_path / "model"))
    log = _compare_two_ranks_with_one(folder, PROMPTS, tmp_path, monkeypatch, "tensor")
    assert "Turnout runs the whole decode step" in log
