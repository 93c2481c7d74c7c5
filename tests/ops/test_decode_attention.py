"""The cases that Hopper's decode kernel takes, and the choice between it and the wgmma kernels."""

import math
import re

import pytest
import torch

from attention_oracle import raw
from ops.attention_cases import ATTENTION, BATCHES, MLA, SPARSE_MLA, solved
from ops.attention_harness import AttentionTarget, hopper_rows
from ops.cases import DTYPES, Draw
from ops.harness import LAYOUTS

PAGED = ATTENTION.but(heads=24, kv_heads=8, sinks=True)
LATENT_FORMATS = [
    ("plain", "bf16"),
    ("plain", "fp16"),
    ("e4m3", "bf16"),
    ("e4m3", "fp16"),
    ("grouped", "bf16"),
]
both_latent = pytest.mark.parametrize("case", [MLA, SPARSE_MLA], ids=lambda case: case.operation)


def _check_call(target, call, expected=None, label=""):
    assert "decode" in hopper_rows(call)
    target.check(call, expected, label)


def _check(target, case):
    _check_call(target, *solved(case, "cuda"), str(case))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "kernel", "launched"),
    [
        (PAGED.but(requests=((1, 700),) * 9), None, "decode"),
        (PAGED.but(requests="decode"), "paged", "paged"),
        (PAGED.but(requests="chunked"), "hopper", "paged"),
        (PAGED.but(requests="chunked"), "decode", "decode"),
        (MLA.but(requests="decode", heads=16), "hopper", "decode"),
        (MLA.but(requests="decode", heads=17), None, "mla"),
        (SPARSE_MLA.but(requests="decode", heads=8), "mla", "mla"),
        (SPARSE_MLA.but(requests="decode", heads=8), "portable", "portable"),
    ],
    ids=str,
)
def test_the_kernel_that_explain_names_is_the_one_launched(case, kernel, launched):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs a Hopper GPU")
    call, target = case.build("cuda"), AttentionTarget("cuda", kernel)
    assert target.plan(call).kernel == launched
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        target.run(call)
        torch.cuda.synchronize()
    names = " ".join(event.name for event in profile.events())
    assert set(re.findall(r"gpu::(?:sm90::)?(decode|paged|mla|portable)", names)) == {launched}


def test_many_idle_requests(gpu_attention_target):
    _check(gpu_attention_target, PAGED.but(requests=((513, 3000), *[(0, 0)] * 120)))


@pytest.mark.parametrize("requests", BATCHES)
@pytest.mark.parametrize(("format", "dtype"), LATENT_FORMATS)
@both_latent
def test_latent_rows_of_few_and_many_heads(gpu_attention_target, case, format, dtype, requests):
    case = case.but(requests=requests, format=format, dtype=dtype, sinks=True, top_k=600)
    _check(gpu_attention_target, case.but(heads=5))
    _check(gpu_attention_target, case.but(heads=40))


@pytest.mark.parametrize("rope", [0, 16, 48])
@pytest.mark.parametrize("format", ["plain", "e4m3", "grouped"])
def test_a_short_rope(gpu_attention_target, format, rope):
    _check(gpu_attention_target, MLA.but(requests="decode", heads=12, key_dim=512 + rope, format=format))


@pytest.mark.parametrize("requests", BATCHES)
def test_every_kind_of_paged_batch(gpu_attention_target, requests):
    _check(gpu_attention_target, PAGED.but(requests=requests, padding=(1, 2)))


@pytest.mark.parametrize("format", ["plain", "e4m3_heads"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [64, 128])
def test_every_paged_cache(gpu_attention_target, dim, dtype, format):
    case = PAGED.but(requests="speculative", key_dim=dim, value_dim=dim, dtype=dtype, format=format)
    for features in ({"page_size": 1}, {"page_size": 64, "window": 37, "softcap": 2.0}, {"spread": 100.0}):
        _check(gpu_attention_target, case.but(**features))


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 2), (4, 4), (30, 6), (32, 16)])
def test_kv_heads_per_block(gpu_attention_target, heads, kv_heads):
    case = PAGED.but(requests="decode", heads=heads, kv_heads=kv_heads, key_dim=128, value_dim=128)
    _check(gpu_attention_target, case)


def test_kv_heads_that_lie_apart(gpu_attention_target):
    call, expected = solved(PAGED.but(requests="decode"), "cuda")
    for name in ("k_cache", "v_cache"):
        apart = call[name].transpose(1, 2).contiguous().transpose(1, 2)
        gpu_attention_target.check(call | {name: apart}, expected, name)


@pytest.mark.parametrize("layout", ["padded", "every_other", "swapped", "one_page"])
@pytest.mark.parametrize("case", [PAGED, PAGED.but(format="e4m3"), MLA], ids=str)
def test_strided_caches(gpu_attention_target, case, layout):
    call = case.but(requests=((1, 48), (2, 320))).build("cuda")
    for name in call.keys() & {"k_cache", "v_cache", "cache"}:
        cache = call[name]
        if layout == "one_page":
            strided = cache[call["block_table"][0, 0]].expand_as(cache)
        else:
            strided = LAYOUTS[layout](cache.flatten(2)).unflatten(2, cache.shape[2:])
        call = call | {name: strided}
        _check_call(gpu_attention_target, call)


@pytest.mark.sanitize
@pytest.mark.parametrize("case", [PAGED, PAGED.but(format="e4m3"), MLA.but(format="grouped")], ids=str)
def test_a_page_id_outside_the_cache_is_skipped(gpu_attention_target, case):
    call = case.but(requests=((1, 700), (1, 90), (2, 33)), page_size=3).build("cuda")
    call["block_table"][0, ::5] = -1
    call["block_table"][1] = 2**30
    _check_call(gpu_attention_target, call)


@pytest.mark.parametrize("power", [-60, 60])
@pytest.mark.parametrize("case", [PAGED.but(format="e4m3"), MLA.but(format="e4m3")], ids=str)
def test_bf16_queries_beyond_fp16s_range(gpu_attention_target, case, power):
    call, expected = solved(case.but(requests="decode"), "cuda")
    moved = {"q": call["q"] * 2.0**power, "scale": call["scale"] * 2.0**-power}
    _check_call(gpu_attention_target, call | moved, expected)


@pytest.mark.parametrize("heads", [8, 40])
@pytest.mark.parametrize(("least", "most"), [(-90, -80), (-30, 30), (60, 70), (-16, -14), (-7, -5), (13, 15)])
def test_group_scales_beyond_fp16s_range(gpu_attention_target, least, most, heads):
    """The rope alone scores, and gives the keys with the largest values the least weight."""
    call = MLA.but(requests="decode", format="grouped", heads=heads).build("cuda")
    rows = raw(call["cache"])
    powers = Draw("cuda", 1).uniform(least, most, *rows.shape[:2], 1).round()
    rows[..., 512:528].view(torch.float32).mul_(powers.exp2())
    rows[..., 528:530].view(torch.bfloat16).copy_(least - powers)
    call["q"][..., :512] = 0
    call["q"][..., 512] = math.log(2) / call["scale"]
    _check_call(gpu_attention_target, call)
