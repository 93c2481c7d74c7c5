"""Turnout's experts in vLLM's modular MoE, rank by rank: layouts, load balancing and deferred sums."""

import contextlib
import dataclasses
import functools
import math
from unittest import mock

import pytest
import torch

import oracle
from engines.all_to_all import FUSED_MOE, as_data_parallel_rank
from engines.calls import assert_rows_close, replayed
from engines.ranks import NATIVE_INPUTS, as_tensor_parallel_rank, each_rank, in_forward
from engines.test_vllm_moe import FOUR_HEADS, TOLERANCE, GptOss, bare_layer, method_of, quantised_qwen
from models.support import block_of, stock_case
from ops.cases import Case, Draw

# name: (the back end, vLLM's kernel config)
LAYOUTS = {
    "gathered": ("allgather_reducescatter", {}),
    "plain": ("deepep_high_throughput", {}),
    "padded": ("deepep_v2", {}),
    "expanded": ("deepep_v2", {"deepep_v2_do_expand": True}),
    "batched": ("deepep_low_latency", {}),
}
CAPACITY = 24
FP8_INPUTS = {"turnout": {"input_precision": "fp8"}}


def ranks(layout, folder, device, size, **options):
    back_end, kernel_config = LAYOUTS[layout]
    defaults = {"enable_expert_parallel": True, "max_num_batched_tokens": CAPACITY, "max_num_seqs": 4}
    as_rank = functools.partial(as_data_parallel_rank, back_end)
    return each_rank(folder, device, size, as_rank, kernel_config=kernel_config, **defaults | options)


def step(layout, module, config, *arguments):
    """A function that runs `module` on what the arguments then hold. vLLM never captures the plain layout."""
    call = functools.partial(in_forward, module, config, *arguments)
    return call if layout == "plain" else replayed(call, arguments[0].device.type)


def loaded_layer(problem, shard, **options):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    if shard.down.format == "fp8":
        options["quant_config"] = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    layer = bare_layer(problem, **options)
    held = layer.routed_experts
    for prefix, weight in (("w13", shard.gate_up), ("w2", shard.down)):
        getattr(held, f"{prefix}_weight").copy_(weight.values)
        if weight.scales is not None:
            getattr(held, f"{prefix}_weight_scale_inv").copy_(weight.scales)
    held.quant_method.process_weights_after_loading(held)
    return layer


def routings(problem):
    """Overwrites the problem's tokens and choices. A token that vLLM marks as padding has ids of -1."""
    x, experts, ids, _ = problem
    draw, (tokens, top_k) = Draw(x.device.type, 1), ids.shape
    even = draw.ids(tokens, experts.count, top_k)
    # These fill some experts, and leave other ranks with nothing.
    first = torch.arange(top_k, device=x.device).expand(tokens, top_k)
    for chosen, real in (
        (even, 3),
        (first, tokens),
        (even, 0),
        (experts.count - 1 - first, tokens),
        (even, tokens),
    ):
        x.copy_(draw.normal(*x.shape))
        ids.copy_(chosen)
        x[real:], ids[real:] = math.nan, -1
        yield


def assert_follows_routings(run, problem, shard, tolerance, **options):
    for _ in routings(problem):
        actual, expected = run(), oracle.moe(*problem._replace(experts=shard), **options)
        if expected.any():
            assert_rows_close(actual, expected, tolerance)
        else:
            assert not actual.any()


@pytest.mark.parametrize(
    ("case", "size"),
    [
        # DeepEP widens these rows.
        (Case("dense", tokens=CAPACITY, experts=12, top_k=3, bias=False), 4),
        (Case("fp8", tokens=7, experts=8, hidden=384, intermediate=256, bias=False), 2),
        (Case("fp8", experts=8, hidden=384, intermediate=256, bias=False, input_precision="fp8"), 2),
    ],
    ids=["bf16", "fp8-weights", "fp8-inputs"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_rank_gives_its_experts_part(platform, saved, layout, case, size):
    problem, is_fp8 = case.build(platform), case.input_precision == "fp8"
    settings = FP8_INPUTS if is_fp8 else NATIVE_INPUTS
    for rank, (_, config) in enumerate(
        ranks(layout, saved("mixtral")[0], platform, size, additional_config=settings)
    ):
        shard = problem.experts.shard(ep=(rank, size))
        layer = loaded_layer(problem, shard)
        experts = layer.routed_experts.quant_method.moe_kernel.fused_experts
        assert type(experts).__name__ == (
            "TurnoutBatchedExperts" if layout == "batched" else "TurnoutExperts"
        )
        apply, arrived = experts.apply, set()

        def poisoned(output, hidden_states, apply=apply, arrived=arrived, **others):
            arrived.add(hidden_states.dtype)
            apply(output=output.fill_(math.nan), hidden_states=hidden_states, **others)

        experts.apply = poisoned
        run = step(layout, layer, config, problem.x, problem.gates)
        assert_follows_routings(run, problem, shard, 6e-2 if is_fp8 else TOLERANCE)
        assert arrived == {torch.float8_e4m3fn if is_fp8 else torch.bfloat16}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gates_that_scale_the_input_apply_once(platform, saved, layout):
    problem = Case("dense", top_k=1, bias=False).build(platform)
    for rank, (_, config) in enumerate(ranks(layout, saved("mixtral")[0], platform, 2)):
        shard = problem.experts.shard(ep=(rank, 2))
        layer = loaded_layer(problem, shard, apply_router_weight_on_input=True)
        run = step(layout, layer, config, problem.x, problem.gates)
        # vLLM rounds the gate and the scaled input.
        assert_follows_routings(run, problem, shard, 2 * TOLERANCE, gate_input=True)


@pytest.mark.parametrize("layout", ["gathered", "batched"])
def test_gpt_oss_loads_at_its_own_width(platform, saved, tmp_path, layout):
    case, total = GptOss(saved, tmp_path, 192), 0
    for model, config in ranks(layout, case.folders["mxfp4"], platform, 2):
        block = block_of(model, 0)
        assert block.experts.routed_experts.w2_weight.shape == (4, 192, 2880 // 2)
        total += step(layout, block, config, case.x.to(platform))().double().cpu()
    assert_rows_close(total, case.answer(platform, case.experts), TOLERANCE)


@pytest.mark.parametrize(("layout", "by_expert"), [("gathered", False), ("gathered", True), ("padded", True)])
def test_each_rank_adds_the_shared_expert(platform, saved, layout, by_expert):
    """The padded layout's back end runs it while the results travel."""
    problem = Case("dense", bias=False).build(platform)
    each = ranks(layout, saved("mixtral")[0], platform, 2, enable_expert_parallel=by_expert)
    for rank, (_, config) in enumerate(each):
        shard = problem.experts.shard(**{"ep" if by_expert else "tp": (rank, 2)})
        layer = loaded_layer(problem, shard, shared_experts=torch.nn.Tanh())
        assert layer.routed_experts.quant_method.mk_can_overlap_shared_experts == (layout == "padded")
        expected = oracle.moe(*problem._replace(experts=shard)) + problem.x.double().tanh()
        assert_rows_close(step(layout, layer, config, problem.x, problem.gates)(), expected, TOLERANCE)


def _first_replica(topk_ids, logical_to_physical_map, **_):
    return logical_to_physical_map[topk_ids.long(), 0].to(topk_ids.dtype)


@pytest.mark.parametrize("layout", [None, "padded", "batched"])
def test_load_balancing_moves_experts_between_replays(platform, saved, tmp_path, layout):
    """Six experts in eight places on two ranks, whose weights are overwritten as vLLM's balancer does it."""
    folder, stock = quantised_qwen(saved, tmp_path, "fp8-block")
    x, expected = stock_case(stock)
    placements = [0, 1, 2, 3, 4, 5, 0, 1], [5, 3, 3, 4, 2, 0, 1, 5]

    @contextlib.contextmanager
    def as_rank(config, rank, size):
        # Set late, since vLLM refuses this on a CPU, where its router also maps no ids.
        config.parallel_config.enable_eplb, config.parallel_config.eplb_config.num_redundant_experts = True, 2
        mapping = mock.patch(
            f"{FUSED_MOE}.router.base_router.eplb_map_to_physical_and_record", _first_replica
        )
        parallel = as_tensor_parallel_rank
        if layout is not None:
            parallel = functools.partial(as_data_parallel_rank, LAYOUTS[layout][0])
        with parallel(config, rank, size), mapping if platform == "cpu" else contextlib.nullcontext():
            yield

    def both_ranks():
        options = {"enable_expert_parallel": True, "max_num_batched_tokens": CAPACITY, "max_num_seqs": 4}
        for model, config in each_rank(folder, platform, 2, as_rank, **options):
            yield block_of(model, 0), config

    held = [
        [each.view(torch.uint8) for each in block.experts.get_expert_weights()] for block, _ in both_ranks()
    ]
    by_expert = [torch.cat(parts)[:6] for parts in zip(*held, strict=True)]
    totals = torch.zeros(len(placements), *x.shape, dtype=torch.float64)
    for rank, (block, config) in enumerate(both_ranks()):
        places, replicas, load = (
            torch.zeros(1, *shape, dtype=torch.int64, device=platform) for shape in ((6, 2), (6,), (8,))
        )
        block.experts.set_eplb_state(0, load, places, replicas.add_(1))
        state = block.experts.eplb_state
        state.should_record_tensor = torch.tensor(True, device=platform)
        state.num_unpadded_tokens_tensors = [torch.tensor(len(x), dtype=torch.int32, device=platform)]
        run = step(layout, block, config, x.to(platform))
        for total, placement in zip(totals, placements, strict=True):
            for expert in range(6):
                mine = [place for place, each in enumerate(placement) if each == expert]
                places[0, expert], replicas[0, expert] = torch.tensor([mine[-1], mine[0]]), len(mine)
            if placement is not placements[0]:
                for weight, source in zip(block.experts.get_expert_weights(), by_expert, strict=True):
                    weight.view(torch.uint8).copy_(source[placement[4 * rank : 4 * rank + 4]])
            total += run().double().cpu()
    for total in totals:
        assert_rows_close(total, expected, TOLERANCE)


@pytest.mark.parametrize("layout", ["gathered", "batched"])
def test_a_new_expert_map_is_followed(platform, saved, layout):
    """The batched layout's rows arrive by local expert, whatever the map says."""
    problem = Case("dense", bias=False).build(platform)
    for rank, (_, config) in enumerate(ranks(layout, saved("mixtral")[0], platform, 2)):
        shard = problem.experts.shard(ep=(rank, 2))
        layer = loaded_layer(problem, shard)
        in_forward(layer, config, problem.x, problem.gates)
        layer.routed_experts._expert_map = shard.expert_map.flip(0)
        if layout == "gathered":
            shard = dataclasses.replace(shard, expert_map=shard.expert_map.flip(0))
        actual = in_forward(layer, config, problem.x, problem.gates)
        assert_rows_close(actual, oracle.moe(*problem._replace(experts=shard)), TOLERANCE)


def _combined(open_sum):
    rows = open_sum.expanded_idx_to_permuted_idx
    weighted = open_sum.gemm2_permuted[rows].double() * open_sum.expert_weights[..., None]
    return weighted.masked_fill(rows[..., None] < 0, 0).sum(1)


@pytest.mark.parametrize("gate_input", [False, True])
def test_a_deferred_combine_leaves_a_row_for_each_slot(platform, saved, gate_input):
    problem = Case("dense", intermediate=256, bias=False).build(platform)
    for rank, (_, config) in enumerate(each_rank(saved("mixtral", **FOUR_HEADS)[0], platform, 2)):
        shard = problem.experts.shard(tp=(rank, 2))
        layer = loaded_layer(problem, shard, apply_router_weight_on_input=gate_input)
        layer.moe_config.defer_moe_finalize(len(problem.x))

        # As the models do that fuse the sum, since the layer's operator returns only tensors.
        def summed(x, logits, layer=layer):
            return _combined(layer._forward_impl(x, logits, None))

        run = step(None, summed, config, problem.x, problem.gates)
        assert_follows_routings(run, problem, shard, TOLERANCE, gate_input=gate_input)


def test_fused_routing_defers_up_to_the_models_limit(platform, saved):
    folder, stock = saved("mixtral", **FOUR_HEADS)
    (x, expected), total = stock_case(block_of(stock)), 0
    x = x.to(platform)
    for model, config in each_rank(folder, platform, 2):
        block = block_of(model)
        assert method_of(block).is_monolithic
        block.experts.moe_config.defer_moe_finalize(len(x))
        run = functools.partial(in_forward, block.experts._forward_impl, config)
        total += _combined(run(x, block.gate(x)[0], None)).cpu()
        longer = x.repeat(2, 1)
        assert run(longer, block.gate(longer)[0], None).shape == longer.shape
    assert_rows_close(total, expected, TOLERANCE)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"all2all_backend": "moonep"}, "--all2all-backend is moonep"),
        ({"all2all_backend": "deepep_low_latency"}, "Turnout is not tuned for the batched layout"),
        ({"enable_elastic_ep": True}, "expert parallelism is elastic"),
        ({"enable_eplb": True}, "load balancing would not move its static input scales"),
        ({"_architecture": "ErgoForCausalLM"}, "the model normalises each expert's output"),
    ],
    ids=str,
)
def test_what_stays_with_vllm(platform, saved, monkeypatch, changes, words):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    from turnout.integrations.vllm import moe

    for model, config in ranks("gathered", saved("mixtral")[0], platform, 2, additional_config=FP8_INPUTS):
        layer = block_of(model).experts.routed_experts
        layer.quant_config = Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="static")
        with monkeypatch.context() as patch:
            patch.setattr(config.attention_config, "backend", None)
            assert moe._method_for(layer) is not None
            for owner in (layer.moe_config.moe_parallel_config, config.parallel_config, config.model_config):
                for name in filter(functools.partial(hasattr, owner), changes):
                    patch.setattr(owner, name, changes[name])
            patch.setattr(moe, "logger", mock.Mock())
            assert moe._method_for(layer) is None
            assert words in moe.logger.warning_once.call_args.args[1]
