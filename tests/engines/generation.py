"""Generates with vLLM's whole engine in this process, and compares that with transformers."""

import copy
import gc

import torch

from engines.ranks import engine_options
from models.support import edited, load_stock
from ops.cases import Draw


def in_fp8_blocks(source, stock, folder):
    """A checkpoint with FP8 experts and linear layers, and transformers' model with their exact values."""

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = tensors[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            # Powers of two keep the values exact in bf16, and as they are under DeepGEMM.
            scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            exact[name] = (codes.float() * scales).view_as(tensors[name]).bfloat16()
            tensors[name], tensors[f"{name}_scale_inv"] = codes.view_as(exact[name]), scales[:, 0, :, 0]

    exact, config = (
        {},
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    )
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(stock.config.num_hidden_layers)]
    packed = edited(
        source, folder / "fp8", {"quantization_config": config | {"ignored_layers": routers}}, quantise
    )
    return packed, load_stock(edited(source, folder / "exact", None, lambda tensors: tensors.update(exact)))


@torch.no_grad()
def errors(model, tokens, logprobs):
    """Of each generated token's log-probabilities against transformers' in fp32, over their spread."""
    expected = model(torch.tensor([tokens])).logits[0, -len(logprobs) - 1 : -1].log_softmax(1)
    actual = torch.tensor([[row[token].logprob for token in range(len(row))] for row in logprobs])
    return (actual - expected).std(1) / expected.std(1)


def assert_generates(platform, folder, stock, monkeypatch, lengths, once_started, limit=0.05, **options):
    """With a prompt of each length. Calls `once_started(llm)` before it generates, and returns its result."""
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    options = {
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 2**24,
        "gpu_memory_utilization": 0.05,
        "max_logprobs": 64,
        "enforce_eager": platform == "cpu",
    } | options
    llm = LLM(**engine_options(folder, platform, **options))
    try:
        result = once_started(llm)
        prompts = [Draw("cpu", length).bytes(length, low=2, high=64).tolist() for length in lengths]
        sampling = SamplingParams(temperature=0, max_tokens=12, logprobs=64, detokenize=False)
        answers = llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()
    stock = copy.deepcopy(stock).float()
    for prompt, answer in zip(prompts, answers, strict=True):
        (output,) = answer.outputs
        assert [len(row) for row in output.logprobs] == [64] * 12
        # By the median: a near tie may send a token to other experts or keys.
        assert errors(stock, prompt + list(output.token_ids), output.logprobs).median() < limit
    return result
