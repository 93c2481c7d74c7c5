"""Hopper's prefill on blockwise FP8 with FP8 inputs, where slots are wgmma's rows."""

import dataclasses

import pytest
import torch

import turnout
from ops.cases import Case, Draw
from ops.harness import Target, assert_same

pytestmark = pytest.mark.gpu
PREFILL = Target("cuda", "prefill")
# Around the ends of a warp's slots, of a slot block and of a tile.
COUNTS = [1, 8, 9, 16, 17, 63, 64, 65, 72, 73, 127, 128, 129, 192, 193, 300, 0]
BLOCKWISE = Case(
    "fp8", sum(COUNTS), len(COUNTS), top_k=1, hidden=384, intermediate=512, bias=False, input_precision="fp8"
)
CASES = [
    pytest.param(BLOCKWISE, marks=pytest.mark.sanitize),
    dataclasses.replace(BLOCKWISE, format="fp8_e8m0", hidden=128, activation="swiglu_oai", limit=1.5),
    dataclasses.replace(BLOCKWISE, format="fp8_tensor", hidden=1024, intermediate=640, dtype="fp16"),
    # The scheduler loads such a row's scales in two rounds.
    dataclasses.replace(BLOCKWISE, hidden=8320),
    dataclasses.replace(BLOCKWISE, hidden=256, intermediate=8320),
]


def with_counts(case):
    problem = case.build("cuda")
    ids = torch.repeat_interleave(torch.tensor(COUNTS, device="cuda"))
    problem.ids[:, 0] = ids[Draw("cuda").normal(len(ids)).argsort()]
    return problem


def assert_bits_of_other_tiles(problem):
    """A bias of zeros changes no value, but slot-major tiles take none."""
    biased = problem.with_experts(down_bias=problem.x.new_zeros(problem.experts.down.shape[:2]))
    assert "slot-major" in str(PREFILL.plan(problem))
    assert "slot-major" not in str(PREFILL.plan(biased))
    assert_same("the bits", PREFILL.check(problem), PREFILL.run(biased), ("tokens", "channels"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_count_of_slots(case):
    assert_bits_of_other_tiles(with_counts(case))


@pytest.mark.parametrize("scales", [1, len(COUNTS)])
def test_static_input_scales(scales):
    draw = Draw("cuda")
    static = draw.uniform(0.01, 0.03, scales), draw.uniform(0.02, 0.06, scales)
    assert_bits_of_other_tiles(with_counts(BLOCKWISE).with_experts(input_scales=static))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scales_in_16_bits(dtype):
    problem = with_counts(BLOCKWISE)
    gate_up, down = (
        turnout.Weight.fp8(each.values, each.scales.to(dtype))
        for each in (problem.experts.gate_up, problem.experts.down)
    )
    assert_bits_of_other_tiles(problem.with_experts(gate_up=gate_up, down=down))


def test_a_large_batch_with_short_rows_and_the_trailing_combine():
    """On up to 144 SMs, the work tiles of both GEMMs have two row tiles each."""
    problem = dataclasses.replace(BLOCKWISE, tokens=9000, experts=8, top_k=4, hidden=896).build("cuda")
    problem.ids[::7, 0] = -1
    assert "the combine starts while down runs" in str(PREFILL.plan(problem))
    assert_bits_of_other_tiles(problem)


def test_a_token_that_is_not_finite_spoils_no_other():
    problem = with_counts(BLOCKWISE)
    clean = PREFILL.check(problem)
    problem.x[::5, 3] = float("nan")
    spoilt = PREFILL.run(problem)
    assert spoilt[::5].isnan().all()
    clean[::5] = float("nan")
    assert_same("the other tokens", spoilt, clean, ("tokens", "channels"))
