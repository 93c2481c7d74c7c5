"""`load_layer(tp=, ep=)`, one rank after another in one process."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import turnout
from models.quantized import CHECKPOINTS
from models.support import DEVICES, LAYER, assert_close, block_of, run, stock_case

DENSE = ["gpt_oss", "granitemoe", "deepseek_v2", "qwen2_moe"]


def load_ranks(folder, layer, tp, ep, **options):
    places = itertools.product(range(tp), range(ep))
    return [turnout.load_layer(folder, layer, tp=(t, tp), ep=(e, ep), **options) for t, e in places]


def assert_ranks_sum_to_the_block(folder, model, tp, ep, device="cpu"):
    x, expected = stock_case(block_of(model, -1))
    ranks = load_ranks(folder, len(model.model.layers) - 1, tp, ep, device=device)
    assert_close(sum(run(rank, x).double() for rank in ranks), expected, narrowest=x.shape[1])


@pytest.mark.parametrize("name", [*DENSE, *CHECKPOINTS])
@settings(max_examples=3)
@given(sizes=st.tuples(st.integers(1, 16), st.integers(1, 8)).filter(lambda sizes: sizes[0] * sizes[1] <= 24))
@example(sizes=(4, 1))
@example(sizes=(2, 3))
def test_ranks_sum_to_the_whole(saved, quantized, name, sizes):
    assert_ranks_sum_to_the_block(*(saved(name) if name in DENSE else quantized(name)), *sizes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", [(16, 1), (1, 8), (3, 2)], ids=str)
@pytest.mark.parametrize("name", ["openai-mxfp4", "deepseek-v3-fp8", "modelopt-deepseek-nvfp4"])
def test_empty_and_unequal_ranks(quantized, name, sizes, device):
    assert_ranks_sum_to_the_block(*quantized(name), *sizes, device)


@pytest.mark.parametrize("name", ["openai-mxfp4", "deepseek-v3-fp8", "compressed-int4", "compressed-nvfp4"])
def test_cuts_are_those_of_shard(quantized, name):
    folder, _ = quantized(name)
    whole = turnout.load_layer(folder, LAYER).experts
    ep = (1, 2) if name == "openai-mxfp4" else (0, 1)
    for rank in range(4):
        read = turnout.load_layer(folder, LAYER, tp=(rank, 4), ep=ep).experts
        cut = whole.shard(tp=(rank, 4), ep=ep)
        assert torch.equal(read.gate_up.dequantize(), cut.gate_up.dequantize())
        assert torch.equal(read.down.dequantize(), cut.down.dequantize())
        assert (read.down_bias is None) == (cut.down_bias is None)
        assert read.down.values.untyped_storage().nbytes() == cut.down.values.nbytes


def test_gpt_oss_at_tp8_is_cut_into_whole_blocks(saved):
    folder, _ = saved("gpt_oss", hidden_size=32, intermediate_size=2880, num_local_experts=3)
    blocks = [rank.experts.intermediate / 32 for rank in load_ranks(folder, LAYER, 8, 1, device="meta")]
    assert blocks == [12, 12, 11, 11, 11, 11, 11, 11]


def test_explicit_expert_map(saved):
    folder, model = saved("qwen2_moe")
    maps = [[2, -1, 0, -1, -1, 1], torch.tensor([-1, 1, -1, 0, 2, -1]), [-1] * 6]
    ranks = [turnout.load_layer(folder, LAYER, ep=(n, 3), expert_map=each) for n, each in enumerate(maps)]
    assert ranks[0].experts.expert_map.tolist() == maps[0]
    x, expected = stock_case(block_of(model))
    assert_close(sum(run(rank, x).double() for rank in ranks), expected)
    assert_close(run(turnout.load_layer(folder, LAYER, expert_map=[5, 4, 3, 2, 1, 0]), x), expected)
