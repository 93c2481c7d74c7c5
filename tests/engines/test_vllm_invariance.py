"""vLLM's batch-invariant mode on Turnout: a prompt's log-probabilities keep their bits in any batch."""

import copy
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from engines.generation import errors
from engines.ranks import engine_options
from engines.test_vllm_step import checkpoint
from ops.cases import Draw

FAMILIES = ("gpt_oss", "qwen3_moe", "deepseek_v2")
VOCABULARY, NEW_TOKENS = 64, 6


def generate(folder, platform, options):
    """The first prompt's answer: alone, among others, and as part of a prompt. And the calls' options."""
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    import turnout

    # On a GPU, the first has two segments of keys. Its chunks end elsewhere when others share the budget.
    lengths, budget = ((1100, 3, 150, 33, 1), 256) if platform == "cuda" else ((70, 3, 33), 48)
    prompts = [Draw("cpu", length).bytes(length, low=2, high=VOCABULARY).tolist() for length in lengths]
    options |= {"max_num_seqs": 8, "max_num_batched_tokens": budget, "max_model_len": lengths[0] + 26}
    options |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.05, "block_size": 16}
    options |= {
        "max_logprobs": VOCABULARY,
        "enable_prefix_caching": False,
        "enforce_eager": platform == "cpu",
    }
    calls = set()

    def recorded(name, operation):
        def call(*arguments, **keywords):
            calls.add((name, keywords.get("batch_invariant")))
            return operation(*arguments, **keywords)

        return call

    def answer(batch, new_tokens=NEW_TOKENS):
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, logprobs=VOCABULARY, detokenize=False, ignore_eos=True
        )
        requests = [{"prompt_token_ids": each} for each in batch]
        return [each.outputs[0] for each in llm.generate(requests, sampling, use_tqdm=False)]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("linear", "attention", "rope_attention", "mla", "moe_from_logits"):
            patch.setattr(turnout, name, recorded(name, getattr(turnout, name)))
        llm = LLM(**engine_options(folder, platform, **options))
        try:
            (alone,) = answer(prompts[:1])
            tokens = prompts[0] + list(alone.token_ids)
            among = answer(prompts[1:3] + prompts[:1] + prompts[3:])[2]
            prefilled = answer([tokens[: lengths[0] + step] for step in range(NEW_TOKENS)], 1)
        finally:
            llm.llm_engine.engine_core.shutdown()
            gc.collect()
            cleanup_dist_env_and_memory()
    return tokens, [alone.logprobs, among.logprobs, [each.logprobs[0] for each in prefilled]], calls


def values(logprobs):
    return [[row[token].logprob for token in range(VOCABULARY)] for row in logprobs]


def run(platform, folder, monkeypatch, invariant, **options):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("GPU_ROUTERS", "1")
    # The mode replaces some of PyTorch's operators for good, by kernels that need a GPU.
    if platform == "cpu":
        monkeypatch.setattr(
            "vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None
        )
        return generate(folder, platform, options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(generate, folder, platform, options).result()


@pytest.mark.parametrize(
    ("platform", "family", "fused_step"),
    [
        ("cpu", "gpt_oss", True),
        ("cpu", "deepseek_v2", True),
        *(pytest.param("cuda", family, True, marks=pytest.mark.gpu) for family in FAMILIES),
        *(pytest.param("cuda", family, False, marks=pytest.mark.gpu) for family in FAMILIES),
    ],
    indirect=["platform"],
)
def test_the_same_bits_alone_in_a_batch_and_in_prefill(
    platform, saved, tmp_path, monkeypatch, family, fused_step
):
    folder, stock = checkpoint(saved, family, tmp_path, max_position_embeddings=2048)
    settings = {"turnout": {"fused_step": fused_step}}
    tokens, (alone, among, prefilled), calls = run(
        platform, folder, monkeypatch, True, additional_config=settings
    )
    attention = "mla" if family == "deepseek_v2" else "rope_attention" if fused_step else "attention"
    assert calls == {(name, True) for name in (attention, "moe_from_logits", *["linear"] * fused_step)}
    assert errors(copy.deepcopy(stock).float(), tokens, alone).median() < 0.05
    assert values(among) == values(alone)
    assert values(prefilled) == values(alone)


@pytest.mark.parametrize("platform", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_bits_differ_outside_that_mode(platform, saved, tmp_path, monkeypatch):
    folder, _ = checkpoint(saved, "qwen3_moe", tmp_path, max_position_embeddings=2048)
    graphs = {"compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}}
    _, (alone, _, prefilled), calls = run(platform, folder, monkeypatch, False, **graphs)
    assert not any(invariant for _, invariant in calls)
    assert values(prefilled) != values(alone)
