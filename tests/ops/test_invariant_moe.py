"""Under `batch_invariant`, Hopper's "serial" kernel takes small batches, and must give "prefill"'s bits."""

import pytest
import torch

import turnout
from ops.cases import ACTIVATIONS, GATE_LAYOUTS, Case, Draw, solved
from ops.harness import Target, assert_same, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

SERIAL, PREFILL = Target("cuda", "serial"), Target("cuda", "prefill")
FORMS = [("dense", "bf16"), ("dense", "fp16"), ("mxfp4", "bf16"), ("nvfp4", "bf16"), ("nvfp4", "fp16")]
# Rows that are whole lines, that are walked from both ends, that end within a stage, and that are shorter.
SIZES = [(1024, 512), (2880, 1344), (448, 64)]


def assert_prefills_bits(problem, expected=None, **options):
    options["batch_invariant"] = True
    assert not SERIAL.refusal(problem.experts, *problem.ids.shape, problem.x.dtype, **options)
    whole = PREFILL.check(problem, expected, **options)
    for rows in (slice(None), slice(1), slice(7, 8), slice(3, None, 5)):
        assert_same(
            f"the bits of rows {rows}",
            SERIAL.run(problem.rows(rows), **options),
            whole[rows],
            ("tokens", "channels"),
        )
        assert same_bits(Target("cuda").run(problem.rows(rows), **options), whole[rows])


@pytest.mark.parametrize(("hidden", "intermediate"), SIZES)
@pytest.mark.parametrize(("format", "dtype"), FORMS)
def test_formats_and_sizes(format, dtype, hidden, intermediate):
    case = Case(format, tokens=45, experts=12, top_k=3, hidden=hidden, intermediate=intermediate, dtype=dtype)
    assert_prefills_bits(*solved(case, "cuda"))


@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogues(activation, gate_layout):
    for format, gate_input in (("mxfp4", False), ("nvfp4", True), ("dense", True)):
        case = Case(
            format, hidden=192 if format == "mxfp4" else 160, activation=activation, gate_layout=gate_layout
        )
        assert_prefills_bits(case.build("cuda"), gate_input=gate_input)


def test_scales_that_do_not_fold_and_global_scales_by_half():
    draw, problem = Draw("cuda"), Case("mxfp4", hidden=320).build("cuda")
    weight = problem.experts.down
    scales = draw.bytes(*weight.scales.shape, low=110, high=134)
    assert_prefills_bits(problem.with_experts(down=turnout.Weight.mxfp4(weight.values, scales)))
    problem = Case("nvfp4").build("cuda")
    weight = problem.experts.gate_up
    halves = turnout.Weight.nvfp4(weight.values, weight.scales, draw.uniform(1e-4, 3e-4, 4, 2))
    assert_prefills_bits(problem.with_experts(gate_up=halves))


def test_slots_that_add_nothing():
    problem = Case("dense").build("cuda")
    problem.ids[::2, 0] = -1
    problem.ids[7] = 99
    assert_prefills_bits(problem)


def test_the_plan_changes_kernels_in_a_graph_of_calls_from_logits():
    problem, _ = solved(Case(tokens=600, experts=32, top_k=4, hidden=960, intermediate=576), "cuda")
    x, experts, logits = problem.x, problem.experts, Draw("cuda").normal(600, 32)
    sizes = 600, 1, 2, 9, 40, 1
    assert {turnout.explain(experts, size, 4, batch_invariant=True).kernel for size in sizes} == {
        "serial",
        "prefill",
    }
    workspace = x.new_empty(
        turnout.explain(experts, 600, 4, batch_invariant=True).workspace_bytes, dtype=torch.uint8
    )

    def run(**options):
        return [turnout.moe_from_logits(x[-size:], experts, logits[-size:], 4, **options) for size in sizes]

    whole, *others = run()
    assert not all(same_bits(each, whole[-len(each) :]) for each in others), "without the option, they differ"
    run(batch_invariant=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = run(batch_invariant=True, workspace=workspace)
    for _ in range(3):
        graph.replay()
        assert same_bits(outs[0], whole)
        assert all(same_bits(each, whole[-len(each) :]) for each in outs[1:])
