"""A caller's CUDA context stays, and a green context's grids fit its SMs."""

import concurrent.futures
import ctypes
import json

import pytest
import torch

import turnout
from ops.attention_cases import ATTENTION, MLA, IndexerCase
from ops.attention_harness import AttentionTarget
from ops.cases import Case, solved
from ops.decode_layer import DecodeLayer
from ops.harness import Target, assert_accurate, captured, on_hopper
from ops.linear_harness import LinearCase, LinearTarget
from ops.rope_harness import Rope, check_rope_attention

pytestmark = pytest.mark.gpu
SMS = 16


def _current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def _on_a_new_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture
def green():
    torch.zeros(1, device="cuda")
    yield torch.cuda.GreenContext.create(SMS, 0)
    torch.cuda.synchronize()


def test_a_threads_first_call_keeps_its_context(green):
    problem, expected = solved(Case(), "cuda")
    torch.cuda.synchronize()

    def work():
        torch.cuda.set_device(0)
        green.set_context()
        try:
            before = _current_context()
            out = turnout.moe(*problem)
            torch.cuda.synchronize()
            return before, _current_context(), out
        finally:
            green.pop_context()

    before, after, out = _on_a_new_thread(work)
    assert before == after != _current_context()
    assert_accurate(out, expected, problem.experts)


def test_a_thread_with_no_context_can_call():
    problem, expected = solved(Case(), "cuda")
    out, workspace = torch.empty_like(problem.x), torch.empty(1 << 22, dtype=torch.uint8, device="cuda")
    _on_a_new_thread(lambda: turnout.moe(*problem, out=out, workspace=workspace))
    assert_accurate(out, expected, problem.experts)


def _persistent_grids(work, path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(path))
    names = [f"{name}_kernel" for name in ("decode", "prefill", "paged", "decode_attention", "mla")]
    events = json.loads(path.read_text())["traceEvents"]
    return [
        each["args"]["grid"][0]
        for each in events
        if each.get("cat") == "kernel" and any(name in each["name"] for name in names)
    ]


@pytest.mark.parametrize("how", ["context", "stream"])
def test_grids_fit_a_green_context(green, how, tmp_path):
    if not on_hopper("cuda"):
        pytest.skip("only Hopper's kernels have a block for each SM")

    def work():
        for kernel, tokens in (("decode", 1), ("decode", 19), ("prefill", 300)):
            Target("cuda", kernel).check_case(Case(tokens=tokens))
        for case in (ATTENTION, MLA, MLA.but(requests="decode")):
            AttentionTarget("cuda").check_case(case)
        AttentionTarget("cuda", "portable").check_case(ATTENTION)
        index = IndexerCase().build("cuda")
        assert torch.equal(AttentionTarget("cuda").scores(index).double(), IndexerCase().answer(index))

    work()
    torch.cuda.synchronize()
    if how == "stream":
        with torch.cuda.stream(green.Stream()):
            grids = _persistent_grids(work, tmp_path / "trace.json")
    else:
        green.set_context()
        try:
            grids = _persistent_grids(work, tmp_path / "trace.json")
        finally:
            green.pop_context()
    assert len(grids) == 6
    assert max(grids) == SMS


def test_a_graph_captured_on_a_green_stream(green):
    problem, expected = solved(Case(), "cuda")
    out, workspace = torch.empty_like(problem.x), torch.empty(1 << 22, dtype=torch.uint8, device="cuda")
    captured(lambda: turnout.moe(*problem, out=out, workspace=workspace), green.Stream()).replay()
    torch.cuda.synchronize()
    assert_accurate(out, expected, problem.experts)


def test_clusters_and_a_whole_layer_fit_a_green_context(green):
    """Long K and many keys ask for the largest clusters, which 16 SMs may not be able to hold."""
    with torch.cuda.stream(green.Stream()):
        for tokens, rows, columns in ((1, 5000, 1024), (40, 128, 16384), (40, 5000, 1024)):
            for format in ("dense", "transposed", "mxfp4"):
                LinearTarget("cuda").check_case(LinearCase(format, tokens, rows, columns, step="add_norm"))
        target = AttentionTarget("cuda", "hopper" if on_hopper("cuda") else None)
        check_rope_attention(target, Rope().attention(ATTENTION.but(requests=((1, 4000),)), "cuda"))
        for tokens in (1, 20):
            layer = DecodeLayer("cuda", tokens)
            layer.run()
            layer.check()
