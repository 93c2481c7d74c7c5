"""torch.compile sees each call as one operator, with no graph break."""

import math
import subprocess
import sys

import pytest
import torch

import oracle
import turnout
from ops.attention_cases import ATTENTION, OPERATIONS, IndexerCase, Pages
from ops.attention_harness import assert_attends
from ops.cases import Case, Draw
from ops.harness import assert_accurate, same_bits
from ops.linear_harness import LinearCase, assert_product
from ops.rope_harness import Rope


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


def test_one_graph_serves_every_linear_layer_of_a_shape():
    class Projection(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight = weight

        def forward(self, x):
            return turnout.linear(x, self.weight)

    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for seed, rows in enumerate((56, 56, 56, 24)):
        call = LinearCase("int4", rows=rows).build("cpu", seed)
        module = torch.compile(Projection(call["weight"]), fullgraph=True, backend=backend)
        assert_product(module(call["x"]), oracle.linear(**call), torch.bfloat16)
        assert len(graphs) == (1 if rows == 56 else 2)


def _block(x, residual, norm, gate_up, down, by_head):
    """Every keyword that names memory to write, in place and not."""
    normed = torch.empty_like(x)
    both = turnout.linear(x, gate_up, norm=norm, residual=residual, summed=residual, normed=normed)
    turnout.linear(both, down, activation="silu", bias=residual, out=residual)
    turnout.rms_norm(x, norm, residual=residual, summed=residual, out=x)
    return normed, turnout.linear(x.unflatten(1, (2, -1)), by_head, fp32_out=True), turnout.rms_norm(x, norm)


def _block_arguments(tokens):
    first = LinearCase("mxfp4", tokens, 128, 64, step="add_norm").build("cpu")
    down, by_head = (LinearCase(rows=64, columns=64), LinearCase(columns=32, matrices=2))
    weights = first["weight"], down.build("cpu")["weight"], by_head.build("cpu")["weight"]
    return *(first[name].clone() for name in ("x", "residual", "norm")), *weights


def _assert_same_results(expected, actual):
    for wanted, got in zip(expected, actual, strict=True):
        assert wanted.float().nan_to_num().any()
        assert same_bits(got, wanted)


def test_linear_and_the_norm():
    compiled = _compiled(_block)
    for tokens in (2, 3, 9):
        first, second = _block_arguments(tokens), _block_arguments(tokens)
        second[2].requires_grad_()
        _assert_same_results((*_block(*first), *first[:2]), (*compiled(*second), *second[:2]))


def test_linear_and_the_norm_under_export():
    first, second = _block_arguments(3), _block_arguments(3)

    class Block(torch.nn.Module):
        def forward(self, x, residual, norm):
            return _block(x, residual, norm, *second[3:])

    exported = torch.export.export(Block(), _block_arguments(3)[:3])
    assert "turnout.linear" in exported.graph_module.code
    _assert_same_results((*_block(*first), *first[:2]), (*exported.module()(*second[:3]), *second[:2]))


@pytest.mark.parametrize("how", ["compile", "export"])
def test_the_calls_with_rope(how):
    class Step(torch.nn.Module):
        def forward(self, paged, latent):
            out, lse = turnout.rope_attention(**paged, return_lse=True)
            return out, lse, turnout.rope_attention(**paged), turnout.rope_write_mla(**latent)

    def arguments():
        calls = Rope(norms="qk").attention(ATTENTION.but(requests="short")), Rope(norms="k").mla("cpu")
        return tuple(
            {name: each.clone() if torch.is_tensor(each) else each for name, each in call.items()}
            for call in calls
        )

    traced = _compiled(Step()) if how == "compile" else torch.export.export(Step(), arguments()).module()
    results = []
    for step in (Step(), traced):
        paged, latent = arguments()
        results.append([*step(paged, latent), paged["k_cache"], paged["v_cache"], latent["cache"]])
    _assert_same_results(*results)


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
    torch.compiler.reset()  # Dynamo would go on skipping the frames that raised.


@pytest.mark.parametrize("case", [*OPERATIONS, ATTENTION.but(format="e4m3", window=9, softcap=3.0)], ids=str)
def test_attention(case):
    operation = getattr(turnout, case.operation)

    def twice(call, out):
        operation(**call, out=out)
        part = operation(**call, return_lse=True)
        return turnout.merge_attention(part, part)

    compiled = _compiled(twice)
    for requests in ("short", "decode"):
        call = case.but(requests=requests, sinks=True).build("cpu")
        expected, lse = case.answer(call)
        out = torch.full_like(expected, torch.nan, dtype=torch.bfloat16)
        call["sinks"].requires_grad_()
        assert_attends(compiled(call, out), (expected, lse + math.log(2)), call)
        assert_attends((out, None), (expected, lse), call)


def test_cache_writes_and_the_indexer():
    def step(new, caches, slots, batch):
        both, latent, keys, scales = caches
        turnout.write_kv_cache(new[..., :64], new[..., 64:], both[:, 0], both[:, 1], slots)
        turnout.write_mla_cache(new[:, 0], new[:, 1, :64], latent, slots)
        turnout.write_index_cache(new[:, 0], keys, slots, scales=scales, round_scales=True)
        indexer = new, new[..., 0], keys
        indices = turnout.index_top_k(*indexer, **batch, top_k=5, scales=scales)
        scores = turnout.index_scores(*indexer, **batch, scales=scales)
        return scores, turnout.sparse_mla(
            new.repeat(1, 1, 2)[..., :192], latent, indices, scale=0.1, latent=128
        )

    pages, new = Pages(((9, 9),), 4, "cpu"), Draw("cpu").normal(9, 2, 128).bfloat16()
    results = []
    for function in (step, _compiled(step)):
        caches = [new.new_zeros(4, 2, 4, 2, 64), new.new_zeros(4, 4, 192)]
        caches += [torch.zeros(4, 4, 128, dtype=torch.float8_e4m3fn), torch.zeros(4, 4)]
        results.append([*function(new, caches, pages.seen, pages.batch), *caches])
    for eager, compiled in zip(*results, strict=True):
        assert eager.float().any()
        assert same_bits(compiled, eager)


def test_outputs_that_come_in_pairs_or_set_a_size():
    def fill(call, index, logits, values, lse, scores, ids, gates):
        turnout.attention(**call, out=(values, lse), return_lse=True)
        turnout.index_scores(**index, out=scores)
        turnout.route(logits, 2, out=(ids, gates))
        return turnout.attention(**call, out=values.clone(), return_lse=True)

    call, index = ATTENTION.but(requests="short").build("cpu"), IndexerCase("short").build("cpu")
    logits = Draw("cpu").normal(5, 8)
    expected = [*turnout.attention(**call, return_lse=True), turnout.index_scores(**index)[:, :3]]
    expected += turnout.route(logits, 2)
    outputs = [each.new_zeros(each.shape) for each in expected]
    returned = _compiled(fill)(call, index, logits, *outputs)
    for actual, wanted in zip([*outputs, *returned], expected + expected[:2], strict=True):
        assert wanted.any()
        assert same_bits(actual, wanted)


def test_a_flag_of_the_wrong_type_is_named():
    q, indices = torch.ones(1, 1, 576, dtype=torch.bfloat16), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(TypeError, match="return_lse is of type str"):
        torch.compile(
            lambda: turnout.sparse_mla(q, q, indices, scale=1.0, return_lse="no"), backend="eager"
        )()


def test_an_operator_that_runs_while_export_traces():
    logits, bias = Draw("cpu").normal(2, 5, 8)

    class Router(torch.nn.Module):
        def forward(self, logits, bias):
            # A draft export takes an optional tensor that is None for one that was written to.
            return turnout.route(logits, 2, bias=bias[0], padding=logits[:, 0] > 0)

    # A draft export runs each operator on the real tensors, with `is_compiling()` true.
    exported = torch.export.draft_export(Router(), (logits, bias))
    assert "turnout.route" in exported.graph_module.code
    assert all(map(same_bits, exported.module()(logits, bias), Router()(logits, bias)))


@pytest.mark.slow
def test_operations_that_are_first_imported_while_tracing():
    script = """
import torch, turnout
def both(part):
    return turnout.merge_attention(part, part), turnout.route(part[1], 1)
torch.compile(both, fullgraph=True, backend="eager")((torch.ones(2, 2, 8).half(), torch.ones(2, 2)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
