"""Many graph replays on two streams, beside a competing kernel: no hang, and no changed bit."""

import pytest
import torch

import turnout
from ops import test_short_mla
from ops.attention_cases import ATTENTION, MLA, poisoned
from ops.attention_harness import AttentionTarget, output_shape
from ops.cases import Case, Draw
from ops.decode_layer import DecodeLayer
from ops.harness import Target, captured
from ops.linear_harness import LinearCase, LinearTarget
from turnout._layers.routed_token import try_routed_token

pytestmark = pytest.mark.gpu
SETTINGS = 16
REPLAYS_PER_RIVAL = 50


class Round:
    """One graph, which moves on to the next of some settings, runs, and counts the values that changed."""

    def __init__(self, changing, settings, run):
        self.expected = torch.stack([(changing.copy_(each), run())[1].clone() for each in settings])
        self.settings, self.stream = settings, torch.cuda.Stream()
        self.count, self.changed = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(2))
        assert self.expected.any()

        def step():
            index = self.count.add_(1) % len(settings)
            changing.copy_(settings[index][0])
            self.changed += (run().view(torch.int16) != self.expected[index][0].view(torch.int16)).sum()

        # A graph keeps no tensor alive, and `step` keeps them all.
        self.step, self.graph = step, captured(step)


def _moe_round(tokens, format="mxfp4"):
    problem = Case(format, tokens=tokens, experts=32, top_k=4, hidden=512, intermediate=256).build("cuda")
    Target("cuda").check(problem)
    workspace = poisoned((Target("cuda").plan(problem).workspace_bytes,), torch.uint8, "cuda")
    logits, out = torch.empty(tokens, 32, device="cuda"), torch.empty_like(problem.x)
    skews = torch.arange(SETTINGS, device="cuda")[:, None, None] * torch.linspace(0, 1, 32, device="cuda")
    options = {"out": out, "workspace": workspace}
    return Round(
        logits,
        Draw("cuda").normal(SETTINGS, tokens, 32) + skews,
        lambda: turnout.moe_from_logits(problem.x, problem.experts, logits, 4, **options),
    )


def _attention_round(case, **more):
    call = case.but(requests="decode").build("cuda")
    AttentionTarget("cuda").check(call)
    call |= more
    workspace = poisoned((AttentionTarget("cuda").plan(call).workspace_bytes,), torch.uint8, "cuda")
    options = {"out": call["q"].new_empty(output_shape(call)), "workspace": workspace}
    lengths = (call["kv_lens"] * Draw("cuda").uniform(0, 1, SETTINGS, len(call["kv_lens"]))).int()
    return Round(call["kv_lens"], lengths, lambda: getattr(turnout, case.operation)(**call, **options))


def _layer_round(tokens, format="dense"):
    layer = DecodeLayer("cuda", tokens, format)
    layer.run()
    layer.check()
    return Round(layer.x, Draw("cuda").normal(SETTINGS, *layer.x.shape).bfloat16(), layer.run)


def _linear_round(tokens):
    call = LinearCase(tokens=tokens, rows=4200, columns=512).build("cuda")
    out = LinearTarget("cuda").check(call)
    settings = Draw("cuda").normal(SETTINGS, *call["x"].shape).bfloat16()
    return Round(call["x"], settings, lambda: turnout.linear(**call, out=out))


def _short_mla_round():
    call = test_short_mla.build([3000, 500])
    test_short_mla.check(call)
    lengths = (call["kv_lens"] * Draw("cuda").uniform(0, 1, SETTINGS, 2)).int()
    return Round(call["kv_lens"], lengths, lambda: test_short_mla.run(call))


def _routed_token_round(format):
    draw = Draw("cuda")
    x, experts, *_ = Case(format, tokens=1, experts=128, top_k=4, hidden=512, intermediate=256).build("cuda")
    one = Case("dense", experts=1, top_k=1, hidden=512, intermediate=1024)
    shared = one.build("cuda").experts if format == "dense" else None
    norm, matrix = torch.ones_like(x[0]), (draw.normal(128, 512) / 16).to(x.dtype)
    outputs = torch.empty_like(x), x.new_empty(1, 128), torch.empty_like(x)

    def run():
        assert try_routed_token(
            x, (norm, 1e-5), (None, None), (matrix, None), experts, 4, outputs, shared=shared
        )
        return outputs[-1]

    return Round(x, draw.normal(SETTINGS, *x.shape).to(x.dtype), run)


PAIRS = {
    "moe": lambda: [_moe_round(3), _moe_round(700)],
    "attention": lambda: [_attention_round(ATTENTION), _attention_round(MLA)],
    "invariant": lambda: [_attention_round(ATTENTION, batch_invariant=True), _linear_round(400)],
    "layer": lambda: [_layer_round(1), _layer_round(20)],
    "packed layer": lambda: [_layer_round(3, "fp8"), _layer_round(8, "mxfp4")],
    "short MLA": lambda: [_short_mla_round(), _moe_round(4100, "dense")],
    "routed token": lambda: [_routed_token_round("mxfp4"), _routed_token_round("dense")],
}


@pytest.mark.parametrize("pair", PAIRS)
def test_replays(pair, request):
    if pair in ("short MLA", "routed token"):
        request.getfixturevalue("hopper")
    rounds, rival, replays = PAIRS[pair](), torch.cuda.Stream(), request.config.getoption("replays")
    # About 100 tiles with a long K: they leave a few SMs free, for about a third of a millisecond.
    left, right = (torch.ones(rows, 1 << 15, dtype=torch.bfloat16, device="cuda") for rows in (1280, 2560))

    def replay(count):
        for number in range(count):
            if number % REPLAYS_PER_RIVAL == 0:
                with torch.cuda.stream(rival):
                    left @ right.T
            for each in rounds:
                with torch.cuda.stream(each.stream):
                    each.graph.replay()
        torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    torch.cuda.synchronize()
    assert replay(1) == replay(replays - 1)
    for each in rounds:
        assert (int(each.count), int(each.changed)) == (replays, 0)
