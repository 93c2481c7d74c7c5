"""DeepSeek-V4's attention: `sparse_mla` over two caches, with lengths and rows of 584 bytes."""

import math
import re

import pytest
import torch

import attention_oracle
import turnout
from attention_oracle import e8m0_parts
from ops.attention_cases import MLA, SPARSE_MLA, TWO_CACHES, e8m0_cache, solved
from ops.attention_harness import assert_attends
from ops.harness import LAYOUTS, captured, deep_in_a_pool, same_bits

both_formats = pytest.mark.parametrize("case", [TWO_CACHES, TWO_CACHES.but(format="plain")], ids=str)
both_kernels = pytest.mark.parametrize("heads", [8, 64])


@pytest.mark.parametrize("heads", [1, 8, 16, 20, 64, 65, 128])
@both_formats
def test_any_head_count(attention_target, case, heads):
    attention_target.check_case(case.but(heads=heads, tokens=3))


@pytest.mark.parametrize("tokens", [1, 32, 132, 700])
@both_kernels
@both_formats
def test_decode_and_prefill_at_the_models_sizes(gpu_attention_target, case, heads, tokens):
    case = case.but(heads=heads, tokens=tokens, lists=((128, 64), (512, 64)))
    gpu_attention_target.check_case(case)
    gpu_attention_target.check_case(case.but(lengths=(False, False), sinks=False))


@pytest.mark.parametrize(("heads", "tokens"), [(64, 16), (64, 33), (64, 60), (128, 24)])
@pytest.mark.parametrize("lists", [((128, 64),), ((128, 64), (32, 2)), ((128, 64), (128, 2))], ids=str)
def test_equal_lists_too_short_to_split(gpu_attention_target, lists, heads, tokens):
    case = TWO_CACHES.but(heads=heads, tokens=tokens, lists=lists, lengths=(False,) * len(lists))
    gpu_attention_target.check_case(case)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("lists", "lengths"),
    [
        (((100, 64),), (True,)),
        (((70, 7),), (False,)),
        (((1, 1), (700, 256)), (False, True)),
        (((65, 3), (1, 1)), (True, False)),
        (((0, 4), (90, 16)), (True, True)),
        (((90, 16), (0, 4)), (True, True)),
    ],
    ids=str,
)
@both_formats
def test_lists_of_any_size(attention_target, case, lists, lengths):
    attention_target.check_case(case.but(lists=lists, lengths=lengths))


@pytest.mark.parametrize(
    "case",
    [
        TWO_CACHES.but(dtype="fp16"),
        TWO_CACHES.but(format="grouped", key_dim=576),
        TWO_CACHES.but(format="e4m3", key_dim=320, value_dim=256),
        TWO_CACHES.but(format="plain", key_dim=48, value_dim=32, dtype="fp16"),
        TWO_CACHES.but(format="grouped", key_dim=576, lists=((300, 16),)),
        TWO_CACHES.but(format="plain", key_dim=576, lists=((300, 16),)),
        MLA.but(requests="short", format="e8m0", key_dim=512),
        SPARSE_MLA.but(requests="short", format="e8m0", key_dim=512, page_size=1),
    ],
    ids=str,
)
def test_each_feature_goes_with_the_other_kinds_of_call(attention_target, case):
    attention_target.check_case(case)


@pytest.mark.sanitize
@both_formats
def test_indices_and_lengths_out_of_range(attention_target, case):
    """The first cache has more slots than the second, so each list must be held to its own."""
    call = case.but(lists=((200, 64), (130, 2)), sinks=False).build(attention_target.device)
    for prefix in ("", "extra_"):
        slots = math.prod(call[f"{prefix}cache"].shape[:2])
        for first, index in enumerate((-1, slots, 2**31 - 1, -(2**31))):
            call[f"{prefix}indices"][:, first::7] = index
        call[f"{prefix}indices"][1] = call[f"{prefix}indices"][0]
        call[f"{prefix}lengths"][1:4] = torch.tensor([2**31 - 1, -(2**31), 0])
    out, lse = attention_target.check(call)
    assert (out[2:4] == 0).all()
    assert (lse[2:4] == -math.inf).all()
    for name in ("cache", "extra_cache"):
        attention_target.check(call | {name: call[name][:0]})


@pytest.mark.parametrize("spread", [1e-3, 15.0, 100.0])
def test_scores_over_a_wide_range(attention_target, spread):
    attention_target.check_case(TWO_CACHES.but(spread=spread))


@pytest.mark.parametrize("power", [-100, -20, 20, 100])
def test_scales_far_from_one(attention_target, power):
    call = TWO_CACHES.build(attention_target.device)
    call["q"] *= 2.0**-power
    for name in ("cache", "extra_cache"):
        rows, scales = e8m0_parts(call[name])
        rows[..., 448:].view(torch.bfloat16).mul_(2.0**power)
        scales.copy_(scales.int() + power)
    attention_target.check(call)


def test_keys_beyond_the_range_of_fp16_queries(attention_target):
    """A large key that no query likes must not spoil the others."""
    call = TWO_CACHES.but(dtype="fp16", tokens=2).build(attention_target.device)
    rows, scales = e8m0_parts(call["extra_cache"])
    rows[1, 0, :64], scales[1, 0, 0] = 0x7E, 127 + 10
    call["extra_indices"][0, 0] = 2
    call["q"][..., :64] = -call["q"][..., :64].abs() / 16
    attention_target.check(call)


@pytest.mark.parametrize("scale_code", [0, 1, 100, 127, 200])
def test_every_code_of_a_lone_key_comes_back_exactly(attention_target, scale_code):
    case = TWO_CACHES.but(tokens=1, lists=((0, 1), (1, 2)), sinks=False)
    call = case.build(attention_target.device)
    rows, scales = e8m0_parts(call["extra_cache"])
    codes = torch.arange(448, device=rows.device) % 256
    # Under the least scales, smaller codes give subnormal values, which a GPU may flush.
    rows[0, 1, :448] = codes.where((codes % 128 != 127) & ((codes % 128 >= 64) | (scale_code > 1)), 0)
    scales[0, 1, :7] = scale_code + torch.arange(7)
    call["extra_indices"].fill_(1)
    call["q"].zero_()
    expected = case.answer(call)
    assert torch.equal(attention_target.check(call, expected)[0].double(), expected[0])


@pytest.mark.parametrize(("part", "byte"), [(0, 33), (0, 400), (1, 0), (1, 6)])
def test_a_nan_code_that_is_seen_gives_nan(attention_target, part, byte):
    """And only in its own token."""
    call = TWO_CACHES.but(tokens=2).build(attention_target.device)
    call["extra_indices"][call["extra_indices"] == 5] = -1
    expected = TWO_CACHES.answer(call)
    call["extra_indices"][0, 70] = 5
    e8m0_parts(call["extra_cache"])[part][2, 1, byte] = 0xFF
    out, lse = attention_target.run(call)
    assert out[0].isnan().any(1).all()
    assert_attends((out[1:], lse[1:]), [each[1:] for each in expected], {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_lists(attention_target, layout):
    call, expected = solved(TWO_CACHES, attention_target.device)
    names = "q", "indices", "lengths", "extra_indices", "extra_lengths"
    attention_target.check(call | {name: LAYOUTS[layout](call[name]) for name in names}, expected)


def test_a_row_four_gigabytes_into_the_second_pool(attention_target):
    call, expected = solved(TWO_CACHES, attention_target.device)
    near = attention_target.check(call, expected)
    pool, skipped = deep_in_a_pool(call["extra_cache"].clone())
    indices = (call["extra_indices"] + 2 * skipped).where(call["extra_indices"] >= 0, -1)
    far = attention_target.run(call | {"extra_cache": pool, "extra_indices": indices}, poison=0x01)
    assert all(same_bits(*pair) for pair in zip(near, far, strict=True))


@both_kernels
def test_a_graph_replays_with_new_lengths(gpu_attention_target, heads):
    call = TWO_CACHES.but(heads=heads, tokens=33, lists=((128, 64), (4096, 2)), lengths=(False, False)).build(
        "cuda"
    )
    call |= {name: call["indices"].new_zeros(33) for name in ("lengths", "extra_lengths")}
    workspace = call["cache"].new_empty(gpu_attention_target.plan(call).workspace_bytes)
    out = torch.empty_like(call["q"])
    options = {"out": out, "workspace": workspace, "kernel": gpu_attention_target.kernel}
    graph = captured(lambda: turnout.sparse_mla(**call, **options))
    for longest in (4096, 1, 40):
        call["lengths"].random_(0, 129)
        call["extra_lengths"].random_(0, longest)[5] = 4096
        graph.replay()
        assert_attends((out, None), attention_oracle.sparse_mla(**call), call)


def test_under_torch_compile():
    call, expected = solved(TWO_CACHES, "cpu")
    compiled = torch.compile(lambda: turnout.sparse_mla(**call), backend="aot_eager", fullgraph=True)
    assert_attends((compiled(), None), expected, call)


FAULTS = [
    ("lengths", lambda lengths: lengths.long(), TypeError, "lengths has dtype int64; expected int32"),
    ("extra_lengths", lambda lengths: lengths[1:], ValueError, "extra_lengths has shape [4]; expected [5]"),
    ("extra_indices", lambda indices: indices[:, None], ValueError, "extra_indices has 3 dimensions"),
    ("extra_indices", lambda _: None, ValueError, "extra_indices is None; expected both"),
    ("extra_cache", lambda _: None, ValueError, "extra_cache is None; expected both"),
    ("extra_cache", lambda cache: cache[..., :512].bfloat16(), TypeError, "extra_cache has dtype bfloat16"),
    ("extra_cache", lambda cache: cache[..., :528], ValueError, "expected [pages, page_size, 584]"),
    ("cache", lambda cache: cache[:, ::2], ValueError, "cache has rows 1168 bytes apart; expected 584"),
    ("cache", lambda cache: cache[:, :3].contiguous(), ValueError, "with pages 1752 bytes apart"),
    ("cache", lambda _: e8m0_cache(2, 4, "cpu")[0][:, 1:], ValueError, "cache starts 8 bytes past"),
    ("cache_scale", lambda _: torch.ones(1), ValueError, "cache_scale was given with a cache of uint8"),
    ("latent", lambda _: 448, ValueError, "expected both to be 512 for a cache with rows of 584 uint8"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), FAULTS, ids=[each[3] for each in FAULTS])
def test_bad_input_is_refused_by_name(name, spoil, error, message):
    call, _ = solved(TWO_CACHES, "cpu")
    with pytest.raises(error, match=re.escape(message)):
        turnout.sparse_mla(**call | {name: spoil(call[name])})


def test_out_may_not_overlap_the_second_cache():
    call = TWO_CACHES.but(format="plain", heads=2).build("cpu")
    with pytest.raises(ValueError, match="out overlaps extra_cache"):
        turnout.sparse_mla(**call, out=call["extra_cache"][:5])
