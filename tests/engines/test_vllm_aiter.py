"""AITER's calls as vLLM's own code for ROCm makes them, with Turnout installed as `aiter`."""

import importlib
import types
from unittest import mock

import pytest
import torch

import attention_oracle
import oracle
from engines.calls import as_served, assert_rows_close, assert_scores_close, flat_pages, index_pages
from ops.attention_cases import ATTENTION, MLA, IndexerCase, poisoned, raw
from ops.cases import Case, Draw
from ops.harness import assert_accurate
from turnout.integrations import aiter


@pytest.fixture
def rocm_ops(platform, no_aiter, monkeypatch):
    """vLLM's wrappers around AITER, which believe that they are on an AMD GPU."""
    from vllm import _aiter_ops

    # vLLM reads the card's name when it first imports this.
    card = types.SimpleNamespace(gcnArchName="gfx90a")
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=card):
        importlib.import_module("vllm.platforms.rocm")
    if platform == "cpu":
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    aiter.install()
    with (
        mock.patch.object(_aiter_ops, "is_aiter_found_and_supported", return_value=True),
        mock.patch.object(_aiter_ops.rocm_aiter_ops, "is_enabled", return_value=True),
    ):
        _aiter_ops.rocm_aiter_ops.register_ops_once()
        yield _aiter_ops.rocm_aiter_ops


def fused_experts(problem, weights, quant_config, quant_type, activation="silu", **options):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import (
        AiterQuantType,
        rocm_aiter_fused_experts,
    )

    # As if 192 of the channels were padding, which vLLM then doubles.
    sizes = types.SimpleNamespace(
        hidden_dim_unpadded=problem.experts.hidden - 128,
        intermediate_size_per_partition=problem.experts.intermediate,
        intermediate_size_per_partition_unpadded=problem.experts.intermediate - 192,
        intermediate_pad=None,
        tp_size=1,
        **dict.fromkeys(("swiglu_limit", "activation_situ_beta", "activation_situ_linear_beta")),
    )
    for weight in weights:
        weight.is_shuffled = True
    arguments = problem.x, *weights, problem.gates, problem.ids, sizes, AiterQuantType[quant_type]
    options["activation"] = MoEActivation(activation)
    options |= {"quant_config": quant_config, "output_dtype": problem.x.dtype}
    return as_served(lambda: rocm_aiter_fused_experts(*arguments, **options), problem.x.device.type)


def test_gpt_oss_from_the_checkpoints_layout(platform, rocm_ops):
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    case = Case(hidden=256, intermediate=256, activation="swiglu_oai", gate_layout="interleaved")
    problem = case.build(platform)
    experts, expected = problem.experts, oracle.moe(*problem)
    stored = [each.values.flatten(2) for each in (experts.gate_up, experts.down)]
    stored += [experts.gate_up.scales, experts.down.scales, experts.gate_up_bias, experts.down_bias]
    w1, w2, *rest = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
        mxfp4.Mxfp4MoeBackend.AITER_MXFP4_BF16,
        None,
        *(torch.nn.Parameter(each.clone(), requires_grad=False) for each in stored),
    )
    config, options = mxfp4_w4a16_moe_quant_config(*rest), {"bias1": rest[2], "bias2": rest[3]}
    actual = fused_experts(
        problem, (w1, w2), config, "BLOCK_1X32", "swigluoai", gate_mode_override="interleave", **options
    )
    assert_accurate(actual, expected, experts)


@pytest.mark.parametrize("format", ["dense", "fp8", "fp8_row", "fp8_tensor", "llama4"])
def test_other_formats_under_expert_parallelism(platform, rocm_ops, format):
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map

    gate_input, format = format == "llama4", format.replace("llama4", "fp8_row")
    precision, top_k = "native" if format == "dense" else "fp8", 1 if gate_input else 2
    case = Case(format, top_k=top_k, hidden=256, intermediate=256, bias=False, input_precision=precision)
    _, places, mask = determine_expert_map(2, 1, 8, return_expert_mask=True)
    problem = case.build(platform).with_experts(expert_map=places.to(platform))
    problem = problem._replace(ids=Draw(platform).ids(case.tokens, 9, top_k))
    gate_up, down = problem.experts.gate_up, problem.experts.down
    config = None
    if format != "dense":
        by_row = dict.fromkeys(("per_act_token_quant", "per_out_ch_quant"), format == "fp8_row")
        block = [128, 128] if format == "fp8" else None
        config = fp8_w8a8_moe_quant_config(gate_up.scales, down.scales, block_shape=block, **by_row)
    weights = rocm_ops.shuffle_weights(gate_up.values, down.values)
    options = {"expert_mask": mask.to(platform), "apply_router_weight_on_input": gate_input}
    kinds = {"dense": "NO", "fp8": "BLOCK_128x128", "fp8_row": "PER_TOKEN", "fp8_tensor": "PER_TENSOR"}
    actual = fused_experts(problem, weights, config, kinds[format], **options)
    assert_accurate(actual, oracle.moe(*problem, gate_input=gate_input), problem.experts)


def test_routers(platform, rocm_ops):
    from vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe import rocm_aiter_grouped_topk

    logits, bias = Draw(platform).normal(20, 32), Draw(platform, 1).normal(32).bfloat16() / 4

    def check(routed, **options):
        ids, weights, clear = oracle.route(logits, 4, **options)
        assert clear.all()
        assert torch.equal(routed[1].long(), ids)
        torch.testing.assert_close(routed[0].double(), weights, rtol=1e-5, atol=0)

    for score, steer in (("softmax", None), ("sigmoid", None), ("sigmoid", bias)):
        routed = rocm_aiter_grouped_topk(logits, logits, 4, True, 8, 3, score, 2.5, steer)
        check(routed, score=score, bias=steer, groups=8, top_groups=3, scale=2.5)
    out = [poisoned((20, 4), dtype, platform) for dtype in (torch.float32, torch.int32, torch.int32)]
    check(rocm_ops.topk_softmax(*out, logits, True))
    check(rocm_ops.fused_topk(logits, logits, 4, True))


@pytest.mark.parametrize("format", ["plain", "e4m3"])
def test_mla_decode(platform, rocm_ops, format):
    case = MLA.but(requests="speculative", page_size=1, format=format)
    call = case.build(platform)
    indptr, indices, last = flat_pages(call)
    q, scale = call["q"], torch.tensor(0.011, device=platform)
    if format == "e4m3":
        q = attention_oracle.e4m3(q, scale)
        call["q"] = q.double() * scale
    scales = {"q_scale": scale, "kv_scale": call["cache_scale"][0] if format == "e4m3" else scale}
    out = poisoned((*q.shape[:2], 512), torch.bfloat16, platform)
    arguments = q, call["cache"], out, call["scale"], call["query_starts"], 8, indptr, indices, last
    as_served(lambda: rocm_ops.mla_decode_fwd(*arguments, **scales) or out, platform)
    assert_rows_close(out, case.answer(call)[0], 1e-2)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_unified_attention(platform, rocm_ops, cache_dtype):
    from vllm.v1.attention.backends.rocm_aiter_unified_attn import RocmAiterUnifiedAttentionImpl

    case = ATTENTION.but(window=20, sinks=True, format="e4m3" if cache_dtype == "fp8" else "plain")
    call, one = case.build(platform), torch.ones((), device=platform)
    impl = RocmAiterUnifiedAttentionImpl(8, 64, call["scale"], 2, None, 20, cache_dtype, sinks=call["sinks"])
    cache = torch.cat((raw(call["k_cache"]), raw(call["v_cache"])), -1).transpose(1, 2)
    layer = types.SimpleNamespace(
        **{f"_{name}": one if call[name] is None else call[name][0] for name in ("k_scale", "v_scale")}
    )
    batch = types.SimpleNamespace(
        use_cascade=False,
        causal=True,
        num_actual_tokens=len(call["q"]),
        query_start_loc=call["query_starts"],
        seq_lens=call["kv_lens"],
        max_query_len=200,
        max_seq_len=3000,
        block_table=call["block_table"],
    )
    cache = cache if cache_dtype == "fp8" else cache.view(torch.bfloat16)
    out = poisoned(call["q"].shape, torch.bfloat16, platform)
    as_served(lambda: impl.forward(layer, call["q"], None, None, cache, batch, out), platform)
    assert_rows_close(out, case.answer(call)[0], 1e-2)


@pytest.mark.parametrize("block", [1, 64])
def test_the_indexers_scores(platform, rocm_ops, block):
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as sparse
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    case = IndexerCase(((2, 130), (2, 2), (2, 64)), 32, 128, "e4m3", "e4m3", block, exact=False)
    call = case.build(platform)
    expected, cache = case.answer(call), index_pages(call, preshuffle=block > 1)
    arguments = call["q"].unflatten(0, (3, 2)), cache, call["weights"], call["kv_lens"], call["block_table"]
    init_workspace_manager(torch.device(platform))
    try:
        # On other cards, vLLM asks for a module of a later AITER.
        with mock.patch.object(sparse, "_ON_GFX1250", True):
            paged = sparse.rocm_fp8_paged_mqa_logits(*arguments, None, expected.shape[1])
    finally:
        reset_workspace_manager()
    assert_scores_close(paged, expected)

    pages = call["block_table"][0].long()
    keys = raw(call["cache"])[pages].flatten(0, 1)[:130].view(call["cache"].dtype)
    scales = call["scales"][pages].view(-1, 1)[:130]
    bounds = torch.tensor([[0, 0], [129, 130]], dtype=torch.int32, device=platform)
    flat = sparse.rocm_fp8_mqa_logits(call["q"][:2], (keys, scales), call["weights"][:2], *bounds)
    # vLLM does not ask for the scores outside a query's bounds.
    flat[0, 129] = -torch.inf
    assert_scores_close(flat, expected[:2, :130])
