"""vLLM's engine with its small batches on Turnout's fused step, against transformers."""

import collections
from types import SimpleNamespace

import pytest
import torch

import turnout
from engines.generation import assert_generates, in_fp8_blocks
from engines.ranks import as_released
from engines.test_vllm_mla import DEEPSEEK
from models.support import edited
from ops.cases import Draw
from turnout._layers.mla.short import try_short_mla
from turnout._layers.routed_token import try_routed_token

LAYERS = 2
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4}
# The sizes, and a step's calls of `linear`. All but gpt-oss start with a dense layer.
MODELS = {
    "gpt_oss": (HEADS | {"head_dim": 64, "sliding_window": 20}, 3 + 3),
    "qwen3_moe": (HEADS | {"head_dim": 128}, 4 + 3),
    "deepseek_v2": (DEEPSEEK | {"q_lora_rank": None}, 6 + 7),
    "deepseek_v3": (DEEPSEEK, 7 + 8),
    "glm4_moe_lite": (DEEPSEEK, 7 + 7),
}
# The first prompt is too long for the step, so each kind of forward reads what the other has cached.
PROMPTS = (70, 3, 33)


@pytest.fixture
def calls(platform, monkeypatch):
    monkeypatch.setenv("GPU_ROUTERS", "1")
    # On a GPU, vLLM warms up with a large batch.
    monkeypatch.setattr("turnout.integrations.vllm.step._MANY_TOKENS", 2**30)
    from turnout.integrations.vllm.step.products import ready_linear

    counts = collections.Counter()

    def counted(name, operation):
        def call(*arguments, **options):
            counts[name] += 1
            return operation(*arguments, **options)

        return call

    for name in ("linear", "rms_norm", "rope_attention", "rope_write_mla"):
        monkeypatch.setattr(turnout, name, counted(name, getattr(turnout, name)))

    def short(*arguments, **options):
        out = try_short_mla(*arguments, **options)
        if out is not None:
            counts.update(rope_write_mla=1, linear=2, short=1)
        return out

    def routed(*arguments, **options):
        ran = try_routed_token(*arguments, **options)
        if ran:
            counts.update(linear=1, routed=1)
        if ran and "shared" in options:
            counts.update(linear=2, shared=1)
        return ran

    def head(*arguments, **options):
        counts.update(linear=-1, head=1)
        return ready_linear(*arguments, **options)

    monkeypatch.setattr("turnout.integrations.vllm.step.head.ready_linear", head)
    monkeypatch.setattr("turnout.integrations.vllm.step.feed_forward.try_routed_token", routed)
    monkeypatch.setattr("turnout.integrations.vllm.step.attention.try_short_mla", short)
    return counts


def generates(platform, folder, stock, monkeypatch, **options):
    if platform == "cuda":
        options["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    assert_generates(platform, folder, stock, monkeypatch, PROMPTS, lambda _: None, block_size=16, **options)


def checkpoint(saved, family, tmp_path, **sizes):
    folder, stock = saved(family, attentive=True, **MODELS[family][0], **sizes)
    if family in ("deepseek_v3", "glm4_moe_lite"):
        folder = as_released(folder, tmp_path)
    return folder, stock


def steps(calls):
    return (calls["rope_attention"] + calls["rope_write_mla"]) // LAYERS


@pytest.mark.parametrize("family", MODELS)
def test_a_step_is_a_few_calls_a_layer(platform, calls, saved, tmp_path, monkeypatch, family):
    generates(platform, *checkpoint(saved, family, tmp_path), monkeypatch)
    assert steps(calls) > 0
    assert calls["linear"] == MODELS[family][1] * steps(calls)
    assert calls["head"] > 0
    # The last norm, and one before a router in fp32, which stays vLLM's.
    assert calls["rms_norm"] == (2 if family == "glm4_moe_lite" else 1) * steps(calls)
    assert bool(calls["short"]) == (platform == "cuda" and "kv_lora_rank" in MODELS[family][0])
    assert bool(calls["routed"]) == (platform == "cuda" and family != "glm4_moe_lite")
    assert bool(calls["shared"]) == (platform == "cuda" and family.startswith("deepseek"))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "deepseek_v2", "glm4_moe_lite"])
def test_a_large_batch_runs_on_the_step_too(platform, calls, saved, tmp_path, monkeypatch, family):
    """The second prompt's chunks come beside a decode, and MLA expands them."""
    monkeypatch.setattr("turnout.integrations.vllm.step._MANY_TOKENS", 64)
    monkeypatch.setattr("turnout.integrations.vllm.mla.ALWAYS_ABSORBED", 8)
    monkeypatch.setattr("turnout._layers.mla.cost._CHUNK_OVERHEAD_US", 0)
    monkeypatch.setattr("turnout._layers.mla.cost._ABSORBED_FLOPS_PER_US", 1)
    monkeypatch.setattr(f"{__name__}.PROMPTS", (70, 200))
    generates(platform, *checkpoint(saved, family, tmp_path), monkeypatch, max_num_batched_tokens=90)
    small = calls["linear"] // MODELS[family][1]
    assert steps(calls) - small == 3 + (platform == "cuda")


def test_a_model_can_read_the_stream_between_its_layers(platform, calls, saved, tmp_path, monkeypatch):
    """As it does for EAGLE-3's draft. After the last layer, the stream's norm is the model's result."""
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM, Qwen3MoeModel

    stock = Qwen3MoeForCausalLM.forward

    def from_the_stream(self, *arguments, **keywords):
        _, (stream,) = stock(self, *arguments, **keywords)
        norm = self.model.norm
        return torch.nn.functional.rms_norm(stream, norm.weight.shape, norm.weight, norm.variance_epsilon)

    monkeypatch.setattr(Qwen3MoeModel, "aux_hidden_state_layers", (LAYERS,))
    monkeypatch.setattr(Qwen3MoeForCausalLM, "forward", from_the_stream)
    generates(platform, *checkpoint(saved, "qwen3_moe", tmp_path), monkeypatch)
    assert steps(calls) > 0


@pytest.mark.parametrize(("rows", "is_taken"), [(2**18, True), (2**18 + 64, False)])
def test_a_head_past_linears_limit_stays_with_vllm(platform, rows, is_taken):
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    from turnout.integrations.vllm.step.head import HeadMethod, take_head

    draw = Draw(platform)
    head = SimpleNamespace(weight=draw.normal(rows, 8).bfloat16(), quant_method=UnquantizedEmbeddingMethod())
    take_head(SimpleNamespace(lm_head=head), torch.bfloat16)
    assert isinstance(head.quant_method, HeadMethod) == is_taken
    if is_taken:
        x = draw.normal(3, 8).bfloat16()
        expected = (x.double() @ head.weight.double().T).bfloat16()
        torch.testing.assert_close(head.quant_method.apply(head, x), expected)


def test_a_draft_model_with_a_familys_name_is_left_alone(platform):
    draft = type("DeepseekV2Model", (torch.nn.Module,), {"__module__": "vllm.deepseek_eagle"})()
    owner = torch.nn.Module()
    owner.model = draft
    assert not owner._forward_pre_hooks


@pytest.mark.parametrize("reason", ["setting", "routing", "scaling"])
def test_the_step_stays_with_vllm(platform, calls, saved, tmp_path, monkeypatch, reason):
    folder, stock = checkpoint(saved, "qwen3_moe" if reason == "routing" else "deepseek_v2", tmp_path)
    options = {}
    if reason == "setting":
        options["additional_config"] = {"turnout": {"fused_step": False}}
    elif reason == "routing":
        monkeypatch.setattr("turnout.integrations.vllm.moe._route_options", lambda _: None)
    else:
        # It changes nothing at these positions.
        scaling = {"original_max_position_embeddings": 8192, "beta": 0.1}
        folder = edited(folder, tmp_path / "scaled", {"llama_4_scaling": scaling})
    generates(platform, folder, stock, monkeypatch, **options)
    assert not calls


@pytest.mark.parametrize("platform", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_linear_layers_in_fp8_blocks(platform, calls, saved, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    folder, stock = in_fp8_blocks(*checkpoint(saved, "qwen3_moe", tmp_path, **sizes), tmp_path)
    # vLLM's prefill rounds its inputs to FP8.
    generates(platform, folder, stock, monkeypatch, limit=0.08)
    assert calls["linear"] == MODELS["qwen3_moe"][1] * steps(calls) > 0
