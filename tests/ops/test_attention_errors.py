"""Bad input to attention, the indexer or a cache write is refused by name, before anything is written."""

import math
import re

import pytest
import torch

import turnout
from ops.attention_cases import ATTENTION, MLA, SPARSE_MLA, IndexerCase
from oracle import E4M3

ONE = torch.ones(1)
REQUESTS = ((2, 20), (1, 5))


def _grown(tensor):
    return torch.cat((tensor, tensor[:1]))


SHARED = [
    ("q", lambda q: q.float(), TypeError, "q has dtype float32"),
    ("q", lambda q: q.flatten(1), ValueError, "q has 2 dimensions"),
    ("q", lambda q: q[None], ValueError, "Flatten the batch"),
    ("q", lambda q: q.tolist(), TypeError, "q is of type list"),
    ("q", lambda q: q.to("meta"), ValueError, "q is on meta"),
    ("scale", 0, ValueError, "scale is 0"),
    ("scale", math.nan, ValueError, "scale is nan"),
    ("scale", "1", TypeError, "scale is of type str"),
    ("sinks", torch.ones(7), ValueError, "sinks has shape [7]"),
    ("sinks", torch.ones(8).int(), TypeError, "sinks has dtype int32"),
    ("out", lambda out: out.half(), TypeError, "out has dtype float16"),
    ("out", lambda out: out[:2], ValueError, "out has shape [2, 8,"),
    ("out", lambda out: out[:1].expand_as(out), ValueError, "whose elements do not overlap"),
    ("out", lambda out: (out, out), TypeError, "with return_lse=True a pair"),
    ("return_lse", "yes", TypeError, "return_lse is of type str"),
    ("workspace", torch.ones(2**20), TypeError, "workspace has dtype float32"),
    ("kernel", "flash", ValueError, "flash"),
]
PAGED = [
    ("block_table", lambda table: table.long(), TypeError, "block_table has dtype int64"),
    ("block_table", lambda table: table[0], ValueError, "block_table has 1 dimension"),
    ("query_starts", lambda starts: starts[:-1], ValueError, "query_starts has shape [2]"),
    ("kv_lens", _grown, ValueError, "kv_lens has shape [3]"),
    ("kv_lens", [20, 5], TypeError, "kv_lens is of type list"),
]
LATENT = [
    ("cache", lambda cache: cache.half(), TypeError, "cache has dtype float16"),
    ("cache", lambda cache: cache[:, :, None], ValueError, "cache has 4 dimensions"),
    ("cache", lambda cache: cache[..., :512], ValueError, "cache has shape"),
    ("cache", lambda cache: cache.to(torch.uint8), ValueError, "cache has rows of 576 uint8; expected 656"),
    ("cache_scale", ONE, ValueError, "cache_scale was given with a cache of bfloat16"),
    ("q_rope", torch.ones(3, 8, 64).bfloat16(), ValueError, "expected latent, 512, since q_rope is"),
    ("latent", -8, ValueError, "latent is -8"),
    ("latent", 2**30, ValueError, "latent is 1073741824"),
]
FAULTS = {
    ATTENTION: [
        *SHARED,
        *PAGED,
        ("q", lambda q: q[:, :7], ValueError, "q has 7 heads; expected a multiple of the 2 KV heads"),
        ("k_cache", lambda cache: cache[..., :32], ValueError, "k_cache has shape"),
        ("k_cache", lambda cache: cache.to(torch.float8_e5m2), TypeError, "k_cache is torch.float8_e5m2"),
        ("k_cache", lambda cache: cache.mT.contiguous().mT, ValueError, "k_cache has strides"),
        ("v_cache", lambda cache: cache.to(E4M3), TypeError, "v_cache has dtype float8_e4m3fn"),
        ("v_cache", _grown, ValueError, "v_cache has shape"),
        ("v_cache", lambda cache: cache[..., :60], ValueError, "is 60; expected a multiple of 8"),
        ("k_scale", ONE, ValueError, "k_scale was given with a cache of bfloat16"),
        ("v_scale", 0.5, TypeError, "v_scale is of type float"),
        ("window", 0, ValueError, "window is 0"),
        ("window", -1, ValueError, "window is -1"),
        ("window", (128, 0), TypeError, "window is of type tuple"),
        ("softcap", 0.0, ValueError, "softcap is 0"),
        ("softcap", 1e-60, ValueError, "softcap is 1e-60"),
        ("softcap", math.inf, ValueError, "softcap is inf"),
    ],
    MLA: [*SHARED, *PAGED, *LATENT, ("page_starts", ONE.int(), ValueError, "block_table has 2 dimensions")],
    SPARSE_MLA: [
        *SHARED,
        *LATENT,
        ("indices", lambda indices: indices.long(), TypeError, "indices has dtype int64"),
        ("indices", lambda indices: indices[:, None], ValueError, "indices has 3 dimensions"),
        ("indices", _grown, ValueError, "indices has shape [4,"),
    ],
}


def _each(faults):
    return pytest.mark.parametrize(
        ("name", "spoil", "error", "message"), faults, ids=[each[3] for each in faults]
    )


def _assert_refused(operation, call, name, spoil, error, message):
    spoiled = call | {name: spoil(call[name]) if callable(spoil) else spoil}
    with pytest.raises(error, match=re.escape(message)):
        operation(**spoiled)
    if "out" in call:
        assert (call["out"] == 7).all()
        if name != "out":
            with pytest.raises(error, match=re.escape(message)):
                operation(**spoiled | {"out": None})


@pytest.mark.parametrize(
    ("case", "fault"),
    [pytest.param(case, each, id=f"{case.operation}-{each[3]}") for case in FAULTS for each in FAULTS[case]],
)
def test_attention(case, fault):
    call = case.but(requests=REQUESTS).build("cpu")
    call["out"] = call["q"].new_full((3, case.heads, case.value_dim), 7)
    _assert_refused(getattr(turnout, case.operation), call, *fault)


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.operation)
def test_a_short_workspace(device, case):
    call = case.build(device)
    size = getattr(turnout, f"explain_{case.operation}")(**call).workspace_bytes
    if size == 0:
        pytest.skip("this kernel needs no workspace")
    with pytest.raises(ValueError, match=f"workspace .*{size}"):
        getattr(turnout, case.operation)(**call, workspace=call["q"].new_empty(size - 1, dtype=torch.uint8))


def test_out_over_q():
    call = ATTENTION.build("cpu")
    with pytest.raises(ValueError, match="out overlaps q"):
        turnout.attention(**call, out=call["q"])


@pytest.mark.gpu
@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.operation)
def test_one_argument_on_another_device(case):
    call = case.but(requests=REQUESTS, sinks=True, format="e4m3").build("cuda")
    for name, value in call.items():
        if torch.is_tensor(value) and name != "q":
            with pytest.raises(ValueError, match=f"{name} is on cpu"):
                getattr(turnout, case.operation)(**call | {name: value.cpu()})


@_each(
    [
        *PAGED,
        ("q", lambda q: q.float(), TypeError, "q has dtype float32"),
        ("weights", lambda weights: weights[:, :5], ValueError, "weights has shape [3, 5]"),
        ("cache", lambda cache: cache[..., :64], ValueError, "cache has shape"),
        ("cache", lambda cache: cache.bfloat16(), ValueError, "scales were given with a cache of bfloat16"),
        ("scales", None, ValueError, "scales are missing"),
        ("scales", lambda scales: scales.flatten(), ValueError, "scales has 1 dimension"),
        ("top_k", 0, ValueError, "top_k is 0"),
        ("top_k", -1, ValueError, "top_k is -1"),
        ("top_k", 2.0, TypeError, "top_k is of type float"),
        ("out", lambda out: out[:, :3], ValueError, "out has shape [3, 3]"),
        ("out", lambda out: out.long(), TypeError, "out has dtype int64"),
    ]
)
def test_the_indexer(name, spoil, error, message):
    call = IndexerCase(REQUESTS, key_dtype="e4m3").build("cpu")
    call |= {"top_k": 4, "out": torch.full((3, 4), 7, dtype=torch.int32)}
    _assert_refused(turnout.index_top_k, call, name, spoil, error, message)


@_each(
    [
        ("k", lambda k: k.float(), TypeError, "k has dtype float32"),
        ("v", lambda v: v[:2], ValueError, "v has shape [2, 2, 64]"),
        ("v_cache", lambda cache: cache[:, :, :1], ValueError, "v_cache has shape"),
        (
            "v_cache",
            lambda cache: cache[:1].expand_as(cache),
            ValueError,
            "v_cache has shape [2, 4, 2, 64] and",
        ),
        ("slots", _grown, ValueError, "slots has shape [4]"),
        ("slots", lambda slots: slots.float(), TypeError, "slots has dtype float32"),
        ("v_scale", ONE, ValueError, "v_scale was given"),
    ]
)
def test_a_cache_write(name, spoil, error, message):
    call = {each: torch.ones(3, 2, 64).bfloat16() for each in "kv"} | {"slots": torch.arange(3)}
    call |= {f"{each}_cache": torch.zeros(2, 4, 2, 64).bfloat16() for each in "kv"}
    _assert_refused(turnout.write_kv_cache, call, name, spoil, error, message)
    assert not call["k_cache"].any()


@_each(
    [
        ("first", lambda part: part[0], TypeError, "first is of type Tensor; expected two tensors"),
        ("first", lambda part: (part[0], None), TypeError, "first[1] is of type NoneType"),
        ("second", lambda part: (part[0].half(), part[1]), TypeError, "second has dtype float16"),
        ("second", lambda part: (part[0], part[1].T), ValueError, "has shape [2, 3]"),
    ]
)
def test_a_merge(name, spoil, error, message):
    call = {each: (torch.ones(3, 2, 64).bfloat16(), torch.ones(3, 2)) for each in ("first", "second")}
    _assert_refused(turnout.merge_attention, call, name, spoil, error, message)


def test_a_missing_argument_names_the_function():
    with pytest.raises(TypeError, match=r"explain_mla\(\).*'q'"):
        turnout.explain_mla()


@pytest.mark.parametrize("case", [MLA, SPARSE_MLA], ids=lambda case: case.operation)
def test_a_rope_part_that_does_not_fit(case):
    call = case.but(requests=REQUESTS).build("cpu")
    call["q"], rope = call["q"].tensor_split([512], 2)
    operation = getattr(turnout, case.operation)
    for given, error, message in [
        (rope.half(), TypeError, "q_rope has dtype float16"),
        (rope[:2], ValueError, "q_rope has shape [2, 8, 64]"),
        (rope[..., :32], ValueError, "cache has shape"),
        (rope[..., :4], ValueError, "the last sizes of q and q_rope, is 516"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            operation(**call, q_rope=given)
    out = torch.zeros_like(call["q"])
    with pytest.raises(ValueError, match=r"out.*q_rope"):
        operation(**call, q_rope=out[..., :64], out=out)
