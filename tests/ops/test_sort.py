"""The GPU's ways to sort slots, the work fused into its launch, and the order that kernels take tiles in."""

import functools

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw
from ops.harness import assert_accurate, same_bits


def _routed(problem):
    """Skewed logits, the problem that they route, and the tokens whose choice is clear."""
    count = problem.experts.count
    logits = Draw("cuda").normal(len(problem.x), count) + torch.linspace(0, 4, count, device="cuda")
    ids, gates, clear = oracle.route(logits, problem.ids.shape[1])
    return logits, problem._replace(ids=ids, gates=gates), clear


# One warp, one block, blocks that each count every slot, and blocks that share their counts.
@pytest.mark.parametrize("tokens", [1, 32, 33, 1366, 5461, 5462, 30000])
@pytest.mark.parametrize(("format", "experts"), [("dense", 37), ("mxfp4", 37), ("mxfp4", 600)])
def test_every_source_of_ids_gives_the_same_bits(gpu_target, format, experts, tokens):
    case = Case(format, tokens=tokens, experts=experts, top_k=3, hidden=64, intermediate=32)
    logits, problem, clear = _routed(case.build("cuda"))
    actual = gpu_target.run(problem, logits)
    assert_accurate(actual[clear], oracle.moe(*problem)[clear], problem.experts)
    ids, gates = turnout.route(logits, 3)
    for given in (ids, ids.long(), ids.T.contiguous().T):
        assert same_bits(gpu_target.run(problem._replace(ids=given, gates=gates)), actual)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_scales_for_each_expert_wait_for_the_routing(gpu_target, tokens):
    scales = (torch.linspace(0.01, 0.06, 6, device="cuda"),) * 2
    problem = Case("fp8", tokens=tokens, experts=6).build("cuda")
    logits, problem, _ = _routed(problem.with_experts(input_precision="fp8", input_scales=scales))
    gpu_target.check(problem, logits=logits)


@pytest.mark.parametrize(
    ("format", "input_precision"), [("dense", "native"), ("mxfp4", "native"), ("fp8", "fp8")]
)
def test_busy_and_idle_experts_in_turn(gpu_target, format, input_precision):
    """A decode block takes a busy expert's rows in several turns, each through all its tiles of slots."""
    counts = torch.tensor([70, 1, 33, 32, 0, 9, 150, 17] * 12)
    sizes = {"tokens": int(counts.sum()), "experts": len(counts), "top_k": 1, "hidden": 2080}
    problem = Case(format, **sizes, intermediate=1056, input_precision=input_precision).build("cuda")
    gpu_target.check(
        problem._replace(ids=torch.arange(len(counts)).repeat_interleave(counts)[:, None].cuda())
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["dense", "mxfp4"])
@pytest.mark.parametrize(("tokens", "hidden", "top_k"), [(9000, 64, 1), (130, 1088, 4), (150, 320, 11)])
def test_a_workspace_of_whole_cache_lines(gpu_target, format, tokens, hidden, top_k):
    """The combine then drops the slots' outputs from L2. With dense weights those end the workspace."""
    problem = Case(format, tokens=tokens, experts=12, top_k=top_k, hidden=hidden, intermediate=32).build(
        "cuda"
    )
    expected = gpu_target.check(problem)
    size, guard = gpu_target.plan(problem).workspace_bytes, 256
    memory = torch.empty(size + 2 * guard, dtype=torch.uint8, device="cuda")
    # A line that was dropped would read as it did a turn before.
    for byte in (0xFF, 0x01, 0x7F):
        memory.fill_(byte)
        actual = turnout.moe(*problem, workspace=memory[guard:-guard], kernel=gpu_target.kernel)
        assert same_bits(actual, expected)
        assert (memory[:guard] == byte).all()
        assert (memory[-guard:] == byte).all()


def _assert_same_back_to_back(steps, result):
    """A graph leaves no time between the steps, so a kernel that may start early does."""
    for step in steps:
        step()
        torch.cuda.synchronize()
    expected = result.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in steps:
            step()
    for _ in range(20):
        graph.replay()
        assert same_bits(result, expected)


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_call_waits_for_a_kernel_that_lets_it_start(gpu_target, tokens):
    """`route` does so at once, and takes its longest over 32 of 1024 experts."""
    problem = Case(tokens=tokens, experts=16).build("cuda")
    logits = Draw("cuda").normal(tokens, 1024)
    logits[:, :16] += 20
    ids, gates = turnout.route(logits, 32)
    problem = problem._replace(ids=ids[:, :2], gates=gates[:, :2])
    out = gpu_target.check(problem)
    steps = [
        lambda: ids.fill_(-1),
        lambda: turnout.route(logits, 32, out=(ids, gates)),
        lambda: turnout.moe(*problem, out=out, kernel=gpu_target.kernel),
    ]
    _assert_same_back_to_back(steps, out)


@pytest.mark.parametrize("tokens", [1, 8, 200])
@pytest.mark.parametrize(("format", "input_precision"), [("mxfp4", "native"), ("fp8", "fp8")])
def test_layers_in_place_in_one_workspace(gpu_target, format, input_precision, tokens):
    case = Case(format, tokens=tokens, experts=16, hidden=512, limit=2.0, input_precision=input_precision)
    problem = case.build("cuda")
    x = torch.empty_like(problem.x)
    workspace = torch.empty(gpu_target.plan(problem).workspace_bytes, dtype=torch.uint8, device="cuda")
    options = {"out": x, "workspace": workspace, "kernel": gpu_target.kernel}
    layers = [
        functools.partial(turnout.moe_from_logits, x, problem.experts, logits, 2, **options)
        for logits in Draw("cuda").normal(8, tokens, 16)
    ]
    _assert_same_back_to_back([lambda: x.copy_(problem.x), *layers], x)
    assert x.isfinite().all()
