"""The router's options and promises, alone and fused into `moe_from_logits`."""

import itertools
import math

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw, solved
from ops.harness import Guarded, assert_accurate, same_bits
from turnout import _reference

SCORES = ("softmax", "sigmoid", "sqrt_softplus")

# (experts, top_k, options). A bias of True stands for a random one.
ROUTERS = {
    "gpt_oss": (128, 4, {}),
    "olmoe": (64, 8, {"normalize": False}),
    "deepseek_v2": (160, 6, {"normalize": False, "groups": 8, "top_groups": 3, "scale": 16.0}),
    "deepseek_v3": (
        256,
        8,
        {"score": "sigmoid", "bias": True, "groups": 8, "top_groups": 4, "scale": 2.5, "epsilon": 1e-20},
    ),
    "kimi_k2": (384, 8, {"score": "sigmoid", "bias": True, "scale": 2.827, "epsilon": 1e-20}),
    "deepseek_v4": (256, 6, {"score": "sqrt_softplus", "bias": True, "scale": 1.5}),
    "large_epsilon": (20, 3, {"epsilon": 0.5}),
    "widest": (1024, 32, {"score": "sigmoid"}),
}


def _inputs(tokens, experts, options, device):
    draw = Draw("cpu")
    logits, bias = draw.normal(tokens, experts) * 2, draw.normal(experts) / 5
    return logits.to(device), options | {"bias": bias.to(device) if options.get("bias") else None}


def _route(logits, top_k, **options):
    ids, gates = (
        Guarded((len(logits), top_k), dtype, logits.device) for dtype in (torch.int32, torch.float32)
    )
    turnout.route(logits, top_k, out=(ids.tensor, gates.tensor), **options)
    ids.assert_intact("ids")
    gates.assert_intact("gates")
    return ids.tensor, gates.tensor


def _check(logits, top_k, **options):
    ids, gates = _route(logits, top_k, **options)
    expected_ids, expected_gates, clear = oracle.route(logits, top_k, **options)
    assert clear.float().mean() > 0.7
    assert torch.equal(ids[clear].long(), expected_ids[clear])
    torch.testing.assert_close(gates[clear].double(), expected_gates[clear], rtol=2e-5, atol=1e-37)
    return ids, gates


def _assert_valid(ids, experts):
    assert all(len(set(row)) == len(row) and min(row) >= 0 and max(row) < experts for row in ids.tolist())


@pytest.mark.parametrize("score", SCORES)
def test_every_option(device, score):
    groupings = [(1, 1), (4, 2), (3, 3), (48, 7), (24, 3)]
    for normalize, bias, (groups, top_groups) in itertools.product((False, True), (False, True), groupings):
        options = {
            "score": score,
            "normalize": normalize,
            "bias": bias,
            "groups": groups,
            "top_groups": top_groups,
        }
        logits, options = _inputs(21, 48, options | {"scale": 1.5, "epsilon": 0.01}, device)
        _check(logits, 5, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("router", ROUTERS)
def test_served_routers(device, router):
    experts, top_k, options = ROUTERS[router]
    logits, options = _inputs(37, experts, options, device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        _check(logits.to(dtype), top_k, **options)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [
        (1, 1, 1),
        (3, 2, 2),
        (5, 31, 31),
        (9, 32, 32),
        (9, 33, 1),
        (4, 288, 8),
        (4, 512, 10),
        (3, 1023, 17),
        (5000, 8, 2),
    ],
)
def test_sizes(device, tokens, experts, top_k):
    _check(_inputs(tokens, experts, {}, device)[0], top_k)


def test_many_small_groups(device):
    logits, options = _inputs(
        9, 1024, {"score": "sigmoid", "bias": True, "groups": 512, "top_groups": 9}, device
    )
    _check(logits, 12, **options)


@pytest.mark.parametrize("experts", [128, 256, 512, 1024])
@pytest.mark.parametrize("groups", [2, 4, 8, 32, 64])
def test_groups_that_fill_a_warp(device, experts, groups):
    for bias in (False, True):
        options = {"score": "sigmoid", "bias": bias, "groups": groups, "top_groups": groups // 2}
        logits, options = _inputs(30, experts, options, device)
        _check(logits if bias else logits.round(), 7, **options)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("experts", [20, 256, 1024])
def test_logits_that_differ_in_their_last_bits(device, experts, sign):
    """In token t, the t-th best expert is barely ahead of the next, and has the higher id."""
    top_k = 8
    for steps in (1, 100, 1023):
        logits = (sign * 3000 + torch.arange(experts).float()).repeat(top_k, 1)
        for place in range(top_k):
            logits.view(torch.int32)[place, -place - 1] = (
                logits.view(torch.int32)[place, -place - 2] + sign * steps
            )
        ids, _ = _route(logits.to(device), top_k, score="sigmoid")
        assert ids.tolist() == [list(range(experts - 1, experts - 1 - top_k, -1))] * top_k


@pytest.mark.parametrize("experts", [256, 384])
@pytest.mark.parametrize("score", SCORES)
def test_the_lower_id_wins_a_tie(device, score, experts):
    zeros = torch.zeros(2, experts, device=device)
    zeros[1, ::2] = -0.0
    groupings = ({}, {"groups": 8, "top_groups": 2}, {"groups": experts // 32, "top_groups": 2})
    for options in (each | {"bias": bias} for each in groupings for bias in (None, zeros[0])):
        ids, gates = _route(zeros, 8, score=score, **options)
        assert ids.tolist() == [list(range(8))] * 2
        torch.testing.assert_close(gates, torch.full_like(gates, 1 / 8))
    for groups in (4, experts // 32):
        _check(_inputs(50, experts, {}, device)[0].round(), 8, score=score, groups=groups, top_groups=2)


@pytest.mark.parametrize("epsilon", [0, 1e-20, 1e-40])
@pytest.mark.parametrize("score", SCORES)
def test_scores_that_underflow_are_still_normalised(device, score, epsilon):
    """A bias steers the softmax away from its one large score."""
    logits = Draw("cpu").normal(8, 40) - torch.tensor([20, 30, 60, 88, 100, 150, 200, 600])[:, None]
    logits[:, 0] = 0
    bias = torch.arange(40.0).where(torch.arange(40) > 0, -5)
    options = {"score": score, "epsilon": float(torch.tensor(epsilon)), "scale": 2.5}
    ids, gates = _route(logits.to(device), 4, bias=bias.to(device), **options)
    expected_ids, expected, _ = oracle.route(logits, 4, bias=bias, **options)
    assert torch.equal(ids.cpu().long(), expected_ids)
    torch.testing.assert_close(gates.cpu().double(), expected, rtol=1e-4, atol=1e-37)


@pytest.mark.parametrize("level", [-100.0, -1e4, -3e38])
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_very_negative_logits_give_gates_that_sum_to_one(auto, tokens, level):
    problem, _ = solved(Case(tokens=tokens), auto.device)
    logits = Draw(auto.device).normal(tokens, 4) + level
    ids, gates = _route(logits, 2, score="sigmoid")
    torch.testing.assert_close(gates, logits.gather(1, ids.long()).softmax(1))
    out = auto.run(problem, logits, {"score": "sigmoid"})
    assert_accurate(out, oracle.moe(problem.x, problem.experts, ids, gates), problem.experts)


@pytest.mark.parametrize("epsilon", [0.0, 1e-20])
def test_tiny_sigmoid_scores(device, epsilon):
    logits = torch.full((1, 64), -60.0, device=device)
    logits[0, 8:16] = -50
    _, gates = _check(logits, 8, score="sigmoid", epsilon=epsilon)
    assert float(gates.sum()) == pytest.approx(1 if epsilon == 0 else 0.13367, rel=1e-3)


@pytest.mark.sanitize
@pytest.mark.parametrize("experts", [96, 128])
@pytest.mark.parametrize("score", SCORES)
def test_any_logits_give_distinct_valid_ids(device, score, experts):
    largest = torch.finfo(torch.float32).max
    finite = [largest, -largest, -200.0, 200.0, 1e-45]
    logits, options = _inputs(20, experts, {"bias": True}, device)
    clean = logits.clone()
    for row, value in enumerate([*finite, math.nan, math.inf, -math.inf]):
        logits[2 * row] = value
        logits[2 * row + 1, 3::7] = value
    logits[1, 0] = -largest
    for bias, groups in itertools.product((None, options["bias"]), (1, experts // 32, 8)):
        options = {"score": score, "bias": bias, "groups": groups, "top_groups": min(groups, 2)}
        ids, gates = _route(logits, 20, **options)
        _assert_valid(ids, experts)
        assert gates[: 2 * len(finite)].isfinite().all()
        clean_ids, clean_gates = _check(clean, 20, **options)
        assert same_bits(ids[16:], clean_ids[16:])
        assert same_bits(gates[16:], clean_gates[16:])


def test_nan_ranks_last(device):
    logits = torch.tensor([[math.nan, -math.inf, 1.0, math.nan, 2.0]], device=device)
    assert _route(logits, 5, score="sigmoid")[0].tolist() == [[4, 2, 1, 0, 3]]


def test_bias_steers_the_choice_only(device):
    logits = torch.tensor([[3.0, 0.0, -1.0, 1.0]], device=device)
    bias = torch.tensor([-9.0, 0.0, 5.0, 0.0], device=device)
    ids, gates = _route(logits, 2, score="sigmoid", normalize=False, bias=bias)
    assert ids.tolist() == [[2, 3]]
    torch.testing.assert_close(gates, logits[:, 2:].sigmoid())


def test_strides(device):
    logits, options = _inputs(11, 80, {"bias": True}, device)
    logits, bias = logits.T.contiguous().T[:, ::2], options["bias"][::2]
    expected = _check(logits, 3, bias=bias)
    out = (torch.empty(3, 11, dtype=torch.int32, device=device).T, torch.empty(11, 6, device=device)[:, ::2])
    turnout.route(logits, 3, bias=bias, out=out)
    assert all(map(torch.equal, out, expected))


@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize("router", ROUTERS)
def test_moe_from_logits(target, router, tokens):
    experts, top_k, options = ROUTERS[router]
    problem = Case(tokens=tokens, experts=experts, top_k=top_k, hidden=64, intermediate=32).build(
        target.device
    )
    logits, options = _inputs(tokens, experts, options, target.device)
    logits = logits.bfloat16() if router in ("gpt_oss", "olmoe") else logits.T.contiguous().T
    ids, gates, clear = oracle.route(logits, top_k, **options)
    checked = clear.nonzero().flatten()[-3:]
    expected = oracle.moe(*problem._replace(ids=ids, gates=gates).rows(checked))
    assert_accurate(target.run(problem, logits, options)[checked], expected, problem.experts)


def test_more_local_experts_than_logits_change_no_bits(target):
    problem = Case(tokens=32, experts=130, top_k=4, hidden=512, intermediate=32, dtype="fp16").build(
        target.device
    )
    problem = problem.with_experts(expert_map=torch.arange(2, 130, dtype=torch.int32, device=target.device))
    for shift in range(8):
        logits = _inputs(32, 128, {}, target.device)[0].roll(shift, 1)
        ids, gates = turnout.route(logits, 4, normalize=False)
        routed_apart = target.check(problem._replace(ids=ids, gates=gates))
        assert same_bits(target.run(problem, logits, {"normalize": False}), routed_apart)


@pytest.mark.sanitize
def test_moe_from_logits_on_a_shard(target):
    problem, _ = solved(Case(tokens=100, experts=16, top_k=4), target.device)
    logits, _ = _inputs(100, 16, {}, target.device)
    ids, gates, _ = oracle.route(logits, 4)
    problem = problem._replace(experts=problem.experts.shard(ep=(1, 3)), ids=ids, gates=gates)
    target.check(problem, logits=logits, gate_input=True)


@pytest.mark.parametrize("tokens", [1, 9, 70])
def test_padding_tokens_get_no_experts(target, tokens):
    """The batches are routed in the sort's two kernels and in a launch of their own."""
    problem = Case(tokens=tokens).build(target.device)
    logits = Draw(target.device).normal(tokens, 4)
    padding = (torch.arange(2 * tokens, device=target.device) % 3 == 0)[::2]
    ids, gates = turnout.route(logits, 2)
    ids[padding], gates[padding] = -1, 0
    expected = oracle.moe(*problem._replace(ids=ids, gates=gates))
    logits[padding], problem.x[padding] = math.nan, math.nan

    routed = turnout.route(logits, 2, padding=padding)
    assert torch.equal(routed[0], ids)
    assert torch.equal(routed[1], gates)
    assert torch.equal(_reference.route(logits, 2, padding=padding)[0], ids.cpu())
    actual = target.run(problem, logits, {"padding": padding})
    assert (actual[padding] == 0).all()
    if tokens > 1:
        assert_accurate(actual, expected, problem.experts)


@pytest.mark.parametrize(
    ("padding", "error", "message"),
    [
        (torch.zeros(3), TypeError, "padding has dtype float32; expected bool"),
        ([False] * 3, TypeError, "padding is of type list"),
        (torch.zeros(2, dtype=torch.bool), ValueError, "padding has shape"),
    ],
)
def test_padding_that_does_not_fit(padding, error, message):
    with pytest.raises(error, match=message):
        turnout.route(torch.zeros(3, 4), 2, padding=padding)
