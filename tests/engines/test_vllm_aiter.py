"""AITER's calls as vLLM's own code for ROCm makes them, with Turnout installed as `aiter`."""

import importlib
import math
import sys
import types
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

import attention_oracle
import oracle
from engines.calls import (
    as_served,
    assert_rows_close,
    assert_scores_close,
    flat_pages,
    index_pages,
    zero_padded,
)
from ops.attention_cases import ATTENTION, MLA, SPARSE_MLA, IndexerCase, poisoned, raw
from ops.cases import Case, Draw
from ops.harness import assert_accurate
from turnout.integrations import aiter


@pytest.fixture(params=oracle.FP8)
def fp8(request, platform, monkeypatch):
    """The name of the card's FP8, as vLLM and the adapter find it. List this before `rocm_ops`."""
    from vllm.platforms import current_platform

    dtype = oracle.FP8[request.param]
    monkeypatch.setattr(type(current_platform), "fp8_dtype", classmethod(lambda _: dtype))
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", classmethod(lambda _: dtype == oracle.FNUZ))
    monkeypatch.setattr(importlib.import_module("vllm._aiter_ops"), "FP8_DTYPE", dtype)
    monkeypatch.setattr(sys.modules[aiter.install.__module__], "card_fp8", lambda: dtype)
    return request.param


@pytest.fixture(params=["16-bit", "8-bit"])
def cache_format(request, fp8):
    return fp8 if request.param == "8-bit" else "plain"


def on_this_card(weight, input_scale=None):
    """An FP8 checkpoint's values, scales and input scale, as vLLM converts them while it loads."""
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import normalize_e4m3fn_to_e4m3fnuz
    from vllm.platforms import current_platform

    stored = weight.values.clone(), weight.scales, input_scale
    return normalize_e4m3fn_to_e4m3fnuz(*stored) if current_platform.is_fp8_fnuz() else stored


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


def moe_config(experts, **changes):
    """What vLLM's callers of AITER read of a `FusedMoEConfig`."""
    sizes = {
        "hidden_dim_unpadded": experts.hidden,
        "intermediate_size_per_partition": experts.intermediate,
        "intermediate_size_per_partition_unpadded": experts.intermediate,
        "tp_size": 1,
        "use_mxfp4_w4a4_dsv4": False,
    }
    unset = "intermediate_pad", "swiglu_limit", "activation_situ_beta", "activation_situ_linear_beta"
    return types.SimpleNamespace(**sizes | dict.fromkeys(unset) | changes)


def fused_experts(problem, weights, quant_config, quant_type, **options):
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe as moe

    for weight in weights:
        weight.is_shuffled = True
    sizes, kind = moe_config(problem.experts), moe.AiterQuantType[quant_type]
    arguments = problem.x, *weights, problem.gates, problem.ids, sizes, kind
    options |= {"quant_config": quant_config, "output_dtype": problem.x.dtype}
    return as_served(lambda: moe.rocm_aiter_fused_experts(*arguments, **options), problem.x.device.type)


def applied(class_name, problem, weights, quant_config, activation, **config):
    """Through one of vLLM's classes of experts for AITER, which adds the arguments of its format."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe as moe

    kernel, activation = object.__new__(getattr(moe, class_name)), MoEActivation(activation)
    kernel.quant_config = quant_config
    kernel.moe_config = moe_config(problem.experts, activation=activation, **config)

    def apply():
        out = torch.empty_like(problem.x)
        routed = problem.gates, problem.ids, activation, problem.experts.count
        kernel.apply(out, problem.x, *weights, *routed, *[None] * 6, False)
        return out

    return as_served(apply, problem.x.device.type)


def test_gpt_oss_from_the_checkpoints_layout_with_nan_in_its_padding(platform, fp8, rocm_ops):
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    problem = Case(hidden=320, intermediate=320, activation="swiglu_oai", gate_layout="interleaved").build(
        platform
    )
    experts, expected = problem.experts, oracle.moe(*problem)
    (w1, w1_scale), (w2, w2_scale) = (
        zero_padded(experts.gate_up, 1024, 512),
        zero_padded(experts.down, 512, 512),
    )
    stored = w1, w2, w1_scale, w2_scale, pad(experts.gate_up_bias, (0, 384)), pad(experts.down_bias, (0, 192))
    w1, w2, *rest = mxfp4.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
        mxfp4.Mxfp4MoeBackend.AITER_MXFP4_BF16,
        None,
        *(torch.nn.Parameter(each, requires_grad=False) for each in stored),
    )
    # Of the 192 padded channels, vLLM declares 128.
    problem = problem._replace(x=pad(pad(problem.x, (0, 64)), (0, 128), value=math.nan))
    config = mxfp4_w4a16_moe_quant_config(*rest)
    actual = applied(
        "AiterMxfp4Experts", problem, (w1, w2), config, "swigluoai", intermediate_size_per_partition=512
    )
    assert_accurate(actual[:, :320], expected, experts)
    assert (actual[:, 320:] == 0).all()


@pytest.mark.parametrize(("groups", "limit"), [((8, 4), None), ((1, 1), None), ((1, 1), 0.5)])
def test_deepseek_v3s_and_glm_5s_fp8_experts_from_their_logits(platform, fp8, rocm_ops, groups, limit):
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe as moe

    sizes = {"experts": 32, "top_k": 8, "hidden": 256, "intermediate": 128}
    problem = Case("fp8", bias=False, limit=limit, input_precision="fp8", **sizes).build(platform)
    logits, bias = Draw(platform, 1).normal(19, 32), Draw(platform, 2).normal(32) / 4
    routing = {"score": "sigmoid", "bias": bias, "groups": groups[0], "top_groups": groups[1], "scale": 2.5}
    ids, gates, clear = oracle.route(logits, 8, **routing)
    assert clear.all()
    expected = oracle.moe(*problem._replace(ids=ids, gates=gates))

    gates, ids = moe.rocm_aiter_grouped_topk(problem.x, logits, 8, True, *groups, "sigmoid", 2.5, bias)
    (w1, w1_scale, _), (w2, w2_scale, _) = map(on_this_card, (problem.experts.gate_up, problem.experts.down))
    w1, w2, *scales = moe.AiterFp8BlockExperts.prepare_fp8_weights(
        None, w1, w2, w1_scale, w2_scale, None, None
    )
    assert w1.dtype == w2.dtype == oracle.FP8[fp8]
    config, routed = (
        fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128]),
        problem._replace(ids=ids, gates=gates),
    )
    actual = applied("AiterFp8BlockExperts", routed, (w1, w2), config, "silu", swiglu_limit=limit)
    assert_accurate(actual, expected, problem.experts)
    assert rocm_ops.fused_moe_fp8_applies_swiglu_limit()


def test_an_fp8_checkpoints_static_input_scales(platform, fp8, rocm_ops):
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    case = Case("fp8_tensor", hidden=256, intermediate=128, bias=False, input_precision="fp8")
    scales = tuple(torch.tensor([[5 / 448], [20 / 448]], device=platform))
    problem = case.build(platform).with_experts(input_scales=scales)
    weights, weight_scales, input_scales = zip(
        *map(on_this_card, (problem.experts.gate_up, problem.experts.down), scales), strict=True
    )
    config = fp8_w8a8_moe_quant_config(*weight_scales, *input_scales)
    actual = fused_experts(problem, rocm_ops.shuffle_weights(*weights), config, "PER_TENSOR")
    assert_accurate(actual, oracle.moe(*problem), problem.experts)


@pytest.mark.parametrize("model", ["kimi_k3", "deepseek_v4"])
def test_other_mxfp4_models(platform, rocm_ops, model):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe as moe

    problem = Case(hidden=256, intermediate=128, bias=False).build(platform)
    if model == "kimi_k3":
        problem, name = problem.with_experts(activation="situ", alpha=0.5, limit=1.5), "AiterMxfp4Experts"
        config = {"activation_situ_beta": 0.5, "activation_situ_linear_beta": 1.5}
    else:
        problem, name = problem.with_experts(limit=0.5, input_precision="fp8"), "AiterMxfp4Mxfp8Experts"
        config = {"swiglu_limit": 0.5}
    experts, activation = problem.experts, problem.experts.activation
    layer = types.SimpleNamespace(moe_config=moe_config(experts, activation=MoEActivation(activation)))
    stored = (
        experts.gate_up.values.flatten(2),
        experts.down.values.flatten(2),
        experts.gate_up.scales,
        experts.down.scales,
    )
    w1, w2, *rest = getattr(moe, name).prepare_mxfp4_weights(layer, *stored, None, None, None)
    actual = applied(name, problem, (w1, w2), mxfp4_w4a16_moe_quant_config(*rest), activation, **config)
    assert_accurate(actual, oracle.moe(*problem), experts)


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
    check(rocm_ops.topk_gating(*out, logits, True))
    check(rocm_ops.topk_sigmoid_gating(*out, logits, True), score="sigmoid")
    check(rocm_ops.fused_topk(logits, logits, 4, True))


def test_mla_decode(platform, cache_format, rocm_ops):
    case = MLA.but(requests="speculative", page_size=1, format=cache_format)
    call = case.build(platform)
    indptr, indices, last = flat_pages(call)
    q, scale = call["q"], torch.tensor(0.011, device=platform)
    if cache_format != "plain":
        q = attention_oracle.e4m3(q, scale, call["cache"].dtype)
        call["q"] = q.double() * scale
    scales = {"q_scale": scale, "kv_scale": call["cache_scale"][0] if cache_format != "plain" else scale}
    out = poisoned((*q.shape[:2], 512), torch.bfloat16, platform)
    arguments = q, call["cache"], out, call["scale"], call["query_starts"], 8, indptr, indices, last
    as_served(lambda: rocm_ops.mla_decode_fwd(*arguments, **scales) or out, platform)
    assert_rows_close(out, case.answer(call)[0], 1e-2)


def test_mla_needs_no_padding_past_a_multiple_of_16_heads(rocm_ops):
    from vllm.v1.attention.backends.mla.rocm_aiter_mla import AiterMLAHelper

    assert rocm_ops.mla_decode_supports_non_causal()
    shape = {"max_qlen": 4, "dcp": False, "non_causal": True, "v_head_dim": 512}
    assert (
        AiterMLAHelper.resolve_padded_mla_num_heads(
            48, q_dtype=torch.bfloat16, kv_dtype=torch.bfloat16, **shape
        )
        == 48
    )


@pytest.mark.parametrize("need_lse", [False, True])
def test_glm_5s_sparse_attention(platform, cache_format, rocm_ops, need_lse):
    from vllm.v1.attention.backends.mla.rocm_aiter_mla_sparse import ROCMAiterMLASparseImpl

    case = SPARSE_MLA.but(requests="short", heads=16, format=cache_format)
    call, scale = case.build(platform), torch.tensor(0.011, device=platform)
    q, indices = call["q"], call["indices"]
    if cache_format != "plain":
        q = attention_oracle.e4m3(q, scale, call["cache"].dtype)
        call["q"] = q.double() * scale
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=platform)
    batch = types.SimpleNamespace(
        qo_indptr=starts,
        paged_kv_indptr=pad((indices >= 0).sum(1).cumsum(0), (1, 0)).int(),
        paged_kv_indices=pad(indices[indices >= 0], (0, 99)),
        paged_kv_last_page_len=torch.ones_like(starts[1:]),
        attn_out_dtype=torch.bfloat16,
        work_meta_data=None,
        **dict.fromkeys(("num_prefills", "num_decodes", "num_decode_tokens", "max_query_len"), 1),
    )
    impl = types.SimpleNamespace(num_heads=16, sinks=None, kv_lora_rank=512, scale=call["scale"])
    impl.kv_cache_dtype = "fp8" if cache_format != "plain" else "auto"
    layer = types.SimpleNamespace(
        _q_scale=scale, _k_scale=call["cache_scale"][0] if cache_format != "plain" else scale
    )
    out, lse = ROCMAiterMLASparseImpl._forward_mla(impl, layer, q, call["cache"], batch, need_lse=need_lse)
    expected, expected_lse = case.answer(call)
    assert_rows_close(out, expected, 1e-2)
    if need_lse:
        torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2e-2)


def test_unified_attention(platform, cache_format, rocm_ops):
    from vllm.v1.attention.backends.rocm_aiter_unified_attn import RocmAiterUnifiedAttentionImpl

    case = ATTENTION.but(window=20, sinks=True, format=cache_format)
    cache_dtype = "auto" if cache_format == "plain" else "fp8"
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


@pytest.mark.parametrize(("card", "block"), [("gfx942", 1), ("gfx942", 64), ("gfx950", 64), ("gfx1250", 64)])
def test_the_indexers_scores_and_choice(platform, fp8, rocm_ops, monkeypatch, card, block):
    from vllm.v1.attention.ops import rocm_aiter_mla_sparse as sparse
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    # vLLM calls another module of AITER on each card.
    monkeypatch.setattr(sparse, f"_ON_{card.upper()}", True)
    monkeypatch.setattr(sparse, "_USE_FUSED_PAGED_MQA_LOGITS", card != "gfx1250")
    monkeypatch.setattr(sparse, "get_cdna_version", lambda: {"gfx942": 3, "gfx950": 4, "gfx1250": 5}[card])
    monkeypatch.setattr(rocm_ops, "is_gfx942_dsa_decode_top_k_enabled", lambda: card == "gfx942")
    case = IndexerCase(((2, 130), (2, 2), (2, 64)), 32, 128, fp8, fp8, block, exact=False)
    call = case.build(platform)
    expected, cache = case.answer(call), index_pages(call, preshuffle=block > 1)
    arguments = call["q"].unflatten(0, (3, 2)), cache, call["weights"], call["kv_lens"], call["block_table"]
    init_workspace_manager(torch.device(platform))
    try:
        paged = sparse.rocm_fp8_paged_mqa_logits(*arguments, None, expected.shape[1])
    finally:
        reset_workspace_manager()
    assert_scores_close(paged, expected)
    chosen = poisoned((6, 16), torch.int32, platform)
    rocm_ops.indexer_top_k_decode(paged, 2, call["kv_lens"], chosen, 16)
    assert torch.equal(
        chosen.long().sort().values, attention_oracle.best_positions(expected, 16).sort().values
    )

    pages = call["block_table"][0].long()
    keys = raw(call["cache"])[pages].flatten(0, 1)[:130].view(call["cache"].dtype)
    scales = call["scales"][pages].view(-1, 1)[:130]
    bounds = torch.tensor([[0, 0], [129, 130]], dtype=torch.int32, device=platform)
    flat = sparse.rocm_fp8_mqa_logits(call["q"][:2], (keys, scales), call["weights"][:2], *bounds)
    # vLLM does not ask for the scores outside a query's bounds.
    flat[0, 129] = -torch.inf
    assert_scores_close(flat, expected[:2, :130])
    rocm_ops.indexer_top_k_prefill(flat, *bounds, chosen[:2].fill_(-1), 16)
    assert torch.equal(chosen[:2].long().sort().values, attention_oracle.best_positions(expected[:2], 16))
