"""A model's whole layer in five calls, each of which reads what the one before wrote."""

import torch

import oracle
import turnout
from ops.attention_cases import ATTENTION, poisoned
from ops.attention_harness import assert_attends
from ops.cases import Case
from ops.harness import assert_accurate
from ops.linear_harness import LinearCase, assert_product
from ops.rope_harness import Rope, attended

HEADS, KV_HEADS, DIM, EXPERTS, TOP_K = 8, 2, 64, 32, 4


class DecodeLayer:
    """All its calls share one workspace, and allocate nothing."""

    def __init__(self, device, tokens, format="dense", hidden=512):
        def projection(format, rows, columns, seed, **options):
            return LinearCase(format, tokens, rows, columns, **options).build(device, seed)

        def buffer(*shape, dtype=torch.bfloat16):
            return poisoned((tokens, *shape), dtype, device)

        self.qkv = projection(format, (HEADS + 2 * KV_HEADS) * DIM, hidden, 0, step="add_norm", bias=True)
        self.qkv |= {"summed": buffer(hidden), "out": buffer((HEADS + 2 * KV_HEADS) * DIM)}
        parts = self.qkv["out"].unflatten(1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        case = ATTENTION.but(requests=tuple((1, 700 // (1 + each)) for each in range(tokens)), sinks=True)
        self.attention = Rope(norms="qk").attention(case, device) | dict(zip("qkv", parts, strict=True))
        self.attention["out"] = buffer(HEADS, DIM)
        self.output = projection(format, hidden, HEADS * DIM, 1)
        self.output |= {"x": self.attention["out"].flatten(1), "out": buffer(hidden)}
        self.router = projection("dense", EXPERTS, hidden, 2, step="norm", fp32_out=True)
        self.router |= {"x": self.output["out"], "residual": self.qkv["summed"], "summed": buffer(hidden)}
        self.router |= {"normed": buffer(hidden), "out": buffer(EXPERTS, dtype=torch.float32)}
        self.experts = Case(experts=EXPERTS, hidden=hidden, intermediate=hidden // 2).build(device).experts
        self.x, self.out = self.qkv["x"], buffer(hidden)
        self.workspace = poisoned((1 << 24,), torch.uint8, device)

    def run(self):
        scratch = {"workspace": self.workspace}
        turnout.linear(**self.qkv, **scratch)
        turnout.rope_attention(**self.attention, **scratch)
        turnout.linear(**self.output, **scratch)
        logits = turnout.linear(**self.router, **scratch)
        return turnout.moe_from_logits(
            self.router["normed"], self.experts, logits, TOP_K, out=self.out, **scratch
        )

    def check(self):
        """Judges each call of the last run on the inputs that it had."""
        assert not self.out.isnan().any()
        for name in ("qkv", "output", "router"):
            call = getattr(self, name)
            assert_product(call["out"], oracle.linear(**call), self.x.dtype, f"{name}: ")
        assert_attends((self.attention["out"], None), attended(self.attention), self.attention)
        ids, gates, _ = oracle.route(self.router["out"], TOP_K)
        assert_accurate(self.out, oracle.moe(self.router["normed"], self.experts, ids, gates), self.experts)
