"""Random calls of `linear`, run on one kernel in poisoned memory of the planned size, and judged."""

import dataclasses
import functools
import math

import pytest
import torch

import oracle
import turnout
from ops.attention_cases import Described
from ops.cases import DTYPES, Draw, random_weight
from ops.harness import (
    POISON,
    Guarded,
    assert_none_wrong,
    assert_rounded_once,
    assert_same,
    on_hopper,
    swapped,
)

GPU_KERNELS = ("mma", "wgmma", "portable")
STEPS = (None, "norm", "add_norm", "add_two_norm", "silu")
TOKENS_BY_COLUMNS = ("tokens", "columns")


def among_nan(values):
    return Guarded(values.shape, values.dtype, values.device).tensor.copy_(values)


@dataclasses.dataclass(frozen=True)
class LinearCase(Described):
    format: str = "dense"
    """One of `random_weight`'s, or "transposed"."""
    tokens: int = 3
    rows: int = 56
    columns: int = 160
    dtype: str = "bf16"
    matrices: int | None = None
    bias: bool = False
    step: str | None = None
    fp32_out: bool = False

    def build(self, device, seed=0):
        """The keyword arguments. Every tensor lies among NaN."""
        draw, dtype = Draw(device, seed), DTYPES[self.dtype]
        shape = self.matrices or 1, self.rows, self.columns
        if self.format == "transposed":
            # Its columns are padded to whole vectors, so that any number of rows is aligned.
            values = Guarded((shape[0], self.columns, self.rows + -self.rows % 8), dtype, device).tensor
            values = values[..., : self.rows].mT.copy_(random_weight(draw, "dense", shape, dtype).values)
            weight = turnout.Weight.dense(values)
        else:
            weight = random_weight(draw, self.format, shape, dtype)._map(among_nan)

        def normal(*sizes, spread=1.0):
            return among_nan((draw.normal(*sizes) * spread).to(dtype))

        width = self.columns * (2 if self.step == "silu" else 1)
        call = {"weight": weight, "fp32_out": self.fp32_out}
        if self.step in ("norm", "add_norm", "add_two_norm"):
            # A norm that took another token's size, or left out epsilon, would show.
            sizes = 2 ** draw.uniform(-3, 3, self.tokens, 1)
            call |= {"x": normal(self.tokens, width, spread=sizes), "norm": normal(width), "epsilon": 0.01}
            if self.step == "add_norm":
                call["residual"] = normal(self.tokens, width, spread=sizes)
            if self.step == "add_two_norm":
                call |= {name: normal(self.tokens, width, spread=sizes) for name in ("residual", "pending")}
        elif self.matrices:
            call["x"] = swapped(normal(self.tokens, self.matrices, width), 0, 1)
        else:
            call |= {"x": normal(self.tokens, width), "activation": self.step}
        return call | ({"bias": normal(self.rows)} if self.bias else {})


@functools.lru_cache(maxsize=2048)
def _solved_on_cpu(case):
    call = case.build("cpu")
    return call, oracle.linear(**call)


def hopper_rows(call):
    """The kernels that must accept the call on a Hopper card. The plan must choose the first."""
    weight, x = call["weight"], call["x"]
    values, is_dense = weight.values, weight.format == "dense"

    def is_aligned(*axes):
        strides = [values.stride(axis) * values.itemsize for axis in axes]
        return values.data_ptr() % 16 == 0 and all(each > 0 and each % 16 == 0 for each in strides)

    if (
        0 in weight.shape
        or values.dtype == oracle.FNUZ
        or (values.dtype != x.dtype if is_dense else weight.shape[2] % 32)
    ):
        return []
    if not (values[0, 0].is_contiguous() and is_aligned(0, 1)):
        return ["wgmma"] if is_dense and values.stride(1) == 1 and is_aligned(0, 2) else []
    if weight.format == "nvfp4" and any(
        each % 2 for each in (weight.scales.data_ptr(), *weight.scales.stride()[:2])
    ):
        return []
    is_slow_to_decode = weight.format in ("mxfp4", "nvfp4", "int4") and math.prod(weight.shape) > 2**22
    is_few = len(x) <= (8 if is_dense else 4) and not (call.get("batch_invariant") or is_slow_to_decode)
    return ["mma", "wgmma"] if is_few else ["wgmma", "mma"]


@dataclasses.dataclass(frozen=True)
class LinearTarget:
    """A row of the kernel table, or with no kernel the plan's own choice."""

    device: str
    kernel: str | None = None

    def __str__(self):
        return f"{self.device}-{self.kernel or 'auto'}"

    def refusal(self, call):
        """Why this kernel does not take the call, or None. Fails if it has to take it."""
        rows = hopper_rows(call) if on_hopper(self.device) else []
        try:
            plan = turnout.explain_linear(**call, kernel=self.kernel)
        except ValueError as error:
            if "does not apply" not in str(error) or self.kernel in (None, "generic", "portable", *rows):
                raise
            return str(error)
        assert plan.kernel == (self.kernel or [*rows, plan.kernel][0])
        return None

    def plan(self, call):
        """Skips the test if the kernel may refuse the call, and does."""
        if reason := self.refusal(call):
            pytest.skip(reason)
        return turnout.explain_linear(**call, kernel=self.kernel)

    def run(self, call, out=None, poison=POISON):
        x = call["x"]
        workspace = Guarded((self.plan(call).workspace_bytes,), torch.uint8, self.device, poison)
        dtype = torch.float32 if call.get("fp32_out") else x.dtype
        own = Guarded((*x.shape[:-1], call["weight"].shape[1]), dtype, self.device)
        out = own.tensor if out is None else out
        assert turnout.linear(**call, out=out, workspace=workspace.tensor, kernel=self.kernel) is out
        workspace.assert_intact("the workspace")
        own.assert_intact("out")
        return out

    def check(self, call, expected=None, label="", out=None):
        """Checks `summed` and `normed` too. The answers come first, since the call may work in place."""
        expected = expected or oracle.linear(**call)
        if "normed" in call or "summed" in call:
            stream = call.get("residual"), call.get("pending")
            normed, summed = oracle.rms_norm(call["x"], call["norm"], call["epsilon"], *stream)
        actual = self.run(call, out)
        label = f"{label}\n{self.plan(call)}\n"
        if "summed" in call:
            assert_same(f"{label}summed", call["summed"], summed, TOKENS_BY_COLUMNS)
        if "normed" in call:
            assert_rounded_once(f"{label}normed", call["normed"], normed, summed.dtype, TOKENS_BY_COLUMNS)
        assert_product(actual, expected, call["x"].dtype, label)
        return actual

    def check_case(self, case):
        call, expected = _solved_on_cpu(case) if self.device == "cpu" else (case.build(self.device), None)
        return self.check(call, expected, str(case))


def axes_of(out):
    return ("tokens", "rows") if out.dim() == 2 else ("tokens", "matrices", "rows")


def assert_product(actual, expected, dtype, label="", tolerance=None):
    """Holds each value to the size of its own terms, so one wrong row among thousands shows, and then each
    token to the promise. NaN must be where the oracle has it."""
    exact, sizes = expected
    assert actual.shape == exact.shape
    is_nan, limit = exact.isnan(), tolerance or oracle.tolerance(dtype, 128, 128)
    underflow = torch.finfo(actual.dtype).smallest_normal * torch.finfo(actual.dtype).eps
    is_near = (actual.double() - exact).abs() <= limit * (exact.abs() + 3 * sizes) + underflow
    assert_none_wrong(f"{label}out", ~is_near.where(~is_nan, actual.isnan()), actual, exact, axes_of(actual))
    # A few values may all be small by chance.
    if exact.shape[-1] >= 32:
        errors = oracle.row_errors(*(each.where(~is_nan, 0).flatten(1) for each in (actual, exact)))
        assert_none_wrong(
            f"{label}L2 error", ~(errors <= limit), errors, torch.zeros_like(errors), ["tokens"]
        )
