"""torch.compile sees each call as one operator, with no graph break."""

import pytest
import torch

import oracle
import turnout
from ops.cases import Case, Draw
from ops.harness import assert_accurate


def _compiled(function):
    """This back end traces and functionalises as Inductor's does, but needs no compiler."""
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def test_one_function_over_many_layers_and_batches():
    def layer(x, experts, logits, bias, out):
        ids, gates = turnout.route(logits, 2, score="sigmoid", bias=bias, scale=2.0)
        turnout.moe(x, experts, ids, gates, gate_input=True, out=out)
        return turnout.moe_from_logits(x, experts, logits, 3, normalize=False)

    compiled, draw = _compiled(layer), Draw("cpu")
    for seed in range(10):
        x, experts, _, _ = Case(tokens=5 + seed).build("cpu", seed)
        logits, bias, out = draw.normal(len(x), 4), draw.normal(4), torch.empty_like(x)
        fused = compiled(x, experts, logits, bias, out)
        ids, gates, _ = oracle.route(logits, 2, score="sigmoid", bias=bias, scale=2.0)
        assert_accurate(out, oracle.moe(x, experts, ids, gates, gate_input=True), experts)
        assert_accurate(fused, oracle.moe(x, experts, *oracle.route(logits, 3, normalize=False)[:2]), experts)


def test_one_graph_serves_every_module():
    class Block(torch.nn.Module):
        def __init__(self, experts):
            super().__init__()
            self.experts = experts

        def forward(self, x, ids, gates):
            return turnout.moe(x, self.experts, ids, gates)

    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for seed in range(3):
        problem = Case().build("cpu", seed)
        block = torch.compile(Block(problem.experts), fullgraph=True, backend=backend)
        assert_accurate(block(problem.x, problem.ids, problem.gates), oracle.moe(*problem), problem.experts)
    assert len(graphs) == 1


def test_inputs_that_require_grad():
    problem = Case().build("cpu")
    expected = oracle.moe(*problem)
    problem.x.requires_grad_()
    problem.gates.requires_grad_()
    for call in (turnout.moe, _compiled(turnout.moe)):
        actual = call(*problem)
        assert not actual.requires_grad
        assert_accurate(actual, expected, problem.experts)


def test_out_is_neither_cast_nor_broadcast():
    problem = Case(tokens=1).build("cpu")
    compiled = torch.compile(lambda out: turnout.moe(*problem, out=out), backend="aot_eager")
    with pytest.raises(TypeError, match="out"):
        compiled(problem.x.float())
    with pytest.raises(ValueError, match="out"):
        compiled(problem.x.repeat(2, 1))
