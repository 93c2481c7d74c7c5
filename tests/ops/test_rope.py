"""`rope_attention` and `rope_write_mla` on every kernel, and `attention` in the calls of a few tokens that
Hopper's "short" kernel takes."""

import pytest
import torch

import attention_oracle
import turnout
from ops.attention_cases import ATTENTION, Pages
from ops.attention_harness import AttentionTarget, assert_attends, is_short
from ops.cases import DTYPES, Draw
from ops.harness import LAYOUTS, POISON, assert_same, swapped
from ops.rope_harness import HEAD_AXES, TABLE_ROWS, Rope, attended, check_rope_attention, check_rope_write_mla

FEW = ATTENTION.but(requests=((1, 150), (3, 35), (0, 5), (1, 1), (2, 17)))
NORMED = Rope(norms="qk")
ROPES = [
    Rope(),
    Rope(interleaved=True, norms="qk", table=torch.bfloat16, positions=torch.int32),
    Rope(rotary_dim=16, norms="q", table=torch.float16),
    Rope(rotary_dim=32, interleaved=True, positions=None),
    Rope(rotary_dim=48, norms="k", table=torch.bfloat16, positions=None),
]
every_rope = pytest.mark.parametrize("rope", ROPES, ids=str)
both_sizes = pytest.mark.parametrize(
    "case", [FEW, FEW.but(key_dim=128, value_dim=128, dtype="fp16")], ids=["64", "128"]
)


def _check(target, case, rope=NORMED):
    _, expected = check_rope_attention(target, rope.attention(case, target.device), f"{case} {rope}")
    assert expected[0].any()
    assert not expected[0].isnan().any()


def _check_both(target, case):
    target.check_case(case)
    _check(target, case)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_oracle_turns_each_pair_by_its_angle(interleaved):
    heads = torch.arange(1.0, 7.0).view(1, 1, 6)
    quarter_and_half = torch.tensor([[9.0, 9, 9, 9], [0, -1, 1, 0]])
    turned = attention_oracle.rope(heads, quarter_and_half, torch.tensor([1]), interleaved)
    assert turned.flatten().tolist() == ([-2, 1, -3, -4, 5, 6] if interleaved else [-3, -2, 1, -4, 5, 6])


@every_rope
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [64, 128])
def test_every_rotation(attention_target, dim, dtype, rope):
    _check(attention_target, FEW.but(key_dim=dim, value_dim=dim, dtype=dtype), rope)


@pytest.mark.sanitize
@both_sizes
def test_one_of_each(attention_target, case):
    case = case.but(requests=((1, 600), (0, 3), (3, 40), (1, 1)), padding=(1, 1), sinks=True)
    _check_both(attention_target, case)
    _check(attention_target, case.but(requests="short", format="e4m3_heads"), ROPES[2])


@pytest.mark.parametrize(
    "case",
    [
        FEW.but(format="e4m3"),
        FEW.but(format="e4m3fnuz_heads"),
        FEW.but(format="e4m3_heads", dtype="fp16", key_dim=128, value_dim=128),
        FEW.but(format="e4m3_unscaled", softcap=2.0),
        FEW.but(key_dim=192, value_dim=128),
        FEW.but(key_dim=256, value_dim=256, window=9),
        FEW.but(key_dim=80, value_dim=40),
        FEW.but(key_dim=512, value_dim=512, kv_heads=1),
        ATTENTION.but(sinks=True, window=37, padding=(1, 2)),
        ATTENTION.but(requests="many", kv_heads=8),
    ],
    ids=str,
)
def test_other_caches_and_larger_batches(attention_target, case):
    _check(attention_target, case)
    _check(attention_target, case, ROPES[3])


@both_sizes
def test_key_counts(attention_target, case):
    """Around a tile of 16, and around each number of blocks that may share them."""
    counts = [1, 2, 15, 16, 17, 33, 127, 128, 129, 257]
    counts += [511, 1024, 1025, 2047, 2049, 4100, 20_001] * (attention_target.device == "cuda")
    for keys in counts:
        _check_both(attention_target, case.but(requests=((1, keys),), sinks=keys % 2 == 1))


@pytest.mark.parametrize(
    "requests",
    [
        ((8, 8),),
        ((8, 20),),
        ((4, 514), (4, 18)),
        tuple((1, 1 + 45 * each) for each in range(8)),
        (*[(0, 7)] * 30, (2, 40), (1, 300)),
        ((1, 0), (5, 2), (1, 70)),
    ],
    ids=["prefill", "across_tiles", "two", "eight", "thirty_two", "blind"],
)
@both_sizes
def test_batches_of_a_few_tokens(attention_target, case, requests):
    case = case.but(requests=requests)
    assert is_short(case.build("cpu"))
    _check_both(attention_target, case)
    attention_target.check_case(case.but(causal=False, sinks=True))


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(1, 1), (3, 1), (10, 2), (9, 1), (16, 16), (64, 8), (32, 2), (17, 1), (130, 2)]
)
@both_sizes
def test_head_groups(attention_target, case, heads, kv_heads):
    _check_both(attention_target, case.but(heads=heads, kv_heads=kv_heads, sinks=True))


@pytest.mark.parametrize("window", [1, 2, 16, 17, 128, 2**31 - 1])
def test_windows(attention_target, window):
    _check_both(attention_target, FEW.but(requests=((1, 700), (5, 131), (2, 2)), window=window, sinks=True))


@pytest.mark.parametrize("page_size", [1, 3, 24, 64, 5000])
def test_page_sizes(attention_target, page_size):
    case = FEW.but(page_size=page_size)
    _check_both(attention_target, case)
    call = case.build(attention_target.device)
    used = call["block_table"] > 0
    flat = {
        "block_table": call["block_table"][used],
        "page_starts": (used.sum(1).cumsum(0) - used.sum(1)).int(),
    }
    attention_target.check(call | flat, case.answer(call))


@pytest.mark.parametrize("spread", [1e-3, 8.0, 100.0])
def test_scores_over_a_wide_range(attention_target, spread):
    attention_target.check_case(FEW.but(spread=spread, requests=((1, 900), (3, 35))))


@pytest.mark.sanitize
def test_pages_and_lengths_outside_their_range(attention_target):
    call = NORMED.attention(FEW.but(requests=((2, 300), (1, 9), (3, 300), (1, 40))), attention_target.device)
    call["block_table"] = table = call["block_table"][:, :12].clone()
    table[0, :8:2] = table.new_tensor([-1, len(call["k_cache"]), 2**31 - 1, -(2**31)])
    table[3] = -1
    call["kv_lens"][1:3] = table.new_tensor([-5, 2**31 - 1])
    check_rope_attention(attention_target, call)


@pytest.mark.gpu
@both_sizes
@pytest.mark.parametrize("name", ["query_starts", "kv_lens", "block_table", "slots", "positions"])
def test_an_array_that_the_launch_before_writes(case, name):
    """A norm of one long row lets the call start early, and later copies the array, as its sum with 0."""
    call = NORMED.attention(case, "cuda")
    expected, array = turnout.rope_attention(**call), call[name]
    row = torch.zeros(1, 40_000, dtype=torch.bfloat16, device="cuda")
    zeros, copy = torch.zeros_like(row), torch.zeros_like(row)
    row.view(array.dtype)[0, -array.numel() :] = array.flatten()
    call[name] = copy.view(array.dtype)[0, -array.numel() :].view(array.shape)
    before = call["k_cache"].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        turnout.rms_norm(row, zeros[0], residual=zeros, summed=copy)
        actual = turnout.rope_attention(**call)
    for _ in range(3):
        copy.zero_()
        graph.replay()
        assert_same("out", actual, expected, HEAD_AXES)
        assert torch.equal(call["k_cache"].view(torch.int16), before.view(torch.int16))


@both_sizes
def test_a_slot_outside_the_cache_leaves_the_old_key_visible(attention_target, case):
    call = NORMED.attention(case, attention_target.device)
    slots = call["slots"]
    # The last would be the token's own slot if it were cut to 32 bits.
    slots[0], slots[2], slots[4], slots[6] = -1, len(call["k_cache"]) * 16, -(2**31), slots[6] + 2**32
    _, expected = check_rope_attention(attention_target, call)
    assert not expected[0].isnan().any()


@both_sizes
def test_a_key_that_another_request_writes_is_seen(attention_target, case):
    """The later requests go on from the first, whose new keys lie in the pages that they share."""
    call = NORMED.attention(case.but(requests=((4, 48), (1, 49), (2, 300))), attention_target.device)
    call["block_table"][1:, :3] = call["block_table"][0, :3]
    _, expected = check_rope_attention(attention_target, call)
    assert not expected[0].isnan().any()


@pytest.mark.parametrize("seed", range(3))
def test_slots_anywhere_among_the_keys(attention_target, seed):
    """A token outside every request is written too."""
    case, device = FEW.but(requests=((1, 40), (3, 20), (1, 3)), padding=(1, 2)), attention_target.device
    call, seen = NORMED.attention(case, device), Pages(case.requests, case.page_size, device).seen
    call["slots"] = seen[Draw(device, seed).uniform(0, 1, len(seen)).argsort()[:8]]
    _, expected = check_rope_attention(attention_target, call)
    assert not expected[0].isnan().any()


@pytest.mark.sanitize
@pytest.mark.parametrize("position", [-1, TABLE_ROWS, 2**32 + 3])
def test_a_position_outside_the_table_gives_nan_from_its_token_on(attention_target, position):
    call = Rope(rotary_dim=32).attention(FEW, attention_target.device)
    call["positions"][2] = position
    (out, _), _ = check_rope_attention(attention_target, call)
    assert out.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [2, 3]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_arguments(attention_target, layout):
    """The caches are halves of one buffer, with heads before rows."""
    call = NORMED.attention(FEW, attention_target.device)
    names = "q", "k", "v", "slots", "cos_sin", "positions", "q_norm", "k_norm"
    call |= {name: LAYOUTS[layout](call[name]) for name in names}
    both = swapped(torch.stack((call["k_cache"], call["v_cache"]), 1), 2, 3)
    check_rope_attention(attention_target, call | {"k_cache": both[:, 0], "v_cache": both[:, 1]})


def test_the_same_bits_whatever_the_workspace_held(attention_target):
    call = NORMED.attention(FEW.but(requests=((1, 1500), (2, 90))), attention_target.device)
    first, second = (check_rope_attention(attention_target, call, poison=each)[0] for each in (0, POISON))
    assert_same("a later run", second[0], first[0], HEAD_AXES)


def test_the_calls_allocate_what_they_are_not_given(device):
    call = NORMED.attention(FEW, device)
    assert_attends((turnout.rope_attention(**call), None), attended(call), call)
    call = NORMED.mla(device)
    assert_same("out", turnout.rope_write_mla(**call), check_rope_write_mla(call), HEAD_AXES)


def test_no_tokens(device):
    call = NORMED.attention(FEW.but(requests=((0, 9),)), device)
    assert turnout.rope_attention(**call).shape == (0, 8, 64)
    assert turnout.rope_write_mla(**NORMED.mla(device, tokens=0)).shape == (0, 5, 64)


@pytest.mark.sanitize
@every_rope
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["plain", "e4m3", "e4m3fnuz", "grouped"])
def test_mla(device, format, dtype, rope):
    check_rope_write_mla(rope.mla(device, format, dtype))


@every_rope
@pytest.mark.parametrize(("dim", "dtype"), [(64, "bf16"), (128, "fp16")])
def test_a_batch_that_is_written_by_whole_heads(auto, dim, dtype, rope):
    sizes = {"heads": 18, "kv_heads": 3, "key_dim": dim, "value_dim": dim, "dtype": dtype}
    case = ATTENTION.but(requests=((130, 130), (1, 9)), padding=(1, 2), **sizes)
    _check(AttentionTarget(auto.device), case, rope)


@pytest.mark.sanitize
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_large_mla_batch_with_a_position_outside_the_table(device, interleaved):
    call = NORMED.but(interleaved=interleaved).mla(device, tokens=131, heads=37)
    call["positions"][4] = TABLE_ROWS
    assert check_rope_write_mla(call)[4].isnan().all()


@pytest.mark.parametrize(
    ("tokens", "heads", "latent", "rope"),
    [(1, 128, 512, 64), (300, 1, 256, 32), (3, 20, 40, 16), (2, 3, 384, 128)],
)
def test_mla_sizes(device, tokens, heads, latent, rope):
    check_rope_write_mla(NORMED.mla(device, tokens=tokens, heads=heads, latent=latent, rope=rope))


def test_mla_with_a_position_outside_the_table_or_no_pages(device):
    call = NORMED.mla(device)
    call["positions"][1] = TABLE_ROWS
    out = check_rope_write_mla(call)
    assert out.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [1]
    assert_same("out", turnout.rope_write_mla(**call | {"cache": call["cache"][:0]}), out, HEAD_AXES)
