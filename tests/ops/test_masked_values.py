"""A NaN or an infinity in the cache reaches only the queries that see it."""

import math

import pytest
import torch

from attention_oracle import raw
from ops.attention_cases import ATTENTION, MLA
from ops.attention_harness import assert_attends

DECODE = ATTENTION.but(kv_heads=4, heads=8)
CASES = {
    "prefill": ATTENTION.but(requests=((100, 100),), heads=2),
    "d128": ATTENTION.but(requests=((100, 100),), key_dim=128, value_dim=128, dtype="fp16", sinks=True),
    "d256_fp8": ATTENTION.but(requests=((100, 100),), key_dim=256, value_dim=256, format="e4m3_heads"),
    "fnuz": ATTENTION.but(requests=((100, 100),), format="e4m3fnuz_heads"),
    "d40_capped": ATTENTION.but(requests=((30, 90),), key_dim=40, value_dim=40, softcap=3.0, page_size=7),
    "window": ATTENTION.but(requests=((100, 130),), window=20),
    "cut": ATTENTION.but(requests=((40, 1500),), sinks=True),
    "speculative": DECODE.but(requests=((6, 700),)),
    "speculative_fp8": DECODE.but(requests=((6, 50),), key_dim=128, value_dim=128, format="e4m3", window=3),
    **{
        f"mla_{format}_{queries}": MLA.but(
            requests=((queries, 300),), heads=2, format=format, sinks=queries > 8
        )
        for format in ("plain", "e4m3", "e4m3fnuz", "grouped")
        for queries in (8, 50)
    },
    "mla_unrounded": MLA.but(requests=((50, 300),), heads=2, format="grouped", unrounded=1),
    "mla_grouped_fp16": MLA.but(requests=((20, 70),), heads=2, format="grouped", dtype="fp16"),
}


def _spoil(call, position, bad):
    """One column of a value, or for a cache with four scales and an infinite `bad`, its group's scale."""
    cache = call.get("v_cache", call.get("cache"))
    place = call["block_table"][0, position // cache.shape[1]], position % cache.shape[1]
    if cache.dtype == torch.uint8 and bad == math.inf:
        cache.view(torch.float32)[place][128] = bad
    elif cache.itemsize == 1:
        raw(cache)[place][..., 33] = 0x80 if cache.dtype == torch.float8_e4m3fnuz else 0x7F
    else:
        cache[place][..., 33] = bad


@pytest.mark.parametrize("bad", [math.nan, pytest.param(math.inf, marks=pytest.mark.sanitize)])
@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_reaches_only_the_queries_that_see_it(attention_target, name, bad):
    case = CASES[name]
    ((queries, keys),) = case.requests
    call = case.build(attention_target.device)
    expected = case.answer(call)
    spoiled = [keys - 1, keys - queries - case.window + 2] if case.window else [keys - 1]
    for position in spoiled:
        _spoil(call, position, bad)
    behind = torch.arange(keys - queries, keys)[:, None] - torch.tensor(spoiled)
    sees = ((behind >= 0) & (behind < (case.window or keys))).any(1).to(attention_target.device)

    if "cache" in call:  # The slow path reads the queries for itself.
        call["q"], call["q_rope"] = (
            each.contiguous() for each in call["q"].tensor_split([call["latent"]], 2)
        )
    out, lse = attention_target.run(call)
    assert 0 < sees.sum() < queries
    assert not out[sees][..., 33].isfinite().any()
    assert_attends((out[~sees], lse[~sees]), [each[~sees] for each in expected], {})


def test_each_column_is_spoiled_from_its_own_token_on(attention_target):
    case = ATTENTION.but(requests=((64, 64),), heads=2, page_size=64)
    call = case.build(attention_target.device)
    expected, _ = case.answer(call)
    call["v_cache"][call["block_table"][0, 0]].diagonal(dim1=0, dim2=2).fill_(math.nan)
    out, _ = attention_target.run(call)
    spoiled = torch.ones(64, 64, dtype=torch.bool, device=out.device).tril()[:, None].expand_as(out)
    assert torch.equal(out.isnan(), spoiled)
    torch.testing.assert_close(out[~spoiled].double(), expected[~spoiled], rtol=1e-2, atol=1e-2)
