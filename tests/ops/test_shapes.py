"""Sizes at the edges of tiles and pipelines."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import turnout
from ops.cases import ACTIVATIONS, DTYPES, FORMATS, GATE_LAYOUTS, Case, solved
from ops.harness import assert_accurate

TAILS = [(32, 32), (32, 96), (96, 32), (64, 352), (352, 96), (128, 128), (256, 512), (2880, 96), (96, 2880)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "intermediate"), TAILS)
def test_short_and_ragged_products(target, format, hidden, intermediate):
    for gate_layout in GATE_LAYOUTS if format == "mxfp4" else GATE_LAYOUTS[:1]:
        target.check_case(
            Case(format, experts=3, hidden=hidden, intermediate=intermediate, gate_layout=gate_layout)
        )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(7168, 128), (128, 14336)])
def test_long_products(target, format, hidden, intermediate):
    target.check_case(Case(format, tokens=10, experts=2, hidden=hidden, intermediate=intermediate))


@pytest.mark.parametrize("tokens", [1, 40])
def test_gpt_oss_expert(target, tokens):
    sizes = {"tokens": tokens, "experts": 1, "top_k": 1, "hidden": 2880, "intermediate": 2880}
    target.check_case(Case("mxfp4", **sizes, activation="swiglu_oai", gate_layout="interleaved"))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("format", "hidden", "intermediate"),
    [("dense", 8, 8), ("dense", 72, 200), ("fp32", 136, 24), ("nvfp4", 16, 16), ("nvfp4", 80, 208)],
)
def test_sizes_below_a_block(target, format, hidden, intermediate):
    target.check_case(Case(format, hidden=hidden, intermediate=intermediate))


@pytest.mark.parametrize("tokens", [1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 128, 129, 255, 256, 257, 1000])
@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_batch_sizes(targets, format, tokens):
    problem, expected = solved(Case(format, tokens=1000), targets[0].device)
    for target in targets:
        if not target.refusal(problem.experts, tokens, 2, problem.x.dtype):
            target.check(problem.rows(slice(tokens)), expected[:tokens])


@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (8, 8), (288, 8), (384, 8), (64, 6), (512, 10), (1024, 32)]
)
def test_expert_counts(target, experts, top_k):
    target.check_case(Case(tokens=5, experts=experts, top_k=top_k, hidden=128, intermediate=64))


def test_more_tiles_than_multiprocessors(gpu_target):
    """Persistent blocks then take several tiles each, and their pipelines wrap around."""
    tokens = 128 if gpu_target.kernel == "decode" else 3000
    for format in ("dense", "mxfp4"):
        gpu_target.check_case(Case(format, tokens=tokens, experts=32, top_k=4, hidden=1056, intermediate=736))


@pytest.mark.sanitize
@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
def test_crowded_experts_beside_nearly_empty_ones(gpu_target, gate_layout):
    """In prefill, two blocks then divide each slot tile."""
    counts = torch.tensor([1, 2, 17, 0, 288, 289, 577, 33])
    sizes = {"tokens": int(counts.sum()), "experts": len(counts), "top_k": 1, "hidden": 288}
    problem = Case("dense", gate_layout=gate_layout, **sizes).build("cuda")
    gpu_target.check(problem._replace(ids=torch.repeat_interleave(counts).to(problem.ids)[:, None]))


EVERY_DECODER = [*((each, "native") for each in FORMATS), ("mxfp4", "fp8"), ("fp8", "fp8")]


@pytest.mark.parametrize(("format", "input_precision"), EVERY_DECODER)
@pytest.mark.parametrize(("hidden", "intermediate"), [(7168, 128), (7168, 256), (7200, 160), (128, 7168)])
def test_many_narrow_experts(gpu_target, format, input_precision, hidden, intermediate):
    """Prefill then takes several short tiles at once, and a decode block more long ones than it carries."""
    sizes = {"tokens": 100, "experts": 40, "top_k": 4, "hidden": hidden, "intermediate": intermediate}
    gpu_target.check(Case(format, input_precision=input_precision, **sizes).build("cuda"))


@pytest.mark.parametrize("format", ["fp8", "fp8_row", "fp8_tensor", "fp8_e8m0", "fp8_32x64"])
@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
@pytest.mark.parametrize("intermediate", [192, 384])
def test_fp8_blocks_that_do_and_do_not_fit_a_tile(gpu_target, format, gate_layout, intermediate):
    sizes = {"tokens": 70, "hidden": 640, "intermediate": intermediate}
    gpu_target.check_case(Case(format, input_precision="fp8", gate_layout=gate_layout, **sizes))


def test_no_tokens(target):
    problem = Case().build(target.device).rows(slice(0))
    assert target.plan(problem).workspace_bytes == 0
    x = torch.empty(0, 160, dtype=torch.float16, device=target.device)
    logits = torch.empty(0, 4, device=target.device)
    ids, gates = turnout.route(logits, 2)
    assert (ids.shape, ids.dtype, gates.shape, gates.dtype) == ((0, 2), torch.int32, (0, 2), torch.float32)
    for out in (
        turnout.moe(x, problem.experts, ids, gates, kernel=target.kernel),
        turnout.moe_from_logits(x, problem.experts, logits, 2, kernel=target.kernel),
    ):
        assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device)


@st.composite
def cases(draw):
    experts = draw(st.integers(1, 12))
    return Case(
        draw(st.sampled_from(FORMATS)),
        tokens=draw(st.integers(1, 150)),
        experts=experts,
        top_k=draw(st.integers(1, min(experts, 5))),
        hidden=32 * draw(st.integers(1, 14)),
        intermediate=32 * draw(st.integers(1, 14)),
        dtype=draw(st.sampled_from(list(DTYPES))),
        activation=draw(st.sampled_from(ACTIVATIONS)),
        gate_layout=draw(st.sampled_from(GATE_LAYOUTS)),
        bias=draw(st.booleans()),
    )


@settings(max_examples=40)
@given(case=cases())
def test_any_problem(targets, case):
    problem, expected = solved(case, targets[0].device)
    assert_accurate(turnout.moe(*problem), expected, problem.experts)
    for target in targets:
        if not target.refusal(problem.experts, case.tokens, case.top_k, problem.x.dtype):
            target.check(problem, expected)


@pytest.mark.parametrize(("hidden", "intermediate"), [(3232, 96), (96, 3232)])
@pytest.mark.parametrize(
    ("format", "input_precision"),
    [("mxfp4", "fp8"), ("fp8", "fp8"), ("fp8", "native"), ("nvfp4", "native"), ("int4", "native")],
)
def test_long_ragged_rows_in_other_formats(target, format, input_precision, hidden, intermediate):
    """Longer than decode's warps take at once, and no multiple of 64."""
    sizes = {"tokens": 5, "experts": 3, "hidden": hidden, "intermediate": intermediate}
    target.check_case(Case(format, input_precision=input_precision, **sizes))


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["int4_128", "int4_128_zeros"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(768, 256), (3328, 1280), (256, 384)])
def test_int4_groups_at_every_alignment(target, format, hidden, intermediate):
    """Rows and slices of zero points that start inside a word, and scales that fill no whole word."""
    if target.device == "cpu":
        hidden = min(hidden, 768)
    for gate_layout in GATE_LAYOUTS[:2]:
        sizes = {"tokens": 5, "experts": 2, "hidden": hidden, "intermediate": intermediate}
        target.check_case(Case(format, **sizes, gate_layout=gate_layout))


@pytest.mark.parametrize("format", ["int4_128", "int4_128_zeros"])
def test_int4_scales_in_the_other_half_type(target, format):
    problem = Case(format, tokens=5, experts=2, hidden=256, intermediate=256).build(target.device)

    def in_fp16(weight):
        return turnout.Weight.int4(weight.values, weight.scales.half(), weight.zeros)

    problem = problem.with_experts(
        gate_up=in_fp16(problem.experts.gate_up), down=in_fp16(problem.experts.down)
    )
    target.check(problem, oracle.moe(*problem))
