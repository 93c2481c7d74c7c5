"""Each cache write stores exactly the bytes of its format, and no others."""

import math

import pytest
import torch

import attention_oracle
import oracle
import turnout
from attention_oracle import raw
from ops.attention_cases import e8m0_cache, fill, fill_e8m0
from ops.cases import DTYPES, Draw
from ops.harness import Guarded, deep_in_a_pool, inside_poison, same_bits
from oracle import FP8

PAGES, PAGE_SIZE, TOKENS = 9, 7, 41
pytestmark = pytest.mark.sanitize


def _slots(device, dtype=torch.int32):
    slots = torch.randperm(PAGES * PAGE_SIZE, generator=torch.Generator().manual_seed(0))[:TOKENS]
    # The last would be slot 3 if it were cut to 32 bits.
    slots[5:9] = torch.tensor(
        [-1, PAGES * PAGE_SIZE, -(2**31), 2**32 + 3 if dtype == torch.int64 else 2**31 - 1]
    )
    return slots.to(device, dtype)


def _values(draw, dtype, *shape):
    """Rows from far below e4m3's range to far above it, one of them zeros."""
    sizes = 2 ** draw.uniform(-18, 11, TOKENS, *[1] * len(shape))
    sizes[1] = 0
    return (draw.normal(TOKENS, *shape) * sizes).to(DTYPES[dtype])


class _Cache(Guarded):
    """Holds other bytes than NaN, so that a stored NaN shows too."""

    def __init__(self, rows):
        super().__init__((PAGES, PAGE_SIZE, *rows.shape[1:]), rows.dtype, rows.device, poison=0x5A)
        self.rows, self.before = rows, self.tensor.clone()

    def assert_holds_its_rows(self, slots):
        kept = (slots >= 0) & (slots < PAGES * PAGE_SIZE)
        expected = fill(self.before, slots[kept].long(), raw(self.rows)[kept])
        wrong = (raw(self.tensor) != raw(expected)).nonzero()
        assert len(wrong) == 0, f"{len(wrong)} values differ, at [page, offset, ...] {wrong[:6].tolist()}"
        self.assert_intact("the cache")


@pytest.mark.parametrize("format", ["plain", "e4m3", "e4m3_heads", "e4m3_unscaled", "e4m3fnuz_heads"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "key_dim", "value_dim"), [(8, 64, 64), (3, 192, 128), (1, 16, 272)])
def test_keys_and_values(device, heads, key_dim, value_dim, dtype, format):
    draw, slots = Draw(device), _slots(device, torch.int64 if heads == 3 else torch.int32)
    k, v = (_values(draw, dtype, heads, dim) for dim in (key_dim, value_dim))
    k[2, 0, :2] = k.new_tensor([math.inf, -math.inf])
    count = {"e4m3": 1, "e4m3_heads": heads, "e4m3fnuz_heads": heads}.get(format)
    k_scale, v_scale = (count and draw.uniform(0.01, 0.5, count) for _ in "kv")
    caches = [
        _Cache(
            new
            if format == "plain"
            else attention_oracle.e4m3(
                new, torch.ones(()) if scale is None else scale[:, None], FP8[format.partition("_")[0]]
            )
        )
        for new, scale in ((k, k_scale), (v, v_scale))
    ]
    turnout.write_kv_cache(k, v, caches[0].tensor, caches[1].tensor, slots, k_scale=k_scale, v_scale=v_scale)
    for cache in caches:
        cache.assert_holds_its_rows(slots)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fp8", FP8)
def test_every_16_bit_value_rounds_to_its_nearest_code(device, fp8, dtype):
    values = (
        torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(DTYPES[dtype]).view(-1, 1, 256)
    )
    k_cache, v_cache = (torch.zeros(256, 1, 1, 256, dtype=FP8[fp8], device=device) for _ in "kv")
    scale = torch.tensor(0.3, device=device)
    turnout.write_kv_cache(values, values, k_cache, v_cache, torch.arange(256, device=device), v_scale=scale)
    for cache, divisor in ((k_cache, torch.ones(())), (v_cache, scale)):
        expected = oracle.floats(attention_oracle.e4m3(values, divisor, FP8[fp8]))
        torch.testing.assert_close(oracle.floats(cache[:, 0]), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rope_dim", [64, 0])
@pytest.mark.parametrize(
    ("latent_dim", "format"),
    [(512, "plain"), (256, "e4m3"), (512, "e4m3"), (512, "e4m3fnuz"), (512, "grouped")],
)
def test_latent_rows(device, latent_dim, format, rope_dim, dtype):
    draw, slots = Draw(device), _slots(device)
    rows = _values(draw, dtype, latent_dim + rope_dim)
    rows[3, 128:256] = 0
    latent, rope = rows.tensor_split([latent_dim], 1)
    scale = draw.uniform(0.01, 0.5, 1) if format in FP8 else None
    if format != "plain":
        rows = (
            attention_oracle.grouped_rows(latent, rope)
            if scale is None
            else attention_oracle.e4m3(rows, scale, FP8[format])
        )
    cache = _Cache(rows)
    turnout.write_mla_cache(latent, rope, cache.tensor, slots, cache_scale=scale)
    cache.assert_holds_its_rows(slots)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_of_584_bytes(device, dtype):
    rows, slots = _values(Draw(device), dtype, 512), _slots(device, torch.int64)
    rows[2], rows[3, 64:128] = 448 / 64, 0
    (cache, memory), (expected, expected_memory) = (e8m0_cache(PAGES, PAGE_SIZE, device, 0x5A) for _ in "ab")
    turnout.write_mla_cache(rows, rows[:, :0], cache, slots)
    kept = (slots >= 0) & (slots < PAGES * PAGE_SIZE)
    fill_e8m0(expected, slots[kept], rows[kept])
    assert torch.equal(memory.memory, expected_memory.memory)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [16, 128, 256])
@pytest.mark.parametrize("format", ["plain", "e4m3", "e4m3_rounded", "e4m3fnuz", "e4m3fnuz_rounded"])
def test_index_keys(device, format, dim, dtype):
    keys, slots = _values(Draw(device), dtype, dim), _slots(device, torch.int64)
    # A scale that is a power of two already must not be raised.
    keys[2] = 448 / 64
    name, _, rounded = format.partition("_")
    caches = [
        _Cache(each)
        for each in ([keys] if format == "plain" else attention_oracle.index_rows(keys, rounded, FP8[name]))
    ]
    scales = None if format == "plain" else caches[1].tensor
    turnout.write_index_cache(keys, caches[0].tensor, slots, scales=scales, round_scales=bool(rounded))
    for cache in caches:
        cache.assert_holds_its_rows(slots)


@pytest.mark.parametrize(("before", "after"), [(16, 48), (1, 2)], ids=["padded", "misaligned"])
def test_strided_arguments(device, before, after):
    """The caches are halves of one buffer, with heads before rows."""
    draw, slots = Draw(device), _slots(device)
    k, v = (inside_poison(_values(draw, "bf16", 3, 64), before, after)[0] for _ in "kv")
    both = k.new_zeros(PAGES, 2, 3, PAGE_SIZE, 64).transpose(2, 3)
    turnout.write_kv_cache(k, v, both[:, 0], both[:, 1], slots.repeat_interleave(2)[::2])
    kept = (slots >= 0) & (slots < PAGES * PAGE_SIZE)
    for cache, new in zip(both.unbind(1), (k, v), strict=True):
        assert same_bits(cache, fill(torch.zeros_like(cache), slots[kept].long(), new[kept]))


def test_a_row_four_gigabytes_into_the_pool(device):
    rows = _values(Draw(device), "bf16", 576)
    pool, skipped = deep_in_a_pool(rows.new_zeros(PAGES, PAGE_SIZE, 576))
    slots = torch.arange(TOKENS, dtype=torch.int32, device=device) + skipped * PAGE_SIZE
    turnout.write_mla_cache(rows[:, :512], rows[:, 512:], pool, slots)
    assert same_bits(pool[skipped:].flatten(0, 1)[:TOKENS], rows)


def test_no_tokens(device):
    cache = torch.ones(2, 4, 128, dtype=torch.bfloat16, device=device)
    turnout.write_index_cache(cache[0, :0], cache, torch.zeros(0, dtype=torch.int32, device=device))
    assert (cache == 1).all()
