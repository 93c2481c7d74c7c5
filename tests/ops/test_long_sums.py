"""Sums over very many keys keep their accuracy."""

import math

import pytest
import torch

from ops.attention_cases import ATTENTION, MLA
from ops.attention_harness import assert_attends

# More than a GPU has blocks, so that each sums whole requests.
REQUESTS = 400
KERNELS = {
    "decode": ATTENTION.but(heads=4, kv_heads=4),
    "d64": ATTENTION.but(heads=32, kv_heads=1),
    "d128": ATTENTION.but(heads=128, kv_heads=1, key_dim=128, value_dim=128),
    "decode_mla": MLA.but(heads=16),
    "mla": MLA.but(heads=64),
}


def _copies(call, count):
    """So many requests like the call's only one."""
    queries = len(call["q"])
    return call | {
        "q": call["q"].repeat(count, 1, 1),
        "block_table": call["block_table"].expand(count, -1),
        "query_starts": torch.arange(count + 1, dtype=torch.int32, device=call["q"].device) * queries,
        "kv_lens": call["kv_lens"].repeat(count),
    }


def _check_repeated_page(target, case, repeats, requests):
    """One page over and over gives what it gives once."""
    case = case.but(requests=((1, 1024),), page_size=1024, spread=0.1)
    call = case.build(target.device)
    values = call["v_cache"] if "v_cache" in call else call["cache"][..., :512]
    values += 1
    out, lse = case.answer(call)
    call |= {
        "block_table": call["block_table"][:, :1].repeat(1, repeats),
        "kv_lens": call["kv_lens"] * repeats,
    }
    expected = out.repeat(requests, 1, 1), lse.repeat(requests, 1) + math.log(repeats)
    target.check(_copies(call, requests), expected)


@pytest.mark.parametrize(("dtype", "repeats"), [("fp16", 2**10), ("bf16", 2**12)])
@pytest.mark.parametrize("name", KERNELS)
def test_a_million_values_of_one_sign(gpu_attention_target, name, dtype, repeats):
    _check_repeated_page(gpu_attention_target, KERNELS[name].but(dtype=dtype), repeats, 132)


def test_millions_of_equal_terms(attention_target):
    """Each addition then rounds the same way."""
    case = ATTENTION.but(
        heads=1, kv_heads=1, key_dim=8, value_dim=8, dtype="fp16", requests=((1, 1024),), page_size=1024
    )
    call = case.build(attention_target.device)
    call["q"].zero_()
    call["v_cache"].fill_(1.1)
    call |= {"block_table": call["block_table"][:, :1].repeat(1, 2**15), "kv_lens": call["kv_lens"] * 2**15}
    out, _ = attention_target.run(call)
    torch.testing.assert_close(out, torch.full_like(out, 1.1), rtol=1.5e-3, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        *(each.but(sinks=True) for each in KERNELS.values()),
        ATTENTION.but(heads=32, kv_heads=1, key_dim=256, value_dim=256, window=30_000, format="e4m3"),
        MLA.but(heads=8, format="grouped"),
    ],
    ids=str,
)
def test_segments_of_unequal_weight(gpu_attention_target, case):
    """The last query alone sees a NaN, which sends the other one down the slow path."""
    case = case.but(requests=((2, 50_000),), heads=max(4, case.heads // 2), dtype="fp16", spread=4.0)
    call = case.build("cuda")
    expected = [each.repeat(REQUESTS, *[1] * (each.dim() - 1)) for each in case.answer(call)]
    gpu_attention_target.check(_copies(call, REQUESTS), expected)

    if case.format == "plain" and case.heads <= 16:
        call.get("v_cache", call.get("cache"))[call["block_table"][0, 49_999 // 16], 15] = math.nan
        out, lse = gpu_attention_target.run(_copies(call, REQUESTS))
        assert out[1::2].isnan().all()
        assert_attends((out[::2], lse[::2]), [each[::2] for each in expected], {})


@pytest.mark.parametrize("format", ["plain", "grouped"])
@pytest.mark.parametrize("heads", [16, 64])
def test_segments_of_a_latent_in_bf16(gpu_attention_target, heads, format):
    case = MLA.but(requests=((1, 600_000),), heads=heads, format=format, spread=4.0, page_size=64)
    call = case.build("cuda")
    expected = [each.repeat(200, *[1] * (each.dim() - 1)) for each in case.answer(call)]
    gpu_attention_target.check(_copies(call, 200), expected)
