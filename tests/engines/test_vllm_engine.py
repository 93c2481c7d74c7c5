"""vLLM's whole engine on Turnout, on models with random weights. On a GPU it compiles and captures graphs."""

import pytest
import torch

from engines.generation import assert_generates, in_fp8_blocks


def kinds_of_layers(llm):
    return llm.apply_model(
        lambda model: {
            type(getattr(module, name)).__name__
            for module in model.modules()
            for name in ("impl", "quant_method")
            if hasattr(module, name)
        }
    )[0]


def assert_on_turnout(platform, folder, stock, monkeypatch, **options):
    """Through the one switch: no attention back end is named."""
    # Long prompts come in chunks, beside other requests' decodes.
    options["max_num_batched_tokens"] = 48
    kinds = assert_generates(platform, folder, stock, monkeypatch, (70, 3, 33), kinds_of_layers, **options)
    assert "TurnoutMethod" in kinds
    assert "PagedImpl" in kinds


def test_generates_as_transformers_does(platform, saved, monkeypatch):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64, "sliding_window": 20}
    assert_on_turnout(platform, *saved("gpt_oss", attentive=True, **sizes), monkeypatch, block_size=16)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ngram_gpu", "draft_model"])
def test_speculative_decoding(vllm, saved, monkeypatch, method):
    """The draft model is the target itself, so most steps keep several tokens."""
    folder, stock = saved("qwen3_moe", attentive=True, head_dim=64)
    source = (
        {"model": str(folder)}
        if method == "draft_model"
        else {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    )
    speculation = {"method": method, "num_speculative_tokens": 3} | source
    assert_on_turnout("cuda", folder, stock, monkeypatch, speculative_config=speculation)


@pytest.mark.gpu
@pytest.mark.parametrize("compilation", [{"mode": 0}, {}], ids=["captured", "compiled"])
def test_beside_vllms_quantised_linears(vllm, saved, tmp_path, monkeypatch, compilation):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 128}
    folder, stock = in_fp8_blocks(*saved("qwen3_moe", attentive=True, **sizes), tmp_path)

    def linears_dtypes(llm):
        assert {"TurnoutMethod", "PagedImpl"} <= kinds_of_layers(llm)
        return llm.apply_model(
            lambda model: {
                each.dtype for name, each in model.named_parameters() if name.endswith("_proj.weight")
            }
        )[0]

    # vLLM's linear layers round their inputs to FP8, and transformers' do not. That alone gives 0.04.
    options = {"limit": 0.08, "compilation_config": compilation}
    dtypes = assert_generates("cuda", folder, stock, monkeypatch, (70, 3, 33), linears_dtypes, **options)
    assert dtypes == {torch.float8_e4m3fn}
