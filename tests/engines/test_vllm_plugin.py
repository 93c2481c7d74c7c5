"""When the plugin acts, which releases it takes, and what it leaves to vLLM."""

import contextlib
import dataclasses
import sys
from unittest import mock

import pytest
import torch

from engines.ranks import each_rank
from engines.test_vllm_moe import quantised_qwen
from models.support import block_of
from turnout.integrations.vllm import register, release


def pretend(monkeypatch, version):
    monkeypatch.setattr(release, "installed", lambda: version)


def test_the_plugin_is_idle_until_selected_and_refuses_an_old_release(monkeypatch):
    pretend(monkeypatch, "0.26.1")
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    register()
    monkeypatch.setenv("VLLM_PLUGINS", "other,turnout")
    with pytest.raises(RuntimeError, match=r"vLLM is 0\.26\.1; Turnout's plugin needs 0\.36 or later"):
        register()


def test_a_name_that_a_newer_release_moved_is_quoted(monkeypatch):
    pretend(monkeypatch, "1.0.0rc1")
    monkeypatch.setenv("VLLM_PLUGINS", "turnout")
    monkeypatch.delitem(sys.modules, "turnout.integrations.vllm.backends", raising=False)
    monkeypatch.delattr("turnout.integrations.vllm.backends", raising=False)
    monkeypatch.setitem(sys.modules, "vllm.config", None)
    with pytest.raises(RuntimeError, match=r"vLLM is 1\.0\.0rc1.*loading the plugin gave Module.*vllm"):
        register()


@pytest.fixture
def qwen(platform, saved):
    """qwen(**options) yields (model, config), with no back end asked for."""
    folder, _ = saved("qwen3_moe", attentive=True, head_dim=64)
    return lambda **options: each_rank(folder, platform, **{"attention_backend": None} | options)


@pytest.fixture
def said(platform, monkeypatch):
    """Why layers stayed with vLLM. Its logger would say each thing only once in a process."""
    from turnout.integrations.vllm.policy import logger

    lines = []
    monkeypatch.setattr(logger, "warning_once", lambda text, *values: lines.append(text % values))
    return lines


def backend_of(model):
    return model.model.layers[0].self_attn.attn.get_attn_backend()


def is_ours(kind):
    return kind.__module__.startswith("turnout.")


@pytest.mark.parametrize("moved", [None, "MoE", "attention"])
def test_a_newer_release_is_tried_by_values(qwen, monkeypatch, moved):
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from turnout.integrations.vllm import trial

    pretend(monkeypatch, "0.37.0")
    monkeypatch.setattr(trial, "_has_begun", False)
    load, attend = RoutedExperts.weight_loader, Attention.forward

    def load_up_first(layer, param, weight, name, shard, *others):
        return load(layer, param, weight, name, {"w1": "w3", "w3": "w1"}.get(shard, shard), *others)

    if moved == "MoE":
        monkeypatch.setattr(RoutedExperts, "weight_loader", load_up_first)
    if moved == "attention":
        monkeypatch.setattr(Attention, "forward", lambda layer, q, k, v: attend(layer, q, v, k))
    refusal = pytest.raises(RuntimeError, match=rf"0\.37\.0.*a small {moved} layer gave.*from the reference")
    with refusal if moved else contextlib.nullcontext():
        for model, config in qwen():
            assert is_ours(backend_of(model))
            assert not [name for name in config.compilation_config.static_forward_context if "trial" in name]


def test_one_switch_takes_both_and_another_back_end_wins(platform, qwen, said):
    for model, _ in qwen():
        assert backend_of(model).__name__ == "SplitPagedBackend"
        assert is_ours(type(block_of(model).experts.routed_experts.quant_method))
    other = "CPU_ATTN" if platform == "cpu" else "TRITON_ATTN"
    for model, _ in qwen(attention_backend=other):
        assert backend_of(model).get_name() == other
        assert is_ours(type(block_of(model).experts.routed_experts.quant_method))
    assert said == []


def layer(config, kind="Attention", **arguments):
    from vllm.model_executor.layers import attention
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(torch.bfloat16):
        options = {"cache_config": config.cache_config, "prefix": "layers.9.attn"}
        return getattr(attention, kind)(2, 64, 0.125, **options, **arguments)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"alibi_slopes": [0.5, 0.25]}, "the model uses ALiBi"),
        ({"attn_type": "encoder_only"}, "attention type encoder_only not supported"),
    ],
)
def test_what_turnout_lacks_stays_with_vllm_unless_forced(qwen, said, arguments, reason):
    for _, config in qwen():
        assert not is_ours(layer(config, **arguments).get_attn_backend())
    assert said == [f"An attention layer stays on vLLM's kernels, not Turnout's: {reason}."]
    for _, config in qwen(attention_backend="CUSTOM"):
        with pytest.raises(ValueError, match=f"--attention-backend is CUSTOM, but .*{reason}"):
            layer(config, **arguments)


def test_a_layer_that_adapts_its_back_end_stays_with_vllm(qwen, said):
    for _, config in qwen():
        assert not is_ours(type(layer(config, "PrefillPrefixLMAttention").impl))
    assert len(said) == 1


def test_a_draft_that_is_not_causal_stays_with_vllm(qwen, said):
    for _, config in qwen():
        config.attention_config.use_non_causal = True
        assert not is_ours(layer(config).get_attn_backend())
    assert "non-causal attention not supported" in said[0]


def test_a_connector_gets_vllms_own_cache(qwen):
    for _, config in qwen():
        config.kv_transfer_config = mock.Mock(is_kv_transfer_instance=True)
        assert layer(config).get_attn_backend().__name__ == "PagedBackend"


def test_an_untuned_gpu_stays_with_vllm_unless_forced(qwen, said):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    from turnout.integrations.vllm import policy

    for asked in (None, "CUSTOM"):
        for _, config in qwen(attention_backend=asked):
            with mock.patch.object(policy, "device_objection", return_value="it is untuned"):
                experts = FusedMoEFactory(4, 2, 128, 128, params_dtype=torch.bfloat16, prefix="bare")
                kinds = type(experts.routed_experts.quant_method), layer(config).get_attn_backend()
            assert [is_ours(kind) for kind in kinds] == [asked is not None] * 2
    assert [line.endswith("it is untuned.") for line in said] == [True, True]


@pytest.fixture
def why_left(said):
    """Why the plugin would now leave a layer of experts to vLLM, or None."""
    from turnout.integrations.vllm import moe

    return lambda experts: None if moe._method_for(experts) else said.pop()


def test_options_that_only_vllms_experts_honour(platform, saved, tmp_path, why_left):
    from vllm.config.quantization import QuantizationConfigArgs

    fp8 = {"activation": "fp8_per_token"}
    for model, config in each_rank(quantised_qwen(saved, tmp_path, "fp8-block")[0], platform):
        experts = block_of(model, 0).experts.routed_experts
        for owner, name, value, words in (
            (config.kernel_config, "monokernel", True, "--monokernel"),
            (config.load_config, "load_format", "ipc_cache", "--load-format ipc_cache"),
            (config.model_config, "quantization_config", QuantizationConfigArgs(moe=fp8), "activations"),
            (
                config.model_config,
                "quantization_config",
                QuantizationConfigArgs(targets={"re:.*experts": fp8}),
                "activations",
            ),
        ):
            with mock.patch.object(owner, name, value):
                assert words in why_left(experts)
        with mock.patch.dict("os.environ", VLLM_STRICT_QUANT_SCHEME="1"):
            assert "VLLM_STRICT_QUANT_SCHEME" in why_left(experts)
        config.model_config.quantization_config = QuantizationConfigArgs(linear=fp8, moe={"activation": None})
        config.additional_config = mock.Mock(spec=["compute_hash"])
        assert why_left(experts) is None


@pytest.mark.parametrize(
    ("form", "left", "taken"),
    [
        ("compressed-nvfp4", "InklingForCausalLM", "Llama4ForConditionalGeneration"),
        ("modelopt-nvfp4", "Llama4ForConditionalGeneration", "InklingForCausalLM"),
    ],
)
def test_a_loader_that_places_scales_itself(platform, saved, tmp_path, why_left, form, left, taken):
    for model, config in each_rank(quantised_qwen(saved, tmp_path, form)[0], platform):
        experts = block_of(model, 0).experts.routed_experts
        config.model_config._architecture = taken
        assert why_left(experts) is None
        config.model_config._architecture = left
        assert "loader places" in why_left(experts)


def test_sizes_past_turnouts_limits_or_its_tuned_kernels(platform, saved, why_left):
    from turnout.integrations.vllm import eligibility

    for model, config in each_rank(saved("gpt_oss")[0], platform, attention_backend=None):
        experts = block_of(model).experts.routed_experts
        usual = experts.moe_config

        def why(experts=experts, usual=usual, **sizes):
            experts.moe_config = dataclasses.replace(usual, **sizes)
            with mock.patch.object(eligibility, "current_platform", mock.Mock(is_cuda=lambda: True)):
                return why_left(experts)

        assert why(num_experts=1024, experts_per_token=32) is None
        assert "at most 32 of 1024" in why(num_experts=1025)
        assert "at most 32 of 1024" in why(num_experts=64, experts_per_token=33)
        assert "hidden size of 132 in dense" in why(hidden_dim=132)
        # A quarter of gpt-oss's channels, which its loader of bf16 weights cannot pad.
        assert "not tuned for experts of 128 by 720" in why(intermediate_size=720)
        config.attention_config.backend = type(config.attention_config)(backend="CUSTOM").backend
        assert why(intermediate_size=720) is None


@pytest.mark.parametrize(("cache", "is_left"), [("auto", True), ("bfloat16", True), ("fp8_ds_mla", False)])
def test_sparse_mla_over_a_16_bit_cache_stays_with_vllm_on_a_gpu(qwen, cache, is_left):
    from turnout.integrations.vllm import backends

    needs = mock.Mock(
        use_mla=True, use_sparse=True, head_size=576, kv_cache_dtype=cache, dtype=torch.bfloat16
    )
    for _ in qwen():
        with mock.patch.object(backends, "current_platform", mock.Mock(is_cuda=lambda: True)):
            assert ("16-bit cache" in (backends._objection(needs, None) or "")) == is_left
