"""Under `batch_invariant`, a token's bits follow from its query and the keys that it sees alone."""

import itertools
import math
import random

import pytest
import torch

import turnout
from attention_oracle import raw
from ops.attention_cases import ATTENTION, MLA, SPARSE_MLA, TWO_CACHES, Pages, fill, poisoned, solved
from ops.attention_harness import AttentionTarget, assert_attends, assert_equal
from ops.cases import Draw
from ops.harness import same_bits
from ops.rope_harness import Rope

INVARIANT = {"batch_invariant": True}
# Each request's (queries, keys). On a GPU they cross tiles and segments, of one length and of several.
REQUESTS = {
    "cpu": ((1, 700), (19, 530), (9, 9), (3, 70)),
    "cuda": ((1, 9000), (2200, 2900), (150, 150), (3, 1025), (1, 1), (40, 8210), (2, 1024)),
}
DENSE = [
    ATTENTION.but(heads=16, sinks=True),
    ATTENTION.but(heads=12, kv_heads=4, key_dim=128, value_dim=128, dtype="fp16", spread=6),
    ATTENTION.but(window=128, sinks=True),
    ATTENTION.but(window=37, key_dim=256, value_dim=256, softcap=20.0, spread=8),
    ATTENTION.but(key_dim=192, value_dim=128, format="e4m3_heads", sinks=True),
    ATTENTION.but(key_dim=128, value_dim=128, format="e4m3_heads", heads=24),
    ATTENTION.but(window=300, format="e4m3_heads"),
    MLA.but(heads=16, sinks=True),
    MLA.but(heads=64, spread=5),
    MLA.but(heads=3, key_dim=320, value_dim=256, dtype="fp16", format="e4m3"),
    MLA.but(heads=5, format="e4m3"),
    MLA.but(heads=8, format="grouped", unrounded=0.002),
    ATTENTION.but(key_dim=128, value_dim=128, format="e4m3_heads", heads=8),
]
SPARSE = [
    SPARSE_MLA.but(heads=16, sinks=True),
    SPARSE_MLA.but(heads=64, format="grouped"),
    TWO_CACHES.but(heads=8),
    TWO_CACHES.but(heads=16, format="plain"),
    TWO_CACHES.but(heads=16, format="plain", lists=((200, 16),)),
]


def rebatched(call, pieces, page_size, window=None, spare_pages=0):
    """A call over new pages, whose requests are `pieces` of the call's own, and the tokens that it has.

    A piece is (request, first query, end query). All that its queries do not see holds NaN.
    """
    device, starts, lengths = call["q"].device, call["query_starts"].tolist(), call["kv_lens"].tolist()
    shapes = [(end - first, lengths[at] - (starts[at + 1] - starts[at] - end)) for at, first, end in pieces]
    pages = Pages(shapes, page_size, device.type, window, (1, 2), seed=len(pieces))
    caches = [name for name in ("k_cache", "v_cache", "cache") if name in call]
    old_size, sources = call[caches[0]].shape[1], []
    for (at, _, _), (queries, keys) in zip(pieces, shapes, strict=True):
        positions = torch.arange(max(0, keys - queries + 1 - window) if window else 0, keys, device=device)
        sources.append((call["block_table"][at, positions // old_size].long(), positions % old_size))
    source = tuple(map(torch.cat, zip(*sources, strict=True)))
    tokens = [starts[at] + query for at, first, end in pieces for query in range(first, end)]
    new = call | pages.batch | {"q": pages.queries(call["q"][[0, *tokens, 0, 0]])}
    new["block_table"] = torch.nn.functional.pad(new["block_table"], (0, spare_pages))
    for name in caches:
        empty = poisoned((pages.count, page_size, *call[name].shape[2:]), call[name].dtype, device)
        new[name] = fill(empty, pages.seen, raw(call[name])[source])
    return new, tokens


def other_batches(requests):
    """Pieces of the requests, a page size, and the unused pages that widen the block table."""
    dice, counts = random.Random(0), [queries for queries, _ in requests]
    longest = counts.index(max(counts))
    for at, count in enumerate(counts):
        yield [(at, 0, count)], 16, 0
    yield [(at, count - 1, count) for at, count in enumerate(counts)], 64, 300
    yield [(longest, query, query + 1) for query in dice.sample(range(max(counts)), 12)], 1, 0
    cuts = [0, *sorted(dice.sample(range(1, max(counts)), 5)), max(counts)]
    chunks = [(longest, *bounds) for bounds in itertools.pairwise(cuts)]
    yield chunks[2:3], 48, 0
    mixed = [*chunks, *((at, count // 2, count) for at, count in enumerate(counts))]
    yield dice.sample(mixed, len(mixed)), 7, 5


def dense_results(target, case, options):
    """For each other batch: its results, those of the same tokens in the whole batch, and its call."""
    requests = REQUESTS[target.device] if case.requests == "mixed" else case.requests
    call, expected = solved(case.but(requests=requests), target.device)
    whole = target.run(call | options)
    assert_attends(whole, expected, call, str(case))
    for pieces, page_size, spare_pages in other_batches(requests):
        other, tokens = rebatched(call, pieces, page_size, case.window, spare_pages)
        results = target.run(other | options)
        assert not results[0][[0, -2, -1]].any(), "a token of no request gives zeros"
        yield [each[1:-2] for each in results], [each[tokens] for each in whole], {}


def sparse_results(target, case, options):
    many = 300 if target.device == "cuda" else 6
    sized = case.but(tokens=many) if hasattr(case, "tokens") else case.but(requests=((many, 10 * many + 2),))
    call, expected = solved(sized, target.device)
    whole = target.run(call | options)
    assert_attends(whole, expected, call, str(case))
    for tokens in (slice(1), slice(5, 6), slice(2, 34), slice(1, None, 2)):
        by_token = ("q", "indices", "lengths", "extra_indices", "extra_lengths")
        other = call | {name: call[name][tokens] for name in by_token if name in call}
        yield target.run(other | options), [each[tokens] for each in whole], other


def results_of(target, case, options):
    return (sparse_results if case.operation == "sparse_mla" else dense_results)(target, case, options)


def assert_invariant(target, case):
    for number, (actual, expected, call) in enumerate(results_of(target, case, INVARIANT)):
        for name, got, wanted in zip(("values", "log-sum-exps"), actual, expected, strict=True):
            bits = (raw(each).flatten(1) for each in (got, wanted))
            assert_equal(*bits, call, f"in batch {number}, the bits of the {name}")


@pytest.mark.parametrize("case", DENSE + SPARSE, ids=str)
def test_any_batch_chunking_and_pages_give_the_same_bits(attention_target, case):
    assert_invariant(attention_target, case)


@pytest.mark.parametrize("case", [DENSE[1], DENSE[2], DENSE[9], SPARSE[0]], ids=str)
def test_those_batches_differ_without_the_option(device, case):
    if device == "cpu" and case.operation == "sparse_mla":
        pytest.skip("there, each token is a request of its own anyway")
    results = results_of(AttentionTarget(device), case, {})
    assert not all(all(map(same_bits, actual, expected)) for actual, expected, _ in results)


@pytest.mark.parametrize(
    "case",
    [
        ATTENTION.but(requests=((1, 70_000), (3500, 36_000)), window=17_000, dtype="fp16", sinks=True),
        ATTENTION.but(requests=((300, 140_000), (1, 5)), dtype="fp16"),
        ATTENTION.but(requests=((2100, 6500), (1, 40)), heads=32, kv_heads=8, sinks=True),
    ],
    ids=str,
)
def test_long_requests(gpu_attention_target, case):
    assert_invariant(gpu_attention_target, case)


@pytest.mark.sanitize
@pytest.mark.parametrize("case", [DENSE[0], DENSE[7]], ids=str)
def test_those_batches_fold_in_a_block_and_after_the_kernel(gpu_attention_target, case):
    call = solved(case.but(requests=REQUESTS["cuda"]), "cuda")[0] | INVARIANT
    assert "each tile whole in one block" in str(gpu_attention_target.plan(call))
    assert "stored segments" in str(gpu_attention_target.plan(rebatched(call, [(0, 0, 1)], 16)[0]))


def test_zeros_keep_their_signs(gpu_attention_target):
    """In fp16, tiny results round to either zero. A segment that a token does not see must leave them."""
    case = ATTENTION.but(requests=((900, 1800),), heads=32, dtype="fp16")
    call = case.build("cuda") | INVARIANT
    call["v_cache"] *= 2.0**-22
    whole, _ = gpu_attention_target.run(call)
    assert whole[:100].signbit()[whole[:100] == 0].float().mean() > 0.2
    for query in (60, 123):
        other, tokens = rebatched(call, [(0, query, query + 1)], 16)
        assert same_bits(gpu_attention_target.run(other)[0][1:-2], whole[tokens])


@pytest.mark.parametrize(
    "case",
    [
        ATTENTION.but(requests="mixed", causal=False, sinks=True, padding=(2, 3)),
        ATTENTION.but(requests=((5, 3), (1, 0), (0, 9), (2, 3000)), sinks=True, padding=(1, 1)),
        ATTENTION.but(requests="many", key_dim=576, value_dim=512, heads=2),
        MLA.but(requests="speculative", heads=128),
        MLA.but(requests="one_long", format="e4m3fnuz"),
    ],
    ids=str,
)
def test_values(attention_target, case):
    call, expected = solved(case, attention_target.device)
    assert_attends(attention_target.run(call | INVARIANT), expected, call, str(case))


@pytest.mark.parametrize("size", [2.0**-60, 2.0**-3, 2.0**14, 2.0**60])
def test_bf16_queries_over_an_fp8_cache_keep_their_range(gpu_attention_target, size):
    case = ATTENTION.but(requests=((70, 2500), (1, 1100)), key_dim=128, value_dim=128, format="e4m3_heads")
    call = case.build("cuda")
    call["q"][::3] *= 0.25
    call |= {"q": call["q"] * size, "scale": call["scale"] / size}
    assert_attends(gpu_attention_target.run(call | INVARIANT), case.answer(call), call)


def test_a_masked_nan_reaches_no_row(attention_target):
    case = ATTENTION.but(
        requests=((1500 if attention_target.device == "cuda" else 20, 2600),), sinks=True, heads=32
    )
    call = case.build(attention_target.device)
    expected = [each[:-1] for each in case.answer(call)]
    call["v_cache"][call["block_table"][0, 2599 // 16], 2599 % 16] = math.nan
    values, lse = attention_target.run(call | INVARIANT)
    assert values[-1].isnan().all()
    assert_attends((values[:-1], lse[:-1]), expected, call)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_attention(device, interleaved):
    """A prompt at once, and then some of its tokens again, as steps of a decode."""
    tokens = 1100 if device == "cuda" else 40
    case = ATTENTION.but(requests=((tokens, tokens),), heads=16, kv_heads=4, key_dim=128, value_dim=128)
    call = Rope(norms="qk", interleaved=interleaved).attention(case, device) | INVARIANT
    whole = turnout.rope_attention(**call)
    keys = call["k_cache"].clone()
    assert whole.isfinite().all()
    for first in range(0, tokens, tokens // 10):
        end = first + (1 if first % 20 else tokens // 10)
        step = {name: call[name][first:end] for name in ("q", "k", "v", "slots", "positions")}
        step["query_starts"] = call["query_starts"].new_tensor([0, end - first])
        step["kv_lens"] = call["kv_lens"].new_tensor([end])
        assert same_bits(turnout.rope_attention(**call | step), whole[first:end]), first
    assert same_bits(call["k_cache"], keys)


@pytest.mark.gpu
def test_a_graph_follows_new_lengths():
    call = ATTENTION.but(requests=((1, 5000), (1, 3000), (1, 700))).build("cuda") | INVARIANT
    turnout.attention(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = turnout.attention(**call)
    for lengths in ((5000, 3000, 700), (1024, 2049, 0)):
        call["kv_lens"].copy_(torch.tensor(lengths))
        call["q"].copy_(Draw("cuda", lengths[0]).normal(*call["q"].shape))
        graph.replay()
        assert_attends(
            (out, None), ATTENTION.answer({name: call[name] for name in call.keys() - INVARIANT}), call
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kernel", ["short", "decode", "gather"])
def test_kernels_for_some_batches_alone_refuse_it(kernel):
    case = SPARSE[3] if kernel == "gather" else ATTENTION.but(requests=((1, 100),), kv_heads=8)
    call = case.build("cuda")
    assert getattr(turnout, f"explain_{case.operation}")(**call, kernel=kernel).kernel == kernel
    with pytest.raises(ValueError, match="batch_invariant needs one kernel"):
        getattr(turnout, case.operation)(**call, **INVARIANT, kernel=kernel)
