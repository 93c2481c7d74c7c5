"""A single token's norm, router and sort in one launch, which Turnout's layers use on Hopper."""

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw
from ops.harness import Guarded, assert_accurate, assert_rounded_once
from ops.linear_harness import among_nan
from turnout._layers.routed_token import try_routed_token

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

EPSILON = 0.05
ONE = {"tokens": 1, "intermediate": 64}


def attempt(case, logits_dtype=None, has_residual=True, has_bias=True, shard=None, shared=None, **options):
    """Returns whether it ran, after checking all that it wrote."""
    problem, draw = case.build("cuda"), Draw("cuda", 7)
    x, experts = problem.x, problem.experts if shard is None else problem.experts.shard(ep=shard)
    norm = among_nan(draw.uniform(0.5, 1.5, case.hidden).to(x.dtype))
    residual = draw.normal(*x.shape).to(x.dtype) if has_residual else None
    matrix = (draw.normal(case.experts, case.hidden) / case.hidden**0.5).to(x.dtype)
    bias = among_nan(draw.normal(case.experts).to(x.dtype)) if has_bias else None
    guarded = [Guarded(x.shape, x.dtype, "cuda") for _ in range(3)]
    guarded.append(Guarded((len(x), case.experts), logits_dtype or x.dtype, "cuda"))
    summed, normed, out, logits = (each.tensor for each in guarded)
    inputs = x, (norm, EPSILON), (residual, summed if has_residual else None), (matrix, bias)
    shared = shared and shared.build("cuda").experts
    ran = try_routed_token(*inputs, experts, case.top_k, (normed, logits, out), shared=shared, **options)
    for each in guarded:
        each.assert_intact("an output")
    if not ran:
        assert all(each.tensor.isnan().all() for each in guarded)
        return False
    exact, exact_sum = oracle.rms_norm(x, norm, EPSILON, residual)
    assert not has_residual or torch.equal(summed, exact_sum)
    assert_rounded_once("normed", normed, exact, x.dtype, ("tokens", "channels"))
    expected = normed.double() @ matrix.double().T + (bias.double() if has_bias else 0)
    torch.testing.assert_close(
        logits, expected.to(logits.dtype), atol=1e-4, rtol=torch.finfo(logits.dtype).eps
    )
    expected = oracle.moe(normed, experts, *turnout.route(logits, case.top_k, **options))
    if shared is None:
        assert torch.equal(out, turnout.moe_from_logits(normed, experts, logits, case.top_k, **options))
    else:
        one = torch.ones(1, 1, device="cuda")
        expected += oracle.moe(normed, shared, one.int() - 1, one)
    if "padding" in options and shared is None:
        assert not out.any()
    else:
        assert_accurate(out, expected, experts)
    return True


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("format", "experts", "top_k", "hidden"),
    [
        ("mxfp4", 128, 4, 2880),
        ("dense", 128, 8, 2048),
        ("dense", 1, 1, 32),
        ("int4", 37, 32, 3072),
        ("fp8", 17, 2, 288),
    ],
)
def test_sizes(format, experts, top_k, hidden, dtype):
    assert attempt(Case(format, experts=experts, top_k=top_k, hidden=hidden, dtype=dtype, **ONE))


@pytest.mark.parametrize(
    "changes",
    [
        {"logits_dtype": torch.float32},
        {"has_residual": False, "has_bias": False},
        {"shard": (1, 2)},
        {"score": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5},
        {"normalize": False},
    ],
    ids=str,
)
def test_options(changes):
    assert attempt(Case("dense", experts=32, top_k=12, **ONE), **changes)


def one_expert(**changes):
    return Case(**{"format": "dense", "experts": 1, "top_k": 1} | ONE | changes)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("top_k", "hidden", "intermediate"), [(6, 2048, 2816), (8, 288, 32), (31, 32, 96), (1, 3072, 40_000)]
)
def test_a_shared_expert(top_k, hidden, intermediate):
    case = Case("dense", experts=32, top_k=top_k, hidden=hidden, **ONE)
    assert attempt(case, shared=one_expert(hidden=hidden, intermediate=intermediate))


def test_a_shared_expert_counts_whatever_the_routed_ones_add():
    case, padding = Case("dense", experts=32, top_k=2, **ONE), torch.ones(1, dtype=torch.bool, device="cuda")
    assert attempt(case, shared=one_expert(), padding=padding)
    assert attempt(case, shared=one_expert(), shard=(1, 8), scale=2.5)


@pytest.mark.parametrize("changes", [{"format": "fp8"}, {"activation": "gelu"}, {"experts": 2}], ids=str)
def test_a_shared_expert_that_it_declines(changes):
    assert not attempt(Case("dense", experts=32, top_k=4, **ONE), shared=one_expert(**changes))


def test_a_shared_expert_in_fp16_is_declined():
    """The range check would recompute a token from its routed experts alone."""
    assert not attempt(
        Case("dense", experts=32, top_k=4, dtype="fp16", **ONE), shared=one_expert(dtype="fp16")
    )


def test_a_call_between_the_launches_reads_the_norms_result():
    problem, draw = Case("dense", experts=32, top_k=4, **ONE).build("cuda"), Draw("cuda", 7)
    x, experts = problem.x, problem.experts
    norm, matrix = torch.ones_like(x[0]), draw.normal(32, x.shape[1]).to(x.dtype)
    weight = turnout.Weight.dense(draw.normal(1, 700, x.shape[1]).to(x.dtype))
    normed, logits, out = (x.new_full((1, width), torch.nan) for width in (x.shape[1], 32, x.shape[1]))
    products = []

    def between():
        products.append(turnout.linear(normed, weight))

    inputs = x, (norm, EPSILON), (None, None), (matrix, None), experts, 4, (normed, logits, out)
    assert try_routed_token(*inputs, between)
    assert torch.equal(*products, turnout.linear(normed, weight))
    assert torch.equal(out, turnout.moe_from_logits(normed, experts, logits, 4))
    with pytest.raises(ZeroDivisionError):
        try_routed_token(*inputs, lambda: 1 / 0)


def test_a_steering_bias_and_a_padding_token():
    case = Case("dense", experts=32, top_k=4, **ONE)
    assert attempt(case, score="sigmoid", bias=Draw("cuda").normal(32))
    assert attempt(case, padding=torch.ones(1, dtype=torch.bool, device="cuda"))


@pytest.mark.parametrize(
    "changes", [{"tokens": 2}, {"experts": 129}, {"hidden": 3104}, {"input_precision": "fp8"}], ids=str
)
def test_what_it_declines_is_left_as_it_was(changes):
    assert not attempt(Case(**ONE | changes))


def test_it_declines_batch_invariance():
    assert not attempt(Case(**ONE), batch_invariant=True)
