"""When the plugin acts, which releases it takes, and what it leaves to SGLang."""

import sys
from unittest import mock

import pytest
import torch

from engines.calls import assert_rows_close
from engines.sglang_ranks import each_rank, forward
from models.support import block_of, stock_case
from turnout.integrations.sglang import register, release


def pretend(monkeypatch, version):
    monkeypatch.setattr(release, "installed", lambda: version)


def test_the_plugin_is_idle_until_selected_and_refuses_an_old_release(monkeypatch):
    pretend(monkeypatch, "0.5.23")
    monkeypatch.delenv("SGLANG_PLUGINS", raising=False)
    register()
    monkeypatch.setenv("SGLANG_PLUGINS", "other, turnout")
    with pytest.raises(RuntimeError, match=r"SGLang is 0\.5\.23; Turnout's plugin needs 1\.0 or later"):
        register()


def test_a_name_that_a_newer_release_moved_is_quoted(monkeypatch):
    pretend(monkeypatch, "1.1.0")
    monkeypatch.setenv("SGLANG_PLUGINS", "turnout")
    monkeypatch.delitem(sys.modules, "turnout.integrations.sglang.hooks", raising=False)
    monkeypatch.delattr("turnout.integrations.sglang.hooks", raising=False)
    monkeypatch.setitem(sys.modules, "sglang.srt.layers.moe.fused_moe_triton.layer", None)
    with pytest.raises(RuntimeError, match=r"SGLang is 1\.1\.0.*loading the plugin gave Module.*sglang"):
        register()


@pytest.fixture
def qwen(saved):
    return saved("qwen3_moe", num_attention_heads=4, num_key_value_heads=4, mlp_only_layers=None)


@pytest.fixture
def said(sglang_device, caplog):
    from turnout.integrations.sglang import hooks

    hooks._say_once.cache_clear()
    caplog.set_level("INFO", "turnout")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "turnout"]


def is_ours(model):
    return type(block_of(model).experts.quant_method).__name__ == "TurnoutMethod"


@pytest.mark.parametrize("by_expert", [1, 2])
def test_a_newer_release_is_tried_by_values_on_each_rank(sglang_device, qwen, said, monkeypatch, by_expert):
    pretend(monkeypatch, "1.1.0")
    monkeypatch.setattr("turnout.integrations.sglang.trial._has_begun", False)
    for model in each_rank(qwen[0], sglang_device, 4, ep_size=by_expert):
        assert is_ours(model)
        monkeypatch.setattr("turnout.integrations.sglang.trial._has_begun", False)
    assert "Turnout was not tested on SGLang 1.1.0, but passed a trial against its reference." in said()


def test_a_newer_release_that_loads_otherwise_is_refused(sglang_device, qwen, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    def swapped(layer, parameter, stored, name, shard, expert):
        load(layer, parameter, stored, name, {"w1": "w3", "w3": "w1"}.get(shard, shard), expert)

    load = FusedMoE.weight_loader
    pretend(monkeypatch, "1.1.0")
    monkeypatch.setattr("turnout.integrations.sglang.trial._has_begun", False)
    monkeypatch.setattr(FusedMoE, "weight_loader", swapped)
    with pytest.raises(RuntimeError, match=r"a small MoE layer gave ValueError: its output is .* from the"):
        list(each_rank(qwen[0], sglang_device))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"moe_runner_backend": "triton"}, "--moe-runner-backend is triton"),
        ({"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}, "LoRA is enabled"),
        ({"dtype": "float32"}, "its activations are torch.float32"),
    ],
)
def test_what_turnout_lacks_stays_with_sglang(sglang_device, qwen, said, options, reason):
    assert not any(map(is_ours, each_rank(qwen[0], sglang_device, **options)))
    assert said() == [f"A MoE layer stays on SGLang's kernels, not Turnout's: {reason}."]


def test_a_model_that_was_not_tested_stays_with_sglang(sglang_device, qwen, said, monkeypatch):
    monkeypatch.setattr("turnout.integrations.sglang.eligibility.ARCHITECTURES", ())
    assert not any(map(is_ours, each_rank(qwen[0], sglang_device)))
    assert "has not been tested in SGLang's Qwen3MoeForCausalLM" in said()[0]


def test_sglang_routes_when_it_returns_the_routes(sglang_device, qwen, said):
    x, expected = stock_case(block_of(qwen[1]))
    for model in each_rank(qwen[0], sglang_device, enable_return_routed_experts=True):
        with mock.patch("turnout.moe_from_logits", None):
            assert_rows_close(forward(block_of(model), x.to(sglang_device)), expected, 8e-3)
    assert said() == ["Turnout runs the dense experts."]


def test_a_graphs_spare_rows_go_to_no_expert(sglang_device, qwen):
    x, expected = stock_case(block_of(qwen[1]))
    for model in each_rank(qwen[0], sglang_device):
        block, x = block_of(model), x.to(sglang_device)
        real = torch.tensor(10, dtype=torch.int32, device=sglang_device)
        routes = block.topk.forward_cuda(x, block.gate(x)[0], num_token_non_padded=real)
        block.topk.topk_config.torch_native = sglang_device == "cpu"
        actual = block.experts(x, routes)
        assert_rows_close(actual[:10], expected[:10], 8e-3)
        assert not actual[10:].any()
