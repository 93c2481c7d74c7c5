"""MLA's three short launches, which Turnout's layers use for a few tokens on Hopper."""

import pytest
import torch

import attention_oracle
from ops.attention_cases import Pages, fill, poisoned
from ops.attention_harness import assert_attends
from ops.cases import Draw
from ops.rope_harness import Rope, Written, new_mla_rows, rotated
from turnout._layers.mla.short import try_short_mla

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

ROPE = Rope(interleaved=True, norms="k")
SCALE = 0.1


def build(lengths, heads=16, page_size=16, dtype="bf16", padding=(0, 0), rope=ROPE):
    """A length of None is a request with no query, as in a padded graph."""
    requests = tuple((0, 0) if each is None else (1, each) for each in lengths)
    pages, draw = Pages(requests, page_size, "cuda", padding=padding), Draw("cuda", 1)
    call = rope.mla("cuda", dtype=dtype, tokens=pages.tokens, heads=heads) | pages.batch
    dtype = call["latent"].dtype
    call["cache"] = poisoned((pages.count, page_size, 576), dtype, "cuda")
    fill(call["cache"], pages.seen, draw.normal(len(pages.seen), 576).to(dtype))
    places = pages.visible_counts[:, None] - 1
    call["slots"] = attention_oracle.slots_at(places, call["block_table"], call["query_starts"], page_size)[
        :, 0
    ]
    call["q_nope"] = pages.queries(draw.normal(pages.tokens, heads, 192).to(dtype))[..., :128]
    call["key_up"], call["value_up"] = (draw.normal(heads, 256, 512) / 16).to(dtype).chunk(2, 1)
    return call


def batch_of(call):
    return call["block_table"], call["query_starts"], call["kv_lens"]


def run(call):
    options = {name: call[name] for name in ("cos_sin", "positions", "interleaved", "norm", "epsilon")}
    inputs = (call["q_nope"], call["q_rope"]), (call["latent"], call["rope"]), call["cache"], call["slots"]
    return try_short_mla(*inputs, batch_of(call), call["key_up"], call["value_up"], scale=SCALE, **options)


def check(call, run=run):
    written, dtype = Written(call, "cache"), call["latent"].dtype
    # The allocator gives this memory to the workspace next.
    poisoned((8 << 20,), dtype, "cuda")
    actual = run(call)
    written.assert_holds("", "cache", new_mla_rows(call), dtype)
    absorbed = torch.einsum("thn,hnl->thl", call["q_nope"].double(), call["key_up"].double())
    q = torch.cat((absorbed, rotated(call, "q_rope")), 2).to(dtype)
    mixed, _ = attention_oracle.mla(q, call["cache"], *batch_of(call), SCALE)
    expected = torch.einsum("thl,hvl->thv", mixed, call["value_up"].double())
    written.assert_nothing_else_changed("")
    assert expected.any()
    assert_attends((actual, None), (expected, None), call | {"q": q})
    return actual


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("keys", [1, 31, 32, 33, 1150, 4096, 4097, 8200, 36_000])
def test_one_token(keys, dtype):
    check(build([keys], dtype=dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize(("heads", "page_size"), [(1, 1), (7, 5), (16, 64)])
def test_a_ragged_and_padded_batch(heads, page_size):
    call = build([70, None, 6500, None, None], heads, page_size, padding=(1, 1))
    assert not check(call)[[0, -1]].any()


def test_four_tokens_with_halves_rotated():
    check(build([100 * each + 1 for each in range(4)], rope=Rope(norms="k", positions=torch.int32)))


def test_a_key_that_another_request_writes_is_seen():
    call = build([200, 150])
    call["slots"] = torch.stack((call["block_table"][1, 2] * 16 + 3, call["block_table"][0, 0] * 16)).long()
    check(call)


def test_pages_outside_the_cache_are_skipped():
    call = build([200])
    call["block_table"][0, :3] = torch.tensor([-1, len(call["cache"]), 2**31 - 1])
    check(call)


def test_a_graph_follows_the_lengths_that_the_kernel_before_it_writes():
    call = build([3000, 500])
    lengths, graph = call["kv_lens"].clone(), torch.cuda.CUDAGraph()
    run(call)
    with torch.cuda.graph(graph):
        torch.add(lengths, 0, out=call["kv_lens"])
        out = run(call)
    for each in ([3000, 500], [17, 499], [2999, 0]):
        lengths.copy_(torch.tensor(each))
        first = check(call, lambda _: (graph.replay(), out.clone())[1])
        assert torch.equal(first, run(call))


@pytest.mark.parametrize(
    "changes", [{"heads": 17}, {"lengths": [5] * 5}, {"lengths": [37_000]}, {"lengths": [8200, 5]}], ids=str
)
def test_what_it_declines_is_left_as_it_was(changes):
    call = build(**{"lengths": [5]} | changes)
    before = call["cache"].view(torch.int16).clone()
    assert run(call) is None
    assert torch.equal(call["cache"].view(torch.int16), before)
