"""AITER's attention and indexer calls. Arguments go by position or by name as vLLM passes them."""

import functools
import math

import pytest
import torch

import attention_oracle
from attention_oracle import raw
from engines.calls import DEVICES, as_served, assert_rows_close, assert_scores_close, flat_pages, index_pages
from ops.attention_cases import ATTENTION, MLA, SPARSE_MLA, IndexerCase, poisoned
from ops.cases import Draw
from oracle import E4M3, FNUZ, FP8
from turnout.integrations import aiter

pytestmark = pytest.mark.parametrize("device", DEVICES)

TOLERANCE = 1e-2
FP8_INDEXER = {"q_dtype": "e4m3", "key_dtype": "e4m3", "exact": False}


def quantise_queries(call):
    """The codes and their scale. The call then holds the values that they stand for."""
    scale = torch.tensor(0.011, device=call["q"].device)
    codes = attention_oracle.e4m3(call["q"], scale, call.get("k_cache", call.get("cache")).dtype)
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
        MLA.but(requests="decode", page_size=1, format="e4m3fnuz"),
    ],
    ids=str,
)
def test_mla_decode(device, case):
    call = case.build(device)
    arguments = mla_arguments(call)
    # vLLM passes both scales whatever the dtypes.
    scales = dict.fromkeys(("q_scale", "kv_scale"), torch.tensor(3.0, device=device))
    if case.format in FP8:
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


@pytest.mark.parametrize("page_size", [1, 16])
def test_mla_decode_that_is_not_causal(device, page_size):
    case = MLA.but(requests=((3, 40), (0, 5), (2, 17)), page_size=page_size, padding=(1, 2))
    call = case.build(device)
    arguments = mla_arguments(call)
    out, _ = as_served(lambda: aiter.mla_decode_fwd(*arguments, causal=False), device)
    rows = call["cache"][:, :, None]
    batch = (call[name] for name in ("block_table", "query_starts", "kv_lens"))
    expected, _ = attention_oracle.attention(
        call["q"], rows, rows[..., :512], *batch, call["scale"], causal=False
    )
    assert_rows_close(out, expected, TOLERANCE)


def test_mla_decode_over_keys_dealt_to_ranks(device):
    """The ranks' parts merge to the whole, though a rank may hold no key that a query sees."""
    call = MLA.but(requests=((4, 41), (2, 2), (0, 7), (5, 9)), page_size=1).build(device)
    whole, parts = mla_arguments(call), []
    for rank in range(3):
        slots = [row[rank:count:3] for row, count in zip(call["block_table"], call["kv_lens"], strict=True)]
        indptr = torch.tensor([0, *map(len, slots)], device=device).cumsum(0).int()
        arguments = *whole[:2], whole[2].clone(), whole[3], indptr, torch.cat(slots), whole[6], 5
        shard = {"g_kv_indptr": whole[4], "cp_world_size": 3, "cp_rank": rank}
        parts.append(aiter.mla_decode_fwd(*arguments, return_lse=True, **shard))
    out, lse = functools.reduce(attention_oracle.merge_attention, parts)
    expected, expected_lse = MLA.answer(call)
    assert_rows_close(out, expected, TOLERANCE)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2e-2)
    with pytest.raises(ValueError, match="g_kv_indptr is None"):
        aiter.mla_decode_fwd(*whole, cp_world_size=3)


def test_mla_prefill(device):
    call = MLA.but(requests="chunked", page_size=1).build(device)
    arguments = mla_arguments(call)
    out, lse = as_served(lambda: aiter.mla_prefill_fwd(*arguments), device)
    expected, expected_lse = MLA.answer(call)
    assert_rows_close(out, expected, TOLERANCE)
    torch.testing.assert_close(lse.double(), expected_lse[:, None, :, None], rtol=0, atol=2e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, FNUZ], ids=str)
def test_concat_and_cache_mla(device, dtype):
    cache_dtype = "fp8" if dtype.itemsize == 1 else "auto"
    rows, scale = Draw(device).normal(5, 576).bfloat16(), torch.tensor(0.02, device=device)
    cache = torch.zeros(3, 4, 576, dtype=dtype, device=device)
    expected = raw(cache).clone()
    # One row more than slots, as under a padded graph.
    slots = torch.tensor([7, -1, 0, 11], device=device)
    as_served(
        lambda: aiter.concat_and_cache_mla(rows[:, :512], rows[:, 512:], cache, slots, cache_dtype, scale),
        device,
    )
    stored = (
        rows if cache_dtype == "auto" else attention_oracle.e4m3(rows, scale, FNUZ if dtype == FNUZ else E4M3)
    )
    expected.view(-1, 576)[[7, 0, 11]] = raw(stored)[[0, 2, 3]]
    assert torch.equal(raw(cache), expected)


def unified_arguments(call, case):
    spare = torch.tensor(3.0, device=call["q"].device)
    return {
        "q": call["q"],
        "k": call["k_cache"],
        "v": call["v_cache"],
        "out": poisoned(call["q"].shape, torch.bfloat16, call["q"].device),
        "cu_seqlens_q": call["query_starts"],
        "max_seqlen_q": 200,
        "seqused_k": call["kv_lens"].long(),
        "max_seqlen_k": 3000,
        "softmax_scale": call["scale"],
        "causal": case.causal,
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
        ATTENTION.but(causal=False),
        ATTENTION.but(softcap=2.0, spread=3.0, page_size=48),
        ATTENTION.but(format="e4m3"),
        ATTENTION.but(format="e4m3fnuz"),
    ],
    ids=str,
)
def test_unified_attention(device, case):
    call = case.build(device)
    named = unified_arguments(call, case)
    if case.format in FP8:
        named["q"], named["q_descale"] = quantise_queries(call)
    as_served(lambda: aiter.unified_attention(**named), device)
    assert_rows_close(named["out"], case.answer(call)[0], TOLERANCE)


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (FNUZ, 240)], ids=str)
def test_unified_attention_into_fp8(device, dtype, largest):
    call, scale = ATTENTION.build(device), torch.tensor(1 / largest, device=device)
    named = unified_arguments(call, ATTENTION) | {"output_scale": scale}
    named["out"] = poisoned(call["q"].shape, dtype, device)
    out = as_served(lambda: aiter.unified_attention(**named), device)
    assert_rows_close(out.float() * scale, ATTENTION.answer(call)[0].clamp(-1, 1), 4e-2)


@pytest.mark.parametrize(
    "option", ["alibi_slopes", "qq_bias", "q_scales", "shuffled_kv_cache", "skip_reduce", "causal"]
)
def test_unified_attention_refuses(device, option):
    named = unified_arguments(ATTENTION.but(requests="short").build(device), ATTENTION.but(window=4))
    with pytest.raises(ValueError, match="window_size is" if option == "causal" else f"{option} is"):
        aiter.unified_attention(**named | {option: option != "causal"})


@pytest.mark.parametrize("option", ["logit_cap", "nhead_kv", "return_logits", "page_size", "cp_rank"])
def test_mla_decode_refuses(device, option):
    with pytest.raises(ValueError, match=f"{option} is"):
        aiter.mla_decode_fwd(*mla_arguments(MLA.but(requests="short").build(device)), **{option: 2})


@pytest.mark.parametrize("option", ["topk", "mla_version"])
def test_the_planner_refuses_only_what_would_change_the_result(device, option):
    empty = torch.empty(1, device=device)
    # As SGLang plans a causal call over several queries.
    arguments = *[empty] * 3, 16, 1, False, *[empty] * 6
    aiter.get_mla_metadata_v1(*arguments, max_seqlen_qo=4, is_cp_round_robin=True)
    with pytest.raises(ValueError, match=f"{option} is set"):
        aiter.get_mla_metadata_v1(*arguments, **{option: 1})


@pytest.mark.parametrize("fp8", FP8)
def test_fp8_mqa_logits(device, fp8):
    draw = Draw(device)
    q, keys = draw.normal(9, 32, 128).to(FP8[fp8]), draw.normal(75, 128).to(FP8[fp8])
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
    schedule = aiter.deepgemm_fp8_paged_mqa_logits_persistent_schedule(
        3, next_n, call["kv_lens"], out.shape[1]
    )
    options = {"Preshuffle": preshuffle, "KVBlockSize": block, "WavePerEU": 2, "PersistentSchedule": schedule}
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


@pytest.mark.parametrize("k", [8, 64])
def test_stable_top_k_ascends_and_gives_ties_to_the_lower_column(device, k):
    logits, ends = Draw(device).bytes(3, 40, high=4).float(), [40, 5, 23]
    lengths = torch.tensor(ends, dtype=torch.int32, device=device)
    indices, values = poisoned((2, 3, k), torch.int32, device), poisoned((3, k), torch.float32, device)
    aiter.top_k_per_row_decode(logits, 1, lengths, indices[0], 3, 40, 1, k=k, stable=True, values=values)
    aiter.top_k_per_row_prefill(logits, lengths * 0, lengths, indices[1], None, 3, 40, 1, k=k, stable=True)
    for token, (row, end) in enumerate(zip(logits.tolist(), ends, strict=True)):
        best = sorted(sorted(range(end), key=row.__getitem__, reverse=True)[:k])
        assert indices[:, token].tolist() == [best + [-1] * (k - len(best))] * 2
        assert values[token].tolist() == [row[each] for each in best] + [-math.inf] * (k - len(best))
