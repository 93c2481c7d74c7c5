"""The values of `attention`, `mla` and `sparse_mla`, on every kernel."""

import itertools
import math

import pytest
import torch

import attention_oracle
import turnout
from attention_oracle import raw
from ops.attention_cases import ATTENTION, BATCHES, MLA, OPERATIONS, SPARSE_MLA, Pages, poisoned, solved
from ops.attention_harness import assert_attends
from ops.cases import DTYPES, Draw

HEAD_SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]
PAGE_SIZES = [1, 16, 64]
FEATURES = [
    {},
    {"window": 37},
    {"sinks": True},
    {"softcap": 2.0},
    {"window": 128, "sinks": True, "softcap": 5.0},
]
LATENT_ROWS = [
    (latent, rope, format)
    for latent, rope, format in itertools.product((512, 256), (64, 0), ("plain", "e4m3", "grouped"))
    if latent == 512 or format != "grouped"
]
every_operation = pytest.mark.parametrize("case", OPERATIONS, ids=lambda case: case.operation)
both_dense = pytest.mark.parametrize("case", [ATTENTION, MLA], ids=lambda case: case.operation)
both_latent = pytest.mark.parametrize("case", [MLA, SPARSE_MLA], ids=lambda case: case.operation)


def test_the_oracle_agrees_with_pytorch():
    case = ATTENTION.but(requests=((9, 30),), window=12)
    call, (expected, _) = solved(case, "cpu")
    keys, values = (
        call[name][call["block_table"][0]].flatten(0, 1)[:30].nan_to_num().double().transpose(0, 1)
        for name in ("k_cache", "v_cache")
    )
    mask = torch.ones(9, 30, dtype=torch.bool).tril(21).triu(10)
    q = call["q"].double().transpose(0, 1)
    out = torch.nn.functional.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
    torch.testing.assert_close(out.transpose(0, 1), expected)


def test_the_oracle_agrees_with_pytorch_without_the_causal_mask():
    call, (expected, _) = solved(ATTENTION.but(requests=((30, 9),), causal=False), "cpu")
    keys, values = (
        call[name][call["block_table"][0, 0], :9].double().transpose(0, 1) for name in ("k_cache", "v_cache")
    )
    q = call["q"].double().transpose(0, 1)
    out = torch.nn.functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
    torch.testing.assert_close(out.transpose(0, 1), expected)


@pytest.mark.parametrize("format", ["plain", "e4m3"])
@pytest.mark.parametrize(("key_dim", "value_dim"), HEAD_SIZES)
def test_not_causal_with_fewer_keys_than_queries_or_none(attention_target, key_dim, value_dim, format):
    case = ATTENTION.but(key_dim=key_dim, value_dim=value_dim, format=format, causal=False, padding=(1, 2))
    case = case.but(requests=((70, 3), (5, 0), (0, 9), (40, 128), (3, 700), (9, 1), (33, 129)))
    attention_target.check_case(case)
    attention_target.check_case(case.but(sinks=True, softcap=2.0, dtype="fp16", page_size=1, heads=2))


@pytest.mark.parametrize("requests", BATCHES)
def test_not_causal_in_every_kind_of_batch(attention_target, requests):
    """With these heads, Hopper's decode kernel takes the call too."""
    case = ATTENTION.but(heads=8, kv_heads=4, page_size=64, causal=False)
    attention_target.check_case(case.but(requests=requests))


def test_not_causal_a_nan_value_stays_in_its_column(attention_target):
    case = ATTENTION.but(requests=((40, 20),), heads=4, kv_heads=4, page_size=32, causal=False)
    call = case.build(attention_target.device)
    expected = case.answer(call)
    call["v_cache"][call["block_table"][0, 0], 19, :, 0] = math.nan
    out, lse = attention_target.run(call)
    assert out[..., 0].isnan().all()
    assert_attends((out[..., 1:], lse), (expected[0][..., 1:], expected[1]), call)


def test_not_causal_over_segments(attention_target):
    """In fp16 a GPU accumulates more than 16384 keys of one split in segments."""
    queries = 17_000 if attention_target.device == "cuda" else 3
    case = ATTENTION.but(requests=((queries, 40_000),), heads=1, kv_heads=1, dtype="fp16", causal=False)
    attention_target.check_case(case.but(page_size=64))


def test_not_causal_takes_no_window():
    call = ATTENTION.but(requests="short", causal=False).build("cpu")
    assert "not causal" in str(turnout.explain_attention(**call))
    with pytest.raises(ValueError, match="attention: window is 5; expected none, since causal is false"):
        turnout.attention(**call | {"window": 5})
    with pytest.raises(TypeError, match="causal"):
        turnout.attention(**call | {"causal": None})


@pytest.mark.parametrize("page_size", PAGE_SIZES)
@pytest.mark.parametrize("format", ["plain", "e4m3"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("key_dim", "value_dim"), HEAD_SIZES)
def test_every_paged_cache(attention_target, key_dim, value_dim, dtype, format, page_size):
    case = ATTENTION.but(
        key_dim=key_dim, value_dim=value_dim, dtype=dtype, format=format, page_size=page_size
    )
    for features in FEATURES:
        attention_target.check_case(case.but(**features))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("latent", "rope", "format"), LATENT_ROWS)
@both_latent
def test_every_latent_cache(attention_target, case, latent, rope, format, dtype):
    case = case.but(requests="short", key_dim=latent + rope, value_dim=latent, dtype=dtype, format=format)
    for page_size, heads in zip(PAGE_SIZES, (8, 20, 4), strict=True):
        attention_target.check_case(case.but(page_size=page_size, heads=heads, sinks=heads == 20))


@both_latent
@pytest.mark.parametrize(("latent", "rope", "format"), [*LATENT_ROWS, (40, 24, "plain"), (512, 32, "plain")])
def test_the_rope_part_in_a_tensor_of_its_own(attention_target, case, latent, rope, format):
    """Both parts are views among NaN, with strides that differ."""
    case = case.but(requests="short", key_dim=latent + rope, value_dim=latent, format=format)
    call, expected = solved(case, attention_target.device)
    q = call["q"]
    tokens, heads = q.shape[:2]
    first = poisoned((heads, tokens, latent + 8), q.dtype, q.device)[..., :latent].transpose(0, 1)
    second = poisoned((tokens, heads, rope + 24), q.dtype, q.device)[..., 16 : 16 + rope]
    parts = {"q": first.copy_(q[..., :latent]), "q_rope": second.copy_(q[..., latent:])}
    attention_target.check(call | parts, expected)


@pytest.mark.parametrize("requests", BATCHES)
@pytest.mark.parametrize(
    "case",
    [
        ATTENTION.but(heads=16, page_size=64, sinks=True),
        ATTENTION.but(heads=4, kv_heads=4, key_dim=128, value_dim=128, window=300),
        MLA.but(heads=16, page_size=64),
        SPARSE_MLA.but(heads=16, page_size=64, format="grouped"),
    ],
    ids=str,
)
def test_every_kind_of_batch(attention_target, case, requests):
    attention_target.check_case(case.but(requests=requests))


@pytest.mark.parametrize(
    "case",
    [
        ATTENTION.but(heads=64, kv_heads=8, sinks=True),
        ATTENTION.but(heads=35, kv_heads=5, key_dim=128, value_dim=128, window=300),
        MLA.but(heads=32, page_size=64),
    ],
    ids=str,
)
def test_a_request_that_is_long_enough_for_rounds(gpu_attention_target, case):
    gpu_attention_target.check_case(case.but(requests=((1, 700), (1400, 1500), (3, 90))))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "case",
    [
        MLA.but(heads=1, format="e4m3", dtype="fp16"),
        SPARSE_MLA.but(heads=8, top_k=130, format="grouped"),
        ATTENTION.but(page_size=64, sinks=True),
        ATTENTION.but(page_size=1, window=37, key_dim=128, value_dim=128, dtype="fp16"),
        ATTENTION.but(key_dim=192, value_dim=128, softcap=2.0, format="e4m3_heads"),
        ATTENTION.but(key_dim=256, value_dim=256, heads=6),
        MLA.but(heads=20, page_size=64),
        MLA.but(heads=4, page_size=1, format="e4m3"),
        MLA.but(heads=8, key_dim=320, value_dim=256),
        ATTENTION.but(format="e4m3fnuz_heads", window=37, sinks=True),
        ATTENTION.but(key_dim=192, value_dim=128, format="e4m3fnuz", dtype="fp16"),
        MLA.but(heads=16, page_size=1, format="e4m3fnuz"),
        SPARSE_MLA.but(heads=16, top_k=130, format="e4m3fnuz", dtype="fp16"),
        SPARSE_MLA.but(heads=8, top_k=130, page_size=1),
        SPARSE_MLA.but(heads=72, top_k=200, format="grouped", sinks=True),
    ],
    ids=str,
)
def test_one_of_each(attention_target, case):
    attention_target.check_case(case.but(requests="short", padding=(1, 2)))


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(1, 1), (3, 1), (10, 2), (21, 3), (20, 1), (16, 16), (64, 8), (128, 1), (130, 2)]
)
def test_head_groups(attention_target, heads, kv_heads):
    case = ATTENTION.but(heads=heads, kv_heads=kv_heads, sinks=True)
    attention_target.check_case(case.but(format="e4m3_heads"))
    attention_target.check_case(case.but(requests="decode", key_dim=128, value_dim=128))


@pytest.mark.parametrize("heads", [1, 3, 4, 5, 7, 8, 20, 64, 65, 128])
@both_latent
def test_any_head_count_over_a_latent_cache(attention_target, case, heads):
    attention_target.check_case(case.but(requests="speculative", heads=heads, page_size=64))
    attention_target.check_case(case.but(requests="decode", heads=heads, format="grouped", sinks=True))


@pytest.mark.parametrize("page_size", [3, 8, 24, 32, 100, 128, 256, 5000])
@every_operation
def test_unusual_page_sizes(attention_target, case, page_size):
    attention_target.check_case(case.but(requests="short", page_size=page_size))


@pytest.mark.parametrize(
    "case",
    [
        ATTENTION.but(key_dim=8, value_dim=8),
        ATTENTION.but(key_dim=80, value_dim=80, format="e4m3_unscaled"),
        ATTENTION.but(key_dim=96, value_dim=200),
        ATTENTION.but(key_dim=512, value_dim=512, kv_heads=1),
        MLA.but(key_dim=48, value_dim=32, format="e4m3_unscaled"),
        SPARSE_MLA.but(key_dim=136, value_dim=128),
    ],
    ids=str,
)
def test_unusual_head_sizes(attention_target, case):
    attention_target.check_case(case.but(requests="short"))


@pytest.mark.parametrize("window", [1, 2, 63, 64, 65, 1000, 2**31 - 1])
def test_windows(attention_target, window):
    attention_target.check_case(ATTENTION.but(window=window))
    attention_target.check_case(ATTENTION.but(requests="chunked", window=window, page_size=64))


def test_each_query_has_its_own_window(attention_target):
    sizes = {"heads": 4, "key_dim": 256, "value_dim": 256, "page_size": 16}
    attention_target.check_case(ATTENTION.but(requests=((8, 1300),), format="e4m3", window=1024, **sizes))


@pytest.mark.parametrize("keys", [1, 64, 700, 5000])
@every_operation
def test_a_sink_counts_once_however_the_keys_are_split(attention_target, case, keys):
    """With scores of zero and a sink worth all the keys, the denominator is twice their count."""
    call = case.but(requests=((1, keys),), top_k=keys).build(attention_target.device)
    count = int((call["indices"] >= 0).sum()) if "indices" in call else keys
    call["q"].zero_()
    call["sinks"] = torch.full((case.heads,), math.log(count), device=attention_target.device)
    _, lse = attention_target.check(call)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(2 * count)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@every_operation
def test_sinks_far_from_the_scores(attention_target, case, dtype):
    call, _ = solved(case.but(requests="short", padding=(0, 1)), attention_target.device)
    sinks = [-math.inf, -1000, -30, 0, 3, 10, 30, 1000]
    attention_target.check(call | {"sinks": torch.tensor(sinks, dtype=dtype, device=attention_target.device)})


@pytest.mark.parametrize("format", ["plain", "e4m3"])
@pytest.mark.parametrize("spread", [1e-3, 8.0, 100.0])
@every_operation
def test_scores_over_a_wide_range(attention_target, case, spread, format):
    attention_target.check_case(case.but(spread=spread, format=format))


@pytest.mark.parametrize(("dtype", "unrounded"), [("bf16", 0), ("bf16", 0.005), ("bf16", 1), ("fp16", 1)])
@pytest.mark.parametrize("spread", [15.0, 100.0])
@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize("case", [MLA, SPARSE_MLA], ids=["mla", "sparse"])
def test_large_scores_over_a_cache_with_four_scales(
    attention_target, case, queries, spread, dtype, unrounded
):
    heads = 64 if case is SPARSE_MLA and queries > 1 else 16
    requests = ((queries if case is MLA else 4, 300),)
    attention_target.check_case(
        case.but(
            requests=requests, heads=heads, format="grouped", spread=spread, dtype=dtype, unrounded=unrounded
        )
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("heads", [8, 64])
def test_a_key_whose_scales_lie_far_apart(attention_target, heads):
    """A group of zeros has a scale of 3e-33. Other writers give it 0."""
    call = MLA.but(requests=((2, 200),), heads=heads, format="grouped", spread=4.0).build(
        attention_target.device
    )
    scales = call["cache"].view(torch.float32)[..., 128:132]
    factors = torch.tensor([1, 1, 1, 0, 1e-30, -1, 1e-6, 3], device=scales.device)
    scales *= factors[Draw(attention_target.device).bytes(*scales.shape, high=8).long()]
    attention_target.check(call)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [8, 160])
def test_faint_keys_beside_one_that_takes_the_weight_and_has_no_value(attention_target, heads, dtype):
    """Beside a weight of 1, theirs would be subnormal in fp16."""
    case = ATTENTION.but(requests=((1, 32),), heads=heads, kv_heads=8, format="e4m3", dtype=dtype)
    call = case.build(attention_target.device)
    keys, values, page = raw(call["k_cache"]), raw(call["v_cache"]), call["block_table"][0, 0]
    keys[..., 0] = keys[page, 0] = values[page, 0] = 0
    keys[page, 0, :, 0] = 0x7E  # 448
    call["q"][..., 0] = 14 / (448 * call["scale"] * call["k_scale"])
    attention_target.check(call | {"v_scale": call["v_scale"] * 1e4})


@pytest.mark.parametrize("heads", [4, 40])
@pytest.mark.parametrize("format", ["e4m3", "grouped"])
@both_dense
def test_a_nan_code_that_is_seen_gives_nan(attention_target, case, format, heads):
    """And only in its own request. A fast decoder would read it as 480."""
    format = "e4m3_heads" if case is ATTENTION and format == "grouped" else format
    call = case.but(requests=((1, 70), (1, 70), (1, 70)), format=format, heads=heads).build(
        attention_target.device
    )
    expected = case.answer(call)
    for request, (name, code) in enumerate((("k_cache", 0x7F), ("v_cache", 0xFF))):
        raw(call.get(name, call.get("cache")))[call["block_table"][request, 2], 5, ..., 33] = code
    out, lse = attention_target.run(call)
    assert out[:2, :, 33].isnan().all()
    assert_attends((out[2:], lse[2:]), [each[2:] for each in expected], {})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("spread", "softcap"),
    [(100.0, 30.0), (1.0, 128.0), (100.0, 200.0), (1.0, 1e6), (1.0, 3e38), (1.0, 1e-37)],
)
def test_a_soft_cap_far_from_the_scores(attention_target, spread, softcap, dtype):
    for requests in ("short", "decode"):
        case = ATTENTION.but(requests=requests, kv_heads=4, spread=spread, softcap=softcap, dtype=dtype)
        attention_target.check_case(case)


@pytest.mark.parametrize("slope", [-1, 1], ids=["falling", "rising"])
@pytest.mark.parametrize("offset", [-500, 500])
@both_dense
def test_scores_that_drift_far_from_zero(attention_target, case, offset, slope):
    """Rising scores move the running maximum in every block, and falling ones never do."""
    call = case.but(requests="speculative").build(attention_target.device)
    cache, table = call.get("k_cache", call.get("cache")), call["block_table"]
    drift = offset + slope * torch.arange(table.shape[1], device=cache.device) * 2.0
    for pages in table:
        cache[pages, ..., -1] = drift.to(cache.dtype).reshape(-1, *[1] * (cache.dim() - 2))
    call["q"][..., -1] = 1 / call["scale"]
    attention_target.check(call)


@every_operation
def test_bf16_never_passes_through_fp16(attention_target, case):
    call = case.but(requests="short").build(attention_target.device)
    call["q"].mul_(2.0**-40)
    for name in call.keys() & {"k_cache", "v_cache", "cache"}:
        call[name].mul_(2.0**40)
    attention_target.check(call)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fp8", ["e4m3", "e4m3fnuz"])
@every_operation
def test_every_fp8_code(attention_target, case, fp8, dtype):
    """A lone key's value comes back exactly."""
    sizes = {"key_dim": 256, "value_dim": 256} if case is ATTENTION else {}
    case = case.but(requests=((1, 1),), format=f"{fp8}_unscaled", dtype=dtype, top_k=1, **sizes)
    call = case.build(attention_target.device)
    cache = call.get("v_cache", call.get("cache"))
    codes = torch.arange(cache.shape[-1], device=cache.device).byte()
    raw(cache)[1, 0] = codes.where(~codes.view(cache.dtype).float().isnan(), 0)
    call["q"].zero_()
    expected = case.answer(call)
    assert torch.equal(attention_target.check(call, expected)[0].double(), expected[0])


@pytest.mark.sanitize
@pytest.mark.parametrize("sinks", [False, True])
@every_operation
def test_tokens_that_see_no_key(attention_target, case, sinks):
    """A request with no keys, one with more queries than keys, and NaN tokens outside every request."""
    case = case.but(
        requests=((1, 0), (0, 0), (5, 2), (2, 70), (3, 0)), padding=(2, 70), sinks=sinks, top_k=64
    )
    out, lse = attention_target.check_case(case)
    blind = [0, 1, 2, 3, 4, 5, *range(10, len(out))]
    assert (out[blind] == 0).all()
    assert sinks or (lse[blind] == -math.inf).all()


@pytest.mark.parametrize("requests", [((1, 0),), ((0, 9),), ()], ids=str)
@both_dense
def test_a_batch_in_which_nothing_is_seen(attention_target, case, requests):
    call = case.but(requests=requests, padding=(0, 3)).build(attention_target.device)
    emptied = {name: call[name][:0] for name in call.keys() & {"k_cache", "v_cache", "cache"}}
    for changes in ({}, emptied, {"block_table": call["block_table"][:, :0]}):
        out, lse = attention_target.run(call | changes)
        assert (out == 0).all()
        assert (lse == -math.inf).all()


@every_operation
def test_no_tokens(attention_target, case):
    call = case.but(requests=((0, 9),), top_k=8).build(attention_target.device)
    out, lse = getattr(turnout, case.operation)(**call, return_lse=True)
    assert (out.shape, lse.shape) == ((0, case.heads, case.value_dim), (0, case.heads))


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", PAGE_SIZES)
@both_dense
def test_a_page_id_outside_the_cache_is_skipped(attention_target, case, page_size):
    call = case.but(requests="short", page_size=page_size).build(attention_target.device)
    table, pages = call["block_table"], len(call.get("k_cache", call.get("cache")))
    for column, page in enumerate((-1, pages, 2**31 - 1, -(2**31), 2**26)):
        table[0, column * 2 :: 13] = page
    table[1, 0] = pages + 1
    table[3] = -1
    attention_target.check(call)


@pytest.mark.sanitize
@both_dense
def test_lengths_past_the_table_or_below_zero(attention_target, case):
    call = case.but(requests=((2, 640), (1, 9), (3, 640), (1, 640))).build(attention_target.device)
    call["block_table"] = call["block_table"][:, :20].clone()
    call["kv_lens"][1:] = torch.tensor([-5, 321, 2**31 - 1])
    attention_target.check(call)


@pytest.mark.sanitize
@both_dense
def test_query_starts_out_of_order_stay_inside_the_tensors(attention_target, case):
    """The values are then unspecified. The harness checks the guards, and the next call must be right."""
    call, expected = solved(case.but(requests="short"), attention_target.device)
    tokens, count = len(call["q"]), len(call["query_starts"])
    for starts in ([0, tokens] * count, [-9, 2**31 - 1, 3, -(2**31)] * count):
        attention_target.run(call | {"query_starts": call["query_starts"].new_tensor(starts[:count])})
    attention_target.check(call, expected)


@both_dense
def test_requests_that_share_pages(attention_target, case):
    call = case.but(requests=((1, 200), (5, 130), (2, 97))).build(attention_target.device)
    call["block_table"][1:, :6] = call["block_table"][0, :6]
    attention_target.check(call)


@pytest.mark.sanitize
@pytest.mark.parametrize("page_size", PAGE_SIZES)
@both_dense
def test_pages_in_one_flat_list(attention_target, case, page_size):
    call, expected = solved(case.but(requests="short", page_size=page_size), attention_target.device)
    used = call["block_table"] > 0
    counts = used.sum(1)
    flat = {"block_table": call["block_table"][used], "page_starts": (counts.cumsum(0) - counts).int()}
    attention_target.check(call | flat, expected)


@pytest.mark.parametrize("top_k", [1, 63, 64, 65, 300, 2049])
def test_any_top_k(attention_target, top_k):
    attention_target.check_case(SPARSE_MLA.but(requests=((3, top_k + 50), (1, 7)), top_k=top_k, heads=4))


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["plain", "e4m3", "grouped"])
def test_indices_outside_the_cache_are_skipped(attention_target, format):
    """Slot 0 holds NaN. A repeated index counts each time."""
    call = SPARSE_MLA.but(requests=((6, 300),), top_k=256, format=format).build(attention_target.device)
    indices, slots = call["indices"], call["cache"].shape[0] * call["cache"].shape[1]
    for first, index in enumerate((-1, slots, 2**31 - 1, -(2**31), -2)):
        indices[0, first::7] = index
    indices[1] = -1
    indices[2, :-1] = -1
    indices[3, 64:192] = slots
    indices[4, ::2] = indices[4].max()
    attention_target.check(call)
    out, lse = attention_target.run(call | {"indices": indices[:, :0]})
    assert (out == 0).all()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("format", ["plain", "e4m3", "grouped"])
def test_sparse_with_every_key_chosen_is_dense(attention_target, format):
    case = MLA.but(requests="short", format=format, sinks=True)
    call, expected = solved(case, attention_target.device)
    dense = attention_target.check(call, expected)
    counts = Pages(case.requests, case.page_size, attention_target.device).visible_counts[:, None]
    positions = torch.arange(int(counts.max()), device=counts.device)
    positions = positions.where(positions < counts, -1)
    indices = attention_oracle.slots_at(positions, call["block_table"], call["query_starts"], case.page_size)
    shared = {name: call[name] for name in ("q", "cache", "scale", "latent", "sinks", "cache_scale")}
    sparse = attention_target.check(shared | {"indices": indices.int()}, expected)
    assert_attends(sparse, [each.double() for each in dense], call)


@every_operation
def test_the_call_allocates_what_it_is_not_given(attention_target, case):
    call, expected = solved(case.but(requests="short"), attention_target.device)
    attention_target.plan(call)
    operation = getattr(turnout, case.operation)
    out = operation(**call, kernel=attention_target.kernel)
    assert out.dtype == call["q"].dtype
    assert_attends((out, None), expected, call)
    given = torch.full_like(out, math.nan)
    result = operation(**call, out=given, return_lse=True, kernel=attention_target.kernel)
    assert result[0] is given
    assert_attends(result, expected, call)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 3, 8), (33, 20, 512), (1, 1, 200)], ids=str)
def test_merge(device, shape, dtype):
    draw = Draw(device)
    first, second = ((draw.normal(*shape).to(DTYPES[dtype]), draw.normal(*shape[:2]) * 3 + 200) for _ in "ab")
    for part, rows in ((first, slice(1, 3)), (second, slice(2, 4))):
        part[0][rows], part[1][rows] = math.nan, -math.inf
    second[1][4:5] -= 400
    expected = attention_oracle.merge_attention(first, second)
    assert_attends(turnout.merge_attention(first, second), expected, {})
    for place in range(2):
        parts = [
            [each.transpose(0, 1).contiguous().transpose(0, 1).clone() for each in part]
            for part in (first, second)
        ]
        out, lse = turnout.merge_attention(*parts, out=parts[place])
        assert out is parts[place][0]
        assert lse is parts[place][1]
        assert_attends((out, lse), expected, {})


def test_merged_halves_are_the_whole(device):
    call, expected = solved(SPARSE_MLA.but(sinks=True, padding=(0, 1)), device)
    left, right = call["indices"].tensor_split(2, 1)
    first = turnout.sparse_mla(**call | {"indices": left}, return_lse=True)
    second = turnout.sparse_mla(**call | {"indices": right, "sinks": None}, return_lse=True)
    assert_attends(turnout.merge_attention(first, second), expected, call)
