"""Batches whose slot outputs overflow L2, which Hopper's prefill combines while its GEMMs still run."""

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw
from ops.harness import POISON, Target, assert_accurate, captured, same_bits

pytestmark = pytest.mark.gpu
PREFILL = Target("cuda", "prefill")
LARGE = {"tokens": 4100, "experts": 64, "top_k": 8, "hidden": 2048, "intermediate": 512}
CASES = [
    Case("dense", **LARGE),
    Case("dense", **LARGE | {"intermediate": 768}, bias=False),
    Case("dense", **LARGE | {"top_k": 12, "hidden": 1056}, dtype="fp16"),
    Case("fp8", **LARGE, input_precision="fp8"),
    Case("fp8", **LARGE | {"top_k": 6, "hidden": 2176}, input_precision="fp8", dtype="fp16"),
    Case("mxfp4", **LARGE | {"top_k": 4, "hidden": 2880, "intermediate": 384}),
    Case("mxfp4", **LARGE | {"top_k": 3, "hidden": 4128, "experts": 5}, input_precision="fp8"),
    Case("nvfp4", **LARGE | {"top_k": 1, "tokens": 20000}),
    Case("int4_zeros", **LARGE),
]


def _in_small_batches(problem):
    """These take the combine that follows the GEMMs."""
    parts = [problem.rows(slice(first, first + 200)) for first in range(0, len(problem.x), 200)]
    return torch.cat([turnout.moe(*part, kernel="prefill") for part in parts])


def _reroute(problem, routing):
    draw, (tokens, top_k), experts = Draw("cuda", 1), problem.ids.shape, problem.experts.count
    ids = draw.ids(tokens, experts, top_k)
    if routing == "skewed":
        ids = (draw.uniform(0, 1, tokens, top_k) ** 6 * experts).int()
    if routing == "sparse":
        ids = ids.where(draw.uniform(0, 1, tokens, top_k) < 0.2, -1)
    problem.ids.copy_(ids - experts * (routing == "none"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_large_batch_has_the_bits_of_small_ones(case):
    problem = case.build("cuda")
    assert "while down runs" in str(PREFILL.plan(problem))
    rows = slice(0, None, 257)
    actual = PREFILL.run(problem)
    assert_accurate(actual[rows], oracle.moe(*problem.rows(rows)), problem.experts)
    assert same_bits(actual, _in_small_batches(problem))


@pytest.mark.parametrize("case", CASES[:4], ids=str)
def test_replays_in_place_with_new_routing(case):
    """The second call finds the first one's progress in the workspace."""
    problem = case.build("cuda")
    workspace = torch.empty(PREFILL.plan(problem).workspace_bytes, dtype=torch.uint8, device="cuda")
    outs = torch.empty(2, *problem.x.shape, dtype=problem.x.dtype, device="cuda")
    graph = captured(
        lambda: [
            turnout.moe(out, *problem[1:], out=out, workspace=workspace, kernel="prefill") for out in outs
        ]
    )
    for routing in ("even", "skewed", "none", "sparse"):
        _reroute(problem, routing)
        outs.copy_(torch.stack((-problem.x, problem.x)))
        workspace.fill_(POISON // 2)
        graph.replay()
        assert same_bits(outs[1], _in_small_batches(problem)), routing


def test_beside_a_kernel_that_holds_most_of_the_gpu():
    """The few blocks that start are those that leave early, and the rest must take over."""
    problem = CASES[0].build("cuda")
    PREFILL.plan(problem)
    expected = _in_small_batches(problem)
    left, right = (torch.ones(rows, 1 << 17, dtype=torch.bfloat16, device="cuda") for rows in (1280, 2560))
    rival = torch.cuda.Stream()
    for _ in range(5):
        torch.cuda.synchronize()
        with torch.cuda.stream(rival):
            for _ in range(4):
                left @ right.T
        assert same_bits(turnout.moe(*problem, kernel="prefill"), expected)
