"""PyTorch leaves an axis of one element any stride. That changes no result, and costs no copy."""

import pytest
import torch

import turnout
from ops.attention_cases import ATTENTION, MLA, SPARSE_MLA, TWO_CACHES, solved
from ops.attention_harness import operation_of
from ops.cases import Case
from ops.linear_harness import LinearCase

ONE_TOKEN = ((1, 9),)


def _with_odd_strides(value):
    if not isinstance(value, torch.Tensor):
        return value
    strides = [3 if size == 1 else stride for size, stride in zip(value.shape, value.stride(), strict=True)]
    return value.as_strided(value.shape, strides)


def _check(operation, call):
    expected = operation(**call)
    call = {name: _with_odd_strides(each) for name, each in (call | {"out": expected * torch.nan}).items()}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        actual = operation(**call)
    assert "aten::copy_" not in {each.name for each in profile.events()}
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_moe(target, format):
    problem = Case(format, tokens=1, top_k=1).build(target.device)
    target.plan(problem)
    _check(turnout.moe, problem._asdict() | {"kernel": target.kernel})


@pytest.mark.parametrize("case", [LinearCase(step="add_norm"), LinearCase(matrices=1, rows=1)], ids=str)
def test_linear(linear_target, case):
    call = case.but(tokens=1).build(linear_target.device)
    linear_target.plan(call)
    _check(turnout.linear, call | {"kernel": linear_target.kernel})


@pytest.mark.parametrize(
    "case",
    [
        ATTENTION.but(requests=ONE_TOKEN),
        ATTENTION.but(requests=ONE_TOKEN, heads=1, kv_heads=1),
        MLA.but(requests=ONE_TOKEN),
        SPARSE_MLA.but(requests=ONE_TOKEN, top_k=1),
        TWO_CACHES.but(tokens=1),
    ],
    ids=str,
)
def test_attention(attention_target, case):
    call, _ = solved(case, attention_target.device)
    for target in (attention_target, *attention_target.others(call)):
        _check(getattr(turnout, operation_of(call)), call | {"kernel": target.plan(call).kernel})
