"""The GPU's ways to sort slots, the chores in its launch, and the order that kernels take tiles in."""

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw
from ops.harness import POISON, assert_accurate, same_bits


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
@pytest.mark.parametrize(("tokens", "hidden", "top_k"), [(9000, 64, 1), (130, 1088, 4), (150, 320, 11)])
def test_a_workspace_of_whole_cache_lines(gpu_target, tokens, hidden, top_k):
    """The combine then drops the slots' outputs from L2, and must drop nothing else."""
    problem = Case(tokens=tokens, experts=12, top_k=top_k, hidden=hidden, intermediate=32).build("cuda")
    problem.ids[::7, 0] = -1
    expected = gpu_target.check(problem)
    size, guard = gpu_target.plan(problem).workspace_bytes, 256
    memory = torch.full((size + 2 * guard,), POISON, dtype=torch.uint8, device="cuda")
    for _ in range(3):
        actual = turnout.moe(*problem, workspace=memory[guard:-guard], kernel=gpu_target.kernel)
        assert same_bits(actual, expected)
    assert (memory[:guard] == POISON).all()
    assert (memory[-guard:] == POISON).all()


@pytest.mark.parametrize("tokens", [1, 8, 200])
def test_a_call_waits_for_the_kernels_before_it(gpu_target, tokens):
    """Its first launch may start early. Here slow kernels write x and the logits just before."""
    problem = Case(tokens=tokens, experts=16, hidden=512).build("cuda")
    gpu_target.plan(problem)
    draw = Draw("cuda")
    wide, to_x, to_logits = (
        draw.normal(*shape).bfloat16() / 16 for shape in ((tokens, 2**16), (2**16, 512), (2**16, 16))
    )
    x, logits = wide @ to_x, wide @ to_logits

    def call():
        return turnout.moe_from_logits(x, problem.experts, logits, 2, kernel=gpu_target.kernel)

    torch.cuda.synchronize()
    expected = call()
    products = [(to_x, x), (to_logits, logits)]
    for order in (products, products[::-1]) * 5:
        x.fill_(torch.nan)
        logits.zero_()
        for weight, out in order:
            torch.mm(wide, weight, out=out)
        assert same_bits(call(), expected)
