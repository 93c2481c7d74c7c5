"""AITER's attention and indexer calls. Arguments go by position or by name as vLLM passes them."""

import math

import pytest
import torch

import attention_oracle
from engines.calls import DEVICES, as_served, assert_rows_close, assert_scores_close, flat_pages, index_pages
from ops.attention_cases import ATTENTION, E4M3, MLA, SPARSE_MLA, IndexerCase, poisoned
from ops.cases import Draw
from turnout.integrations import aiter

pytestmark = pytest.mark.parametrize("device", DEVICES)

TOLERANCE = 1e-2
FP8_INDEXER = {"q_dtype": "e4m3", "key_dtype": "e4m3", "exact": False}


def quantise_queries(call):
    """The codes and their scale. The call then holds the values that they stand for."""
    scale = torch.tensor(0.011, device=call["q"].device)
    codes = attention_oracle.e4m3(call["q"], scale)
    call["q"] = codes.double() * scale
    return codes, scale


def mla_arguments(call):
    out = poisoned((*call["q"].shape[:2], 512), torch.bfloat16, call["q"].device)
    return [call["q"], call["cache"][:, :, None], out, call["query_starts"], *flat_pages(call), 4]


@pytest.mark.parametrize(
    "case",
    [
        MLA.but(requests="decode", page_size=1, heads=16),
        MLA.but(requests="speculative", page_size=1),
        MLA.but(requests=((1, 40), (1, 0), (1, 16), (0, 0)), page_size=16),
        MLA.but(requests="decode", page_size=1, format="e4m3"),
    ],
    ids=str,
)
def test_mla_decode(device, case):
    call = case.build(device)
    arguments = mla_arguments(call)
    # vLLM passes both scales whatever the dtypes.
    scales = dict.fromkeys(("q_scale", "kv_scale"), torch.tensor(3.0, device=device))
    if case.format == "e4m3":
        arguments[0], scales["q_scale"] = quantise_queries(call)
        scales["kv_scale"] = call["cache_scale"][0]
    options = {"sm_scale": 0.07, "logit_cap": 0.0, "return_lse": True, **scales}
    out, lse = as_served(lambda: aiter.mla_decode_fwd(*arguments, **options), device)
    expected, expected_lse = case.answer(call | {"scale": 0.07})
    assert out is arguments[2]
    assert_rows_close(out, expected, TOLERANCE)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2e-2)


def test_mla_decode_over_chosen_slots(device):
    """Each token is a request whose pages, of one row each, are what the indexer chose."""
    call = SPARSE_MLA.but(requests="short").build(device)
    indices, tokens = call["indices"], len(call["q"])
    indptr = torch.nn.functional.pad((indices >= 0).sum(1).cumsum(0), (1, 0)).int()
    packed = torch.zeros_like(indices).flatten()
    packed[: indptr[-1]] = indices[indices >= 0]
    starts = torch.arange(tokens + 1, dtype=torch.int32, device=device)
    pages = starts, indptr, packed, torch.ones_like(starts[1:])

    sizes = aiter.get_mla_metadata_info_v1(tokens, 1, 8, torch.bfloat16, torch.bfloat16, is_sparse=True)
    plan = [torch.empty(size, dtype=dtype, device=device) for size, dtype in sizes]
    aiter.get_mla_metadata_v1(starts, indptr, pages[3], 8, 1, True, *plan, page_size=1, max_seqlen_qo=1)
    out, cache = poisoned((tokens, 8, 512), torch.bfloat16, device), call["cache"].view(-1, 1, 1, 576)
    as_served(lambda: aiter.mla_decode_fwd(call["q"], cache, out, *pages, 1, work_meta_data=plan[0]), device)
    assert_rows_close(out, SPARSE_MLA.answer(call)[0], TOLERANCE)


def test_mla_prefill(device):
    call = MLA.but(requests="chunked", page_size=1).build(device)
    arguments = mla_arguments(call)
    out, lse = as_served(lambda: aiter.mla_prefill_fwd(*arguments), device)
    expected, expected_lse = MLA.answer(call)
    assert_rows_close(out, expected, TOLERANCE)
    torch.testing.assert_close(lse.double(), expected_lse[:, None, :, None], rtol=0, atol=2e-2)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_concat_and_cache_mla(device, cache_dtype):
    rows, scale = Draw(device).normal(5, 576).bfloat16(), torch.tensor(0.02, device=device)
    cache = torch.zeros(3, 4, 576, dtype=torch.uint8 if cache_dtype == "fp8" else rows.dtype, device=device)
    expected = cache.clone()
    # One row more than slots, as under a padded graph.
    slots = torch.tensor([7, -1, 0, 11], device=device)
    as_served(
        lambda: aiter.concat_and_cache_mla(rows[:, :512], rows[:, 512:], cache, slots, cache_dtype, scale),
        device,
    )
    stored = attention_oracle.e4m3(rows, scale).view(torch.uint8) if cache_dtype == "fp8" else rows
    expected.view(-1, 576)[[7, 0, 11]] = stored[[0, 2, 3]]
    assert torch.equal(cache, expected)


def unified_arguments(call, case):
    spare = torch.tensor(3.0, device=call["q"].device)
    return {
        "q": call["q"],
        "k": call["k_cache"],
        "v": call["v_cache"],
        "out": poisoned(call["q"].shape, torch.bfloat16, call["q"].device),
        "cu_seqlens_q": call["query_starts"],
        "max_seqlen_q": 200,
        "seqused_k": call["kv_lens"],
        "max_seqlen_k": 3000,
        "softmax_scale": call["scale"],
        "causal": True,
        "alibi_slopes": None,
        "window_size": (-1, -1) if case.window is None else (case.window - 1, 0),
        "block_table": call["block_table"],
        "softcap": case.softcap or 0,
        "q_descale": None,
        "k_descale": spare if call["k_scale"] is None else call["k_scale"][0],
        "v_descale": spare if call["v_scale"] is None else call["v_scale"].expand(len(call["kv_lens"]), 2),
        "sinks": call["sinks"],
        "output_scale": None,
    }


@pytest.mark.parametrize(
    "case",
    [
        ATTENTION,
        ATTENTION.but(window=8, sinks=True),
        ATTENTION.but(window=1),
        ATTENTION.but(softcap=2.0, spread=3.0, page_size=48),
        ATTENTION.but(format="e4m3"),
    ],
    ids=str,
)
def test_unified_attention(device, case):
    call = case.build(device)
    named = unified_arguments(call, case)
    if case.format == "e4m3":
        named["q"], named["q_descale"] = quantise_queries(call)
    as_served(lambda: aiter.unified_attention(**named), device)
    assert_rows_close(named["out"], case.answer(call)[0], TOLERANCE)


def test_unified_attention_into_fp8(device):
    call, scale = ATTENTION.build(device), torch.tensor(1 / 448, device=device)
    named = unified_arguments(call, ATTENTION) | {"output_scale": scale}
    named["out"] = poisoned(call["q"].shape, E4M3, device)
    out = as_served(lambda: aiter.unified_attention(**named), device)
    assert_rows_close(out.float() * scale, ATTENTION.answer(call)[0].clamp(-1, 1), 4e-2)


@pytest.mark.parametrize(
    "option", ["alibi_slopes", "qq_bias", "q_scales", "shuffled_kv_cache", "skip_reduce", "causal"]
)
def test_unified_attention_refuses(device, option):
    named = unified_arguments(ATTENTION.but(requests="short").build(device), ATTENTION)
    with pytest.raises(ValueError, match=f"{option} is"):
        aiter.unified_attention(**named | {option: option != "causal"})


@pytest.mark.parametrize("option", ["logit_cap", "nhead_kv", "return_logits", "page_size"])
def test_mla_decode_refuses(device, option):
    with pytest.raises(ValueError, match=f"{option} is"):
        aiter.mla_decode_fwd(*mla_arguments(MLA.but(requests="short").build(device)), **{option: 2})


@pytest.mark.parametrize(("causal", "options"), [(False, {"max_seqlen_qo": 2}), (True, {"topk": 2048})])
def test_the_planner_refuses_what_would_change_the_result(device, causal, options):
    empty = torch.empty(1, device=device)
    with pytest.raises(ValueError, match="topk is set" if causal else "is_causal is False"):
        aiter.get_mla_metadata_v1(*[empty] * 3, 16, 1, causal, *[empty] * 6, **options)


def test_fp8_mqa_logits(device):
    draw = Draw(device)
    q, keys = draw.normal(9, 32, 128).to(E4M3), draw.normal(75, 128).to(E4M3)
    scales, weights = draw.uniform(0.5, 2, 75, 1), draw.normal(9, 32)
    starts = torch.tensor([0] * 5 + [31] * 4, dtype=torch.int32, device=device)
    ends = torch.tensor([27, 28, 29, 30, 31, 72, 73, 74, 75], dtype=torch.int32, device=device)
    expected = (weights.double()[:, None] @ (q.double() @ keys.double().T).relu())[:, 0] * scales.T
    for row, start, end in zip(expected, starts.tolist(), ends.tolist(), strict=True):
        row[:start], row[end:] = -math.inf, -math.inf
    actual = as_served(lambda: aiter.fp8_mqa_logits(q, keys, scales, weights, starts, ends), device)
    assert_scores_close(actual, expected)


@pytest.mark.parametrize("next_n", [1, 2])
@pytest.mark.parametrize(
    ("block", "preshuffle", "spare_pages"),
    [(1, False, 0), (1, False, 999), (64, False, 0), (64, True, 0), (16, True, 99)],
)
def test_paged_mqa_logits(device, block, preshuffle, spare_pages, next_n):
    case = IndexerCase(tuple((next_n, keys) for keys in (130, 2, 64)), page_size=block, **FP8_INDEXER)
    call = case.build(device)
    cache = torch.nn.functional.pad(index_pages(call, preshuffle), (0, 0) * 3 + (0, spare_pages))
    expected = case.answer(call)
    out, q = poisoned(expected.shape, torch.float32, device), call["q"].unflatten(0, (3, next_n))
    arguments = q, cache, call["weights"], out, call["kv_lens"], call["block_table"], out.shape[1]
    options = {"ChunkK": 256, "Preshuffle": preshuffle, "KVBlockSize": block, "WavePerEU": 2}
    as_served(lambda: (aiter.deepgemm_fp8_paged_mqa_logits(*arguments, **options), out), device)
    assert_scores_close(out, expected)


@pytest.mark.parametrize("k", [8, 64])
def test_top_k_per_row(device, k):
    logits = Draw(device).normal(4, 64)[:, :40]
    indices, values = poisoned((4, k), torch.int32, device), poisoned((4, k), torch.float32, device)

    def check(starts, ends):
        for row, chosen, start, end in zip(logits, indices.tolist(), starts, ends, strict=True):
            best = sorted(range(start, end), key=row.tolist().__getitem__, reverse=True)[:k]
            assert sorted(chosen) == sorted(best + [-1] * (k - len(best)))

    bounds = torch.tensor([[0, 0, 11, 11], [3, 11, 11, 40]], dtype=torch.int32, device=device)
    indices.fill_(7)
    as_served(lambda: aiter.top_k_per_row_prefill(logits, *bounds, indices, values, 4, 64, 1, k), device)
    check(*bounds.tolist())
    assert torch.equal(values, logits.gather(1, indices.long().clamp(min=0)).where(indices >= 0, -math.inf))
    lengths = torch.tensor([40, 5], dtype=torch.int32, device=device)
    as_served(lambda: aiter.top_k_per_row_decode(logits, 2, lengths, indices, 4, 64, 1, k), device)
    check([0] * 4, [39, 40, 4, 5])
