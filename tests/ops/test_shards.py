"""The ranks of a sharded layer sum to the whole."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import turnout
from ops.cases import DTYPES, FORMATS, GATE_LAYOUTS, VARIANTS, Case, Draw, solved
from ops.harness import Target, assert_accurate
from turnout import Weight


def _shards(experts, tp=1, ep=1):
    return [experts.shard(tp=(i, tp), ep=(j, ep)) for i, j in itertools.product(range(tp), range(ep))]


def _run(target, problem, shard):
    """A rank that the forced kernel refuses, such as an empty one, runs on the plan's own choice."""
    refused = target.refusal(shard, *problem.ids.shape, problem.x.dtype)
    return (Target(target.device) if refused else target).run(problem._replace(experts=shard))


def _check_sum(target, problem, expected, tp=1, ep=1):
    target.plan(problem)
    shards = _shards(problem.experts, tp, ep)
    total = sum(_run(target, problem, shard).double() for shard in shards)
    assert_accurate(total, expected, shards[-1], problem.x.dtype)
    return shards


def test_gpt_oss_at_tp_2_4_and_8(target):
    sizes = {"tokens": 1, "experts": 1, "top_k": 1, "hidden": 2880, "intermediate": 2880}
    problem, expected = solved(
        Case(**sizes, activation="swiglu_oai", gate_layout="interleaved"), target.device
    )
    for tp in (2, 4, 8):
        shards = _check_sum(target, problem, expected, tp)
    assert [shard.intermediate // 32 for shard in shards] == [12, 12, 11, 11, 11, 11, 11, 11]


def test_fp8_cut_inside_a_block(target):
    shards = _check_sum(target, *solved(Case("fp8", hidden=256, intermediate=768), target.device), tp=4)
    assert [shard.intermediate for shard in shards] == [192] * 4


def test_nvfp4_in_unequal_ranks(target):
    shards = _check_sum(target, *solved(Case("nvfp4", hidden=128, intermediate=1856), target.device), tp=8)
    assert [shard.intermediate for shard in shards] == [256] * 2 + [224] * 6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
def test_clamped_mxfp4_at_tp_2(target, gate_layout, dtype):
    case = Case(dtype=dtype, activation="swiglu_oai", gate_layout=gate_layout, limit=1.0)
    _check_sum(target, *solved(case, target.device), tp=2)


@pytest.mark.sanitize
def test_empty_ranks(target):
    shards = _check_sum(target, *solved(Case(experts=2, intermediate=64), target.device), tp=3, ep=3)
    assert (shards[-1].count, shards[-1].intermediate) == (0, 0)


@pytest.mark.parametrize("format", FORMATS)
def test_every_tp_and_ep_size(auto, format):
    problem, expected = solved(Case(format, tokens=6, experts=7, hidden=128, intermediate=448), auto.device)
    for tp, ep in [*((tp, 1) for tp in range(1, 17)), *((1, ep) for ep in range(2, 9)), (3, 5)]:
        total = sum(
            turnout.moe(*problem._replace(experts=shard)).double()
            for shard in _shards(problem.experts, tp, ep)
        )
        assert_accurate(total, expected, problem.experts, problem.x.dtype)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_ranks_with_fp8_inputs_match_their_own_oracles(target, format, static):
    problem, _ = solved(Case(format, hidden=256, intermediate=768, input_precision="fp8"), target.device)
    if static:
        draw = Draw(target.device)
        problem = problem.with_experts(
            input_scales=(draw.uniform(2, 4, 1) / 448, draw.uniform(2, 9, 4) / 448)
        )
    for tp, ep in [((0, 4), (0, 1)), ((1, 4), (1, 2)), ((15, 16), (0, 1)), ((2, 5), (0, 3))]:
        target.check(problem._replace(experts=problem.experts.shard(tp=tp, ep=ep)))


@st.composite
def cases(draw, formats):
    format = draw(st.sampled_from(formats))
    unit = {"dense": 8, "nvfp4": 16}.get(format, 32)
    return Case(
        format,
        tokens=4,
        experts=draw(st.integers(2, 9)),
        hidden=64,
        intermediate=unit * draw(st.integers(1, 640 // unit)),
        gate_layout=draw(st.sampled_from(GATE_LAYOUTS)),
    )


@settings(max_examples=40)
@given(case=cases(FORMATS + VARIANTS), tp=st.integers(1, 16), ep=st.integers(1, 8))
def test_ranks_sum_to_the_whole_exactly(case, tp, ep):
    """In float64, so that one changed weight would show."""
    problem = case.build("cpu")
    shards = _shards(problem.experts, tp, ep)
    total = sum(oracle.moe(*problem._replace(experts=shard)) for shard in shards)
    assert oracle.row_errors(total, oracle.moe(*problem)).max() < 1e-12
    widths = [shard.intermediate for shard in shards[::ep]]
    assert sum(widths) == case.intermediate
    assert max(widths) - min(widths) < 64
    assert sum(width % 32 != 0 for width in widths) <= 1


@settings(max_examples=10)
@given(case=cases(FORMATS + VARIANTS), tp=st.integers(1, 16), ep=st.integers(1, 8))
def test_any_sharding_runs(auto, case, tp, ep):
    _check_sum(auto, *solved(case, auto.device), tp, ep)


def test_a_shard_of_a_shard_with_its_own_map_and_scales():
    problem = Case("nvfp4", experts=6, top_k=3).build("cpu")
    weight = problem.experts.gate_up
    both = torch.stack((weight.global_scale, weight.global_scale * 3), dim=1)
    problem = problem.with_experts(
        gate_up=Weight.nvfp4(weight.values, weight.scales, both),
        expert_map=torch.tensor([5, -3, 0, 6, 2, 1, 3, 4], dtype=torch.int32),
    )
    shards = [inner for outer in _shards(problem.experts, 2, 2) for inner in _shards(outer, 2, 2)]
    total = sum(oracle.moe(*problem._replace(experts=shard)) for shard in shards)
    assert oracle.row_errors(total, oracle.moe(*problem)).max() < 1e-12


def test_static_input_scales_follow_their_experts():
    problem = Case(input_precision="fp8").build("cpu")
    problem = problem.with_experts(input_scales=(torch.tensor([1, 2, 4, 8]) / 448, torch.tensor(0.01)))
    total = sum(oracle.moe(*problem._replace(experts=shard)) for shard in _shards(problem.experts, ep=3))
    assert oracle.row_errors(total, oracle.moe(*problem)).max() < 1e-12


@pytest.mark.parametrize("format", FORMATS)
def test_a_shard_holds_only_its_own_bytes(format):
    experts = Case(format, experts=4, hidden=128, intermediate=512).build("cpu").experts
    for shard, share in ((experts.shard(tp=(0, 4)), 4), (experts.shard(ep=(1, 2)), 2)):
        weights = [held for weight in (shard.gate_up, shard.down) for held in (weight.values, weight.scales)]
        tensors = [each for each in (*weights, shard.gate_up_bias, shard.down_bias) if each is not None]
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
        assert shard.nbytes == pytest.approx(experts.nbytes / share, rel=0.02)
