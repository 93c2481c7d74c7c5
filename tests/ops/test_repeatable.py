"""The same input gives the same bits: again, in another batch, in a graph, and beside other work."""

import concurrent.futures
import contextlib
import itertools

import pytest
import torch

import oracle
import turnout
from ops.cases import FORMATS, Case, Draw, solved
from ops.harness import POISON, assert_accurate, captured, same_bits
from turnout import Weight


@pytest.mark.parametrize("tokens", [2, 120])
@pytest.mark.parametrize("format", FORMATS)
def test_the_same_call_twice(target, format, tokens):
    problem, expected = solved(Case(format, tokens=tokens, experts=6, top_k=4, hidden=512), target.device)
    first = target.check(problem, expected)
    assert all(same_bits(turnout.moe(*problem, kernel=target.kernel), first) for _ in range(4))


@pytest.mark.parametrize("input_precision", ["native", "fp8"])
def test_other_experts_scales_change_no_bits(gpu_target, input_precision):
    """The rows that pad a ragged tile hold whatever the block's last work tile left in shared memory."""
    sizes = {"tokens": 1024, "experts": 128, "top_k": 1, "hidden": 416, "intermediate": 288}
    problem = Case(input_precision=input_precision, **sizes).build("cuda")
    odd = problem.ids[:, 0] % 2 == 1
    before = gpu_target.check(problem)
    for weight in (problem.experts.gate_up, problem.experts.down):
        weight.scales[::2, :, 1::2] -= 40
    assert same_bits(gpu_target.check(problem)[odd], before[odd])


def test_thread_count_changes_no_bits():
    problem, expected = solved(Case(tokens=120, experts=6, top_k=4, hidden=512), "cpu")
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(turnout.moe(*problem))
    finally:
        torch.set_num_threads(threads)
    assert_accurate(results[0], expected, problem.experts)
    assert all(same_bits(each, results[0]) for each in results)


@pytest.mark.parametrize(
    ("format", "input_precision"), [*((each, "native") for each in FORMATS), ("mxfp4", "fp8"), ("fp8", "fp8")]
)
def test_batch_invariant(targets, format, input_precision):
    case = Case(format, tokens=300, top_k=3, hidden=512, input_precision=input_precision)
    problem, expected = solved(case, targets[0].device)
    for target in targets:
        tokens = 150 if target.kernel == "decode" else 300
        if target.refusal(problem.experts, tokens, 3, problem.x.dtype, batch_invariant=True):
            continue
        whole = target.check(problem.rows(slice(tokens)), expected[:tokens], batch_invariant=True)
        for rows in (slice(1), slice(77, 78), slice(5, 9), slice(3, 150, 7), slice(60, 150)):
            assert same_bits(target.run(problem.rows(rows), batch_invariant=True), whole[rows]), (
                target,
                rows,
            )


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", range(2080, 2336, 32))
def test_batch_invariant_wherever_a_row_ends_in_a_stage(hidden):
    """Hopper's narrow tiles take long rows of MXFP4 in stages of 256 columns, and wide ones of 128."""
    # With two idle experts, the wide tile runs in the kernel that has both kinds of stage.
    problem = Case(tokens=70, experts=3, top_k=1, hidden=hidden, intermediate=2048).build("cuda")
    problem.ids.zero_()
    whole = turnout.moe(*problem, batch_invariant=True)
    assert_accurate(whole, oracle.moe(*problem), problem.experts)
    for tokens in (1, 32, 33):
        assert same_bits(turnout.moe(*problem.rows(slice(tokens)), batch_invariant=True), whole[:tokens])


def test_two_threads_on_two_streams(target):
    problem, expected = solved(Case(tokens=120, experts=6, top_k=4, hidden=512), target.device)
    batches = (slice(0, 3), slice(3, 120))
    alone = [target.check(problem.rows(rows), expected[rows]) for rows in batches]

    def repeat(rows):
        on_gpu = target.device == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            results = [
                turnout.moe(*problem.rows(rows), kernel=target.kernel) for _ in range(40 if on_gpu else 5)
            ]
            if on_gpu:
                torch.cuda.current_stream().synchronize()
        return results

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for results, first in zip(pool.map(repeat, batches), alone, strict=True):
            assert all(same_bits(each, first) for each in results)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("tokens", [1, 24, 200])
def test_beside_a_kernel_that_holds_most_of_the_gpu(gpu_target, tokens, in_place):
    """Blocks then start late or one after another. None may wait for one that has not started, nor read an x
    that the others have already replaced."""
    problem, expected = solved(Case(tokens=tokens, experts=8, top_k=4, hidden=1024, intermediate=512), "cuda")
    alone = gpu_target.check(problem, expected)
    rival = torch.cuda.Stream()
    # About 100 tiles with a long K: they leave a few SMs free, for about a millisecond.
    left, right = (torch.ones(rows, 1 << 17, dtype=torch.bfloat16, device="cuda") for rows in (1280, 2560))
    results = (problem.x if in_place else torch.full_like(problem.x, torch.nan)).repeat(20, 3, 1, 1)
    first_ended, rival_ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    leads = []
    for several in results:
        torch.cuda.synchronize()
        with torch.cuda.stream(rival):
            left @ right.T
            rival_ended.record()
        for number, out in enumerate(several):
            turnout.moe(out if in_place else problem.x, *problem[1:], out=out, kernel=gpu_target.kernel)
            if number == 0:
                first_ended.record()
        torch.cuda.synchronize()
        leads.append(first_ended.elapsed_time(rival_ended))
    assert max(leads) > 0.1, "every call waited for the rival's SMs"
    assert same_bits(results, alone.expand_as(results))


def test_a_thread_that_has_made_no_cuda_call(target):
    """It has no current context, which the driver's own functions need."""
    problem, expected = solved(Case(), target.device)
    workspace = torch.empty(target.plan(problem).workspace_bytes, dtype=torch.uint8, device=target.device)
    out = torch.full_like(problem.x, torch.nan)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(turnout.moe, *problem, out=out, workspace=workspace, kernel=target.kernel).result()
    assert_accurate(out, expected, problem.experts)


def test_chained_calls_share_a_workspace(target):
    """Each call reads what the one before it wrote, with nothing between them."""
    problem, _ = solved(Case(tokens=8, hidden=512, limit=2.0), target.device)
    workspace = torch.empty(target.plan(problem).workspace_bytes, dtype=torch.uint8, device=target.device)
    steps = [problem.x]
    for _ in range(6):
        steps.append(turnout.moe(*problem._replace(x=steps[-1]), workspace=workspace, kernel=target.kernel))
    for x, actual in itertools.pairwise(steps):
        assert_accurate(actual, oracle.moe(*problem._replace(x=x)), problem.experts)


@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_graph_replays_with_new_routing(gpu_target, format, tokens):
    problem = Case(format, tokens=tokens, experts=8, top_k=3).build("cuda")
    x, experts, ids, gates = problem
    logits = torch.zeros(tokens, 8, device="cuda")
    workspace = torch.empty(gpu_target.plan(problem).workspace_bytes, dtype=torch.uint8, device="cuda")
    apart, fused = torch.empty_like(x), torch.empty_like(x)

    def calls():
        options = {"workspace": workspace, "kernel": gpu_target.kernel}
        turnout.route(logits, 3, out=(ids, gates))
        turnout.moe(x, experts, ids, gates, out=apart, **options)
        turnout.moe_from_logits(x, experts, logits, 3, out=fused, **options)

    graph, draw = captured(calls), Draw("cuda", 1)
    for skew in (0, 100, 0):
        x.copy_(draw.normal(*x.shape))
        logits.copy_(draw.normal(tokens, 8) + skew * (torch.arange(8, device="cuda") > 4))
        if skew:
            workspace.fill_(POISON)
        graph.replay()
        expected = oracle.moe(x, experts, *oracle.route(logits, 3)[:2])
        assert_accurate(apart, expected, experts)
        assert_accurate(fused, expected, experts)


def test_a_run_allocates_nothing(gpu_target):
    problem, expected = solved(Case(), "cuda")
    workspace = torch.empty(gpu_target.plan(problem).workspace_bytes, dtype=torch.uint8, device="cuda")
    out = torch.empty_like(problem.x)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    turnout.moe(*problem, out=out, workspace=workspace, kernel=gpu_target.kernel)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert_accurate(out, expected, problem.experts)


@pytest.mark.parametrize("copied", [False, True], ids=["borrowed", "copied"])
def test_refresh_after_loading_far_larger_scales(target, copied):
    """Engines make their weights over empty tensors, capture graphs, and only then load or reload."""
    loaded = Case(bias=False).build(target.device)
    loaded.experts.gate_up.scales.add_(60)
    loaded.x.mul_(2.0**-60)
    blocks = torch.zeros_like(loaded.experts.gate_up.values)
    scales = torch.full_like(loaded.experts.gate_up.scales, 120)
    scales = scales.mT.contiguous().mT if copied else scales
    problem = loaded.with_experts(gate_up=Weight.mxfp4(blocks, scales))
    workspace = torch.empty(target.plan(problem).workspace_bytes, dtype=torch.uint8, device=target.device)
    out = torch.empty_like(problem.x)

    def call():
        turnout.moe(*problem, out=out, workspace=workspace, kernel=target.kernel)

    run = captured(call).replay if target.device == "cuda" else call
    run()
    assert (out == 0).all()
    blocks.copy_(loaded.experts.gate_up.values)
    scales.copy_(loaded.experts.gate_up.scales)
    problem.experts.gate_up.refresh()
    run()
    assert_accurate(out, oracle.moe(*loaded), problem.experts)
