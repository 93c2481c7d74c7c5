"""The indexer's scores, and that its choice of keys is exact."""

import math

import pytest
import torch

import attention_oracle
import turnout
from attention_oracle import raw
from ops.attention_cases import BATCHES, IndexerCase, poisoned
from ops.attention_harness import assert_equal
from ops.harness import captured, deep_in_a_pool, inside_poison

CASE = IndexerCase()
FP8 = CASE.but(q_dtype="e4m3", key_dtype="e4m3", heads=64, page_size=64)
DTYPES = [("bf16", "bf16"), ("fp16", "fp16"), ("e4m3", "e4m3"), ("bf16", "e4m3"), ("fp16", "e4m3")]
DTYPES += [("e4m3fnuz", "e4m3fnuz"), ("bf16", "e4m3fnuz")]


def _slots(positions, call):
    page_size = call["cache"].shape[1]
    return attention_oracle.slots_at(positions, call["block_table"], call["query_starts"], page_size)


def _assert_chooses(target, call, scores, top_k):
    positions = attention_oracle.best_positions(scores, top_k)
    assert (positions >= 0).any()
    assert_equal(target.top_k(call, top_k, positions=True), positions, call, "positions")
    assert_equal(target.top_k(call, top_k, poison=0x7F), _slots(positions, call), call, "slots")


def _assert_exact(target, call, top_k=None):
    scores = attention_oracle.index_scores(**call)
    assert_equal(target.scores(call), scores, call, "scores")
    _assert_chooses(target, call, scores, top_k or {"cpu": 24, "cuda": 512}[target.device])


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize(("q_dtype", "key_dtype"), DTYPES)
def test_every_cache(indexer_target, q_dtype, key_dtype, heads, page_size):
    case = CASE.but(q_dtype=q_dtype, key_dtype=key_dtype, heads=heads, page_size=page_size)
    _assert_exact(indexer_target, case.build(indexer_target.device))


@pytest.mark.parametrize(("q_dtype", "key_dtype"), DTYPES)
def test_real_numbers(indexer_target, q_dtype, key_dtype):
    """The scores are close, and the choice is exact by the kernel's own scores."""
    call = CASE.but(q_dtype=q_dtype, key_dtype=key_dtype, exact=False).build(indexer_target.device)
    actual, expected = indexer_target.scores(call), attention_oracle.index_scores(**call)
    assert_equal(actual == -math.inf, expected == -math.inf, call, "unseen positions")
    errors = (actual - expected).nan_to_num(0).abs()
    # FP8 tensor cores keep about 14 bits of a sum.
    limit = (5e-3 if q_dtype == "e4m3" else 1e-4) * expected[expected > -math.inf].square().mean().sqrt()
    assert not actual.isnan().any()
    assert errors.max() <= limit
    _assert_chooses(indexer_target, call, actual, 30)


@pytest.mark.parametrize("requests", BATCHES)
def test_every_kind_of_batch(indexer_target, requests):
    _assert_exact(indexer_target, FP8.but(requests=requests).build(indexer_target.device))


@pytest.mark.parametrize(
    ("requests", "tokens_per_key"), [("mixed", 4), ("chunked", 4), ("chunked", 128), ("many", 2)]
)
def test_keys_that_stand_for_several_tokens(indexer_target, requests, tokens_per_key):
    call = FP8.but(requests=requests, page_size=16).build(indexer_target.device)
    _assert_exact(indexer_target, call | {"tokens_per_key": tokens_per_key}, 12)


@pytest.mark.parametrize("tokens_per_key", [0, -4, 3])
def test_tokens_per_key_is_a_power_of_two(tokens_per_key):
    with pytest.raises(ValueError, match=f"tokens_per_key is {tokens_per_key}; expected a power of two"):
        turnout.index_top_k(**CASE.but(requests="short").build("cpu"), tokens_per_key=tokens_per_key)


@pytest.mark.parametrize(
    ("heads", "dim", "page_size"), [(1, 16, 3), (5, 80, 24), (32, 64, 100), (70, 256, 256)]
)
def test_unusual_sizes(indexer_target, heads, dim, page_size):
    case = CASE.but(requests="short", heads=heads, dim=dim, page_size=page_size)
    _assert_exact(indexer_target, case.build(indexer_target.device))


@pytest.mark.parametrize("top_k", [1, 2, 255, 299, 300, 301, 2048])
def test_any_top_k(indexer_target, top_k):
    _assert_exact(indexer_target, CASE.but(requests=((3, 301),)).build(indexer_target.device), top_k)


def test_top_2048_of_128k(indexer_target):
    heads = 64 if indexer_target.device == "cuda" else 2
    case = FP8.but(requests=((2, 2**17), (1, 2049)), heads=heads, dim=128 if heads == 64 else 16)
    _assert_exact(indexer_target, case.build(indexer_target.device), 2048)


def test_scratch_is_bounded_at_128k(indexer_target):
    call = FP8.but(requests=((1, 1),)).build(indexer_target.device)
    call["block_table"] = call["block_table"].new_zeros(1, 2**17 // 64)
    for name in ("q", "weights"):
        call[name] = call[name].expand(2**17, *call[name].shape[1:])
    assert indexer_target.index_plan(call, 2048).workspace_bytes <= 2**30


def test_a_batch_that_runs_in_chunks(gpu_attention_target):
    call = FP8.but(requests=((700, 900), (1, 5), (1500, 1500)), padding=(3, 2)).build("cuda")
    positions = attention_oracle.best_positions(attention_oracle.index_scores(**call), 256)
    call["block_table"] = torch.nn.functional.pad(call["block_table"], (0, 4096))
    assert "in chunks of" in str(gpu_attention_target.index_plan(call, 256))
    assert_equal(gpu_attention_target.top_k(call, 256), _slots(positions, call), call, "slots")


def test_the_earlier_key_wins_a_tie(indexer_target):
    """Scores of 0 and of -0 are equal too."""
    call = FP8.but(requests=((2, 3000),)).build(indexer_target.device)
    call["weights"].zero_()
    call["scales"][:, ::2] *= -1
    first = torch.arange(2048, device=indexer_target.device).expand(2, -1)
    assert_equal(indexer_target.top_k(call, 2048, positions=True), first, call, "positions")


def test_scores_that_are_not_finite(indexer_target):
    call = FP8.but(requests=((2, 100),)).build(indexer_target.device)
    call["weights"].abs_()
    call["scales"][call["block_table"][0, 0], 5:8] = call["scales"].new_tensor(
        [math.nan, -math.inf, math.inf]
    )
    for top_k in (1, 50, 99):
        _assert_exact(indexer_target, call, top_k)


@pytest.mark.sanitize
@pytest.mark.parametrize("case", [CASE.but(page_size=1), FP8, CASE.but(key_dtype="e4m3")], ids=str)
def test_blind_tokens_and_bad_pages(indexer_target, case):
    case = case.but(requests=((2, 700), (1, 0), (0, 9), (5, 2), (20, 130), (1, 5)), padding=(2, 3))
    call = case.build(indexer_target.device)
    for column, page in enumerate((-1, len(call["cache"]), 2**31 - 1)):
        call["block_table"][0, 1 + column * 2 :: 13] = page
    call["kv_lens"][-1] = -4
    _assert_exact(indexer_target, call, 100)
    assert (indexer_target.top_k(call | {"block_table": call["block_table"][:, :0]}, 5) == -1).all()
    _assert_exact(indexer_target, call | {"block_table": call["block_table"][:, :1]}, 100)


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [1, 67, 1001])
def test_scores_of_any_width(indexer_target, columns):
    call = CASE.but(requests=((3, 200), (1, 9))).build(indexer_target.device)
    expected = torch.nn.functional.pad(attention_oracle.index_scores(**call), (0, 1001), value=-math.inf)
    assert_equal(indexer_target.scores(call, columns), expected[:, :columns], call, "scores")


def test_keys_and_scales_in_one_buffer(indexer_target):
    """As DeepSeek's engines keep them: each page holds its codes, then its scales."""
    call = FP8.but(requests="short").build(indexer_target.device)
    pages = torch.cat((raw(call["cache"]).flatten(1), call["scales"].view(torch.uint8)), 1)
    codes, scales = pages.tensor_split([64 * 128], 1)
    call["cache"], call["scales"] = (
        codes.view(call["cache"].dtype).unflatten(1, (64, 128)),
        scales.view(torch.float32),
    )
    _assert_exact(indexer_target, call)


@pytest.mark.parametrize(("before", "after"), [(16, 48), (1, 2)], ids=["padded", "misaligned"])
def test_strided_arguments(indexer_target, before, after):
    call = CASE.but(requests="short").build(indexer_target.device)
    scores = attention_oracle.index_scores(**call)
    call["weights"] = call["weights"].bfloat16().T.contiguous().T
    call |= {name: inside_poison(call[name], before, after)[0] for name in ("q", "block_table")}
    call["cache"] = inside_poison(call["cache"], 8, 8)[0]
    indexer_target.index_plan(call)
    for layout in (lambda out: inside_poison(out, before, after)[0], lambda out: out.T.contiguous().T):
        out = layout(torch.zeros_like(scores, dtype=torch.float32))
        assert_equal(
            turnout.index_scores(**call, out=out, kernel=indexer_target.kernel), scores, call, "scores"
        )
        out = layout(call["kv_lens"].new_zeros(len(scores), 9))
        turnout.index_top_k(**call, top_k=9, positions=True, out=out, kernel=indexer_target.kernel)
        assert_equal(out, attention_oracle.best_positions(scores, 9), call, "positions")


def test_a_key_four_gigabytes_into_the_pool(indexer_target):
    call = CASE.but(requests="short").build(indexer_target.device)
    call["cache"], skipped = deep_in_a_pool(call["cache"])
    _assert_exact(indexer_target, call | {"block_table": call["block_table"] + skipped})


def test_no_tokens(device):
    call = CASE.but(requests=((0, 9),)).build(device)
    assert turnout.index_top_k(**call).shape == (0, 2048)
    assert turnout.index_scores(**call).shape == (0, 32)


def test_a_graph_replays_with_new_lengths(gpu_attention_target):
    held = FP8.but(requests=((4, 5000), (4, 5000))).build("cuda")
    workspace = poisoned((gpu_attention_target.index_plan(held, 300).workspace_bytes,), torch.uint8, "cuda")
    out = held["kv_lens"].new_empty(8, 300)
    options = {"top_k": 300, "out": out, "workspace": workspace, "kernel": gpu_attention_target.kernel}
    graph = captured(lambda: turnout.index_top_k(**held, **options))
    for seed, requests in enumerate((((1, 5000), (7, 7)), ((0, 0), (8, 900)), ((1, 1), (1, 301)))):
        spare = 8 - sum(queries for queries, _ in requests)
        call = FP8.but(requests=requests, padding=(0, spare)).build("cuda", seed)
        for name, value in call.items():
            raw(held[name]).fill_(-1)[tuple(slice(size) for size in value.shape)] = raw(value)
        graph.replay()
        positions = attention_oracle.best_positions(attention_oracle.index_scores(**call), 300)
        assert_equal(out, _slots(positions, call), call, "slots")
