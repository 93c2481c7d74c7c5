"""Attention's addresses, strides, scratch and graphs, and that the same input gives the same bits."""

import concurrent.futures
import contextlib
import itertools
import math

import pytest
import torch

import turnout
from attention_oracle import raw
from ops.attention_cases import ATTENTION, MLA, OPERATIONS, SPARSE_MLA, poisoned, solved
from ops.attention_harness import assert_attends, output_shape
from ops.harness import LAYOUTS, POISON, captured, deep_in_a_pool, same_bits, swapped

CACHES = ("k_cache", "v_cache", "cache")
every_operation = pytest.mark.parametrize("case", OPERATIONS, ids=lambda case: case.operation)


def _same(first, second):
    return all(same_bits(*pair) for pair in zip(first, second, strict=True))


@pytest.mark.parametrize(
    "case",
    [
        ATTENTION,
        ATTENTION.but(format="e4m3", page_size=1),
        MLA.but(page_size=64),
        SPARSE_MLA.but(format="grouped"),
    ],
    ids=str,
)
def test_a_row_four_gigabytes_into_the_pool(attention_target, case):
    call, expected = solved(case.but(requests="short"), attention_target.device)
    near = attention_target.check(call, expected)
    far = dict(call)
    for name in call.keys() & CACHES:
        far[name], skipped = deep_in_a_pool(call[name])
    if "indices" in call:
        far["indices"] = (call["indices"] + skipped * case.page_size).where(call["indices"] >= 0, -1)
    else:
        far["block_table"] = call["block_table"] + skipped
    assert _same(attention_target.check(far, expected), near)


@every_operation
def test_tokens_four_gigabytes_apart(attention_target, case):
    call, expected = solved(case.but(requests=((2, 70),), top_k=64), attention_target.device)
    attention_target.plan(call)
    stride, size = 2**31 + 2**20, call["q"][0].numel()
    memory = call["q"].new_empty(stride + 2 * size)
    q = memory.as_strided(call["q"].shape, (stride, case.key_dim, 1)).copy_(call["q"])
    out = memory.as_strided(output_shape(call), (stride, case.value_dim, 1), size).fill_(math.nan)
    getattr(turnout, case.operation)(**call | {"q": q}, out=out, kernel=attention_target.kernel)
    assert_attends((out, None), expected, call)


@pytest.mark.parametrize("layout", LAYOUTS)
@every_operation
def test_strided_arguments(attention_target, case, layout):
    format = "e4m3_heads" if case is ATTENTION else "plain"
    call, expected = solved(case.but(requests="short", sinks=True, format=format), attention_target.device)
    laid_out = {
        name: LAYOUTS[layout](value) if torch.is_tensor(value) and name not in CACHES else value
        for name, value in call.items()
    }
    attention_target.plan(laid_out)
    out = tuple(
        LAYOUTS[layout](torch.full_like(each, math.nan))
        for each in (expected[0].bfloat16(), expected[1].float())
    )
    getattr(turnout, case.operation)(**laid_out, out=out, return_lse=True, kernel=attention_target.kernel)
    assert_attends(out, expected, call)


CACHE_LAYOUTS = {name: LAYOUTS[name] for name in ("padded", "every_other", "swapped")}
CACHE_LAYOUTS["heads_before_rows"] = lambda cache: swapped(cache, 1, -2)


@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
@pytest.mark.parametrize(
    "case",
    [*OPERATIONS, ATTENTION.but(format="e4m3", page_size=64), SPARSE_MLA.but(format="grouped")],
    ids=str,
)
def test_strided_caches(attention_target, case, layout):
    call, expected = solved(case.but(requests="short"), attention_target.device)
    for name in call.keys() & CACHES:
        call = call | {name: CACHE_LAYOUTS[layout](call[name])}
        attention_target.check(call, expected, name)


def test_broadcast_arguments(attention_target):
    call = ATTENTION.but(requests=((2, 70), (2, 70)), sinks=True).build(attention_target.device)
    for name, index in (("q", (slice(1), slice(1))), ("sinks", slice(1)), ("block_table", slice(1))):
        call[name] = call[name][index].expand_as(call[name])
    attention_target.check(call)


@every_operation
def test_the_same_bits_whatever_the_workspace_held(attention_target, case):
    call, expected = solved(case.but(sinks=True), attention_target.device)
    first = attention_target.check(call, expected)
    for poison in (POISON, 0x00, 0x01, 0x7F, 0x80):
        assert _same(attention_target.run(call, poison), first)


@every_operation
def test_one_workspace_serves_every_smaller_batch(attention_target, case):
    call, _ = solved(case, attention_target.device)
    size = attention_target.plan(call).workspace_bytes
    workspace = poisoned((size,), torch.uint8, attention_target.device)
    for tokens in (len(call["q"]) - 1, 1, 20, 2):
        fewer = call | {name: call[name][:tokens] for name in call.keys() & {"q", "indices"}}
        if "query_starts" in call:
            fewer["query_starts"] = call["query_starts"].clamp(max=tokens)
        options = {"workspace": workspace, "return_lse": True, "kernel": attention_target.kernel}
        assert_attends(getattr(turnout, case.operation)(**fewer, **options), case.answer(fewer), fewer)


@every_operation
def test_two_threads_on_two_streams(attention_target, case):
    calls = [solved(case.but(requests=each), attention_target.device) for each in ("short", "speculative")]
    alone = [attention_target.check(*each) for each in calls]
    on_gpu = attention_target.device == "cuda"

    def repeat(call):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            options = {"return_lse": True, "kernel": attention_target.kernel}
            results = [
                getattr(turnout, case.operation)(**call, **options) for _ in range(20 if on_gpu else 2)
            ]
            if on_gpu:
                torch.cuda.current_stream().synchronize()
        return results

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for results, first in zip(pool.map(repeat, [call for call, _ in calls]), alone, strict=True):
            assert all(_same(each, first) for each in results)


# Each has 40 tokens or fewer, in four requests.
REPLAYS = [
    ((1, 1), (1, 1), (1, 1), (1, 1)),
    ((1, 6000), (1, 5), (4, 3000), (1, 64)),
    ((40, 40), (0, 0), (0, 0), (0, 0)),
    ((0, 0), (0, 9), (1, 0), (0, 0)),
    ((10, 6000), (10, 6000), (10, 6000), (10, 6000)),
    ((0, 0), (30, 700), (1, 129), (2, 2)),
]


@pytest.mark.parametrize("case", [*OPERATIONS, ATTENTION.but(window=200, sinks=True)], ids=str)
def test_a_graph_replays_with_new_lengths(gpu_attention_target, case):
    held = case.but(requests=REPLAYS[4]).build("cuda")
    workspace = poisoned((gpu_attention_target.plan(held).workspace_bytes,), torch.uint8, "cuda")
    out = held["q"].new_empty(output_shape(held)), torch.empty(40, case.heads, device="cuda")
    options = {"out": out, "workspace": workspace, "return_lse": True, "kernel": gpu_attention_target.kernel}
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    getattr(turnout, case.operation)(**held, **options)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    graph = captured(lambda: getattr(turnout, case.operation)(**held, **options))
    for seed, requests in enumerate(REPLAYS):
        spare = 40 - sum(queries for queries, _ in requests)
        call = case.but(requests=requests, padding=(0, spare)).build("cuda", seed)
        for name, value in call.items():
            if torch.is_tensor(value):
                raw(held[name]).fill_(-1)[tuple(slice(size) for size in value.shape)] = raw(value)
        for each in out:
            each.fill_(math.nan)
        graph.replay()
        assert_attends(out, case.answer(call), call, str(requests))


@every_operation
def test_each_call_reads_what_the_last_one_wrote(attention_target, case):
    """Back to back in one workspace, as dependent launches may overlap."""
    call, _ = solved(case.but(requests="speculative"), attention_target.device)
    workspace = poisoned((attention_target.plan(call).workspace_bytes,), torch.uint8, attention_target.device)
    steps = [call["q"].clone() for _ in range(4)]
    for q, after in itertools.pairwise(steps):
        options = {
            "out": after[..., : case.value_dim],
            "workspace": workspace,
            "kernel": attention_target.kernel,
        }
        getattr(turnout, case.operation)(**call | {"q": q}, **options)
    for q, after in itertools.pairwise(steps):
        assert_attends((after[..., : case.value_dim], None), case.answer(call | {"q": q}), call)
