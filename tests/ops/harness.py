"""Runs a problem on one kernel, in poisoned memory of exactly the planned size, and judges the result."""

import dataclasses
import math
import os

import pytest
import torch

import oracle
import turnout
from ops.cases import solved

GPU_KERNELS = ("decode", "prefill", "portable")
DECODE_SLOTS = 4096
FP8_INPUT_FORMATS = ("fp8", "mxfp4")

# All ones is NaN in every float type and -1 in every integer.
POISON = 0xFF
# A multiple of 16 and of nothing larger, which is all the alignment that callers owe. Without PyTorch's
# caching allocator each buffer ends where its allocation ends, so a sanitizer sees stray reads as well.
GUARD_BYTES = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 4096 + 16


class Guarded:
    """A poisoned tensor between two runs of bytes that nothing may write."""

    def __init__(self, shape, dtype, device, poison=POISON):
        self.poison = poison
        self.end = GUARD_BYTES + math.prod(shape) * dtype.itemsize
        self.memory = torch.full((self.end + GUARD_BYTES,), poison, dtype=torch.uint8, device=device)
        self.tensor = self.memory[GUARD_BYTES : self.end].view(dtype).view(shape)

    def guards(self):
        return torch.cat((self.memory[:GUARD_BYTES], self.memory[self.end :]))

    def assert_intact(self, name):
        assert (self.guards() == self.poison).all(), f"a kernel wrote outside {name}"


def on_hopper(device):
    return device == "cuda" and torch.cuda.get_device_capability() == (9, 0)


def _is_plain(weight, dtype):
    held = [each for each in (weight.values, weight.scales, weight.zeros) if each is not None]
    row_major = all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in held)
    is_read = weight.values.dtype == dtype if weight.format == "dense" else weight.values.dtype != oracle.FNUZ
    return row_major and is_read


@dataclasses.dataclass(frozen=True)
class Target:
    """One row of the kernel table, or with no kernel the plan's own choice."""

    device: str
    kernel: str | None = None

    def __str__(self):
        return f"{self.device}-{self.kernel or 'auto'}"

    def must_accept(self, experts, slots, dtype, batch_invariant=False, **_):
        if self.kernel in (None, "generic", "portable"):
            return True
        if not on_hopper(self.device) or batch_invariant:
            return False
        return (
            _is_plain(experts.gate_up, dtype)
            and _is_plain(experts.down, dtype)
            and experts.gate_up.format == experts.down.format
            and (experts.gate_up.zeros is None) == (experts.down.zeros is None)
            and (experts.input_precision == "native" or experts.down.format in FP8_INPUT_FORMATS)
            and experts.hidden % 32 == experts.intermediate % 32 == 0
            and experts.count * experts.intermediate > 0
            and (self.kernel != "decode" or slots <= DECODE_SLOTS)
        )

    def refusal(self, experts, tokens, top_k, dtype, **options):
        """Why this kernel does not take the problem, or None. Fails if it has to take it."""
        try:
            turnout.explain(experts, tokens, top_k, dtype=dtype, kernel=self.kernel, **options)
        except ValueError as error:
            if "does not apply" not in str(error) or self.must_accept(
                experts, tokens * top_k, dtype, **options
            ):
                raise
            return str(error)
        return None

    def plan(self, problem, **options):
        """Skips the test if the kernel may refuse the problem, and does."""
        sizes = (problem.experts, *problem.ids.shape)
        if reason := self.refusal(*sizes, problem.x.dtype, **options):
            pytest.skip(reason)
        return turnout.explain(*sizes, dtype=problem.x.dtype, kernel=self.kernel, **options)

    def run(self, problem, logits=None, routing=None, poison=POISON, **options):
        """`moe`, or with `logits` `moe_from_logits`."""
        workspace = Guarded(
            (self.plan(problem, **options).workspace_bytes,), torch.uint8, self.device, poison
        )
        out = Guarded(problem.x.shape, problem.x.dtype, self.device)
        options |= {"out": out.tensor, "workspace": workspace.tensor, "kernel": self.kernel}
        if logits is None:
            result = turnout.moe(*problem, **options)
        else:
            top_k = problem.ids.shape[1]
            result = turnout.moe_from_logits(
                problem.x, problem.experts, logits, top_k, **options, **(routing or {})
            )
        assert result is out.tensor
        workspace.assert_intact("the workspace")
        out.assert_intact("out")
        return result

    def check(self, problem, expected=None, **options):
        actual = self.run(problem, **options)
        if expected is None:
            expected = oracle.moe(*problem, gate_input=options.get("gate_input", False))
        assert_accurate(actual, expected, problem.experts)
        return actual

    def check_case(self, case):
        return self.check(*solved(case, self.device))


def assert_accurate(actual, expected, experts, dtype=None):
    """The accuracy promise. It fails on NaN, and on an answer of all zeros, which would prove nothing."""
    assert actual.shape == expected.shape
    errors = oracle.row_errors(actual, expected)
    if experts.input_precision != "native":
        limit = 6e-2
        whole = float((actual.double() - expected).norm() / expected.norm())
        assert whole <= 2e-2, f"the error of the whole output is {whole:.3g}"
    else:
        limit = oracle.tolerance(dtype or actual.dtype, experts.hidden, experts.intermediate)
    if not errors.max() <= limit:
        wrong = (~(errors <= limit)).nonzero().flatten().tolist()
        pytest.fail(
            f"{len(wrong)} of {len(errors)} rows are off by more than {limit}: rows {wrong[:12]} by "
            f"{[f'{error:.3g}' for error in errors[wrong[:12]].tolist()]}"
        )


def runs(flags):
    """Where a vector is true, such as "0-3, 7"."""
    found = []
    for index in flags.nonzero().flatten().tolist():
        if found and found[-1][1] == index - 1:
            found[-1][1] = index
        else:
            found.append([index, index])
    shown = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in found[:10])
    return shown + ", ..." * (len(found) > 10)


def assert_none_wrong(what, wrong, actual, expected, axes):
    """Says where along each of the axes, which shows the tile or the warp at fault."""
    if wrong.any():
        places = (
            f"{name} {runs(wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1))}"
            for axis, name in enumerate(axes)
        )
        firsts = (
            f"{at}: {float(actual[tuple(at)]):.6g} for {float(expected[tuple(at)]):.6g}"
            for at in wrong.nonzero()[:6].tolist()
        )
        pytest.fail(
            f"{what}: {int(wrong.sum())} of {list(wrong.shape)} are wrong, "
            f"{int(actual[wrong].isnan().sum())} of them NaN, in {'; '.join(places)}. "
            f"First {', '.join(firsts)}",
            pytrace=False,
        )


def assert_same(what, actual, expected, axes):
    assert actual.shape == expected.shape
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    assert_none_wrong(what, wrong, actual, expected, axes)


def assert_rounded_once(what, actual, exact, dtype, axes, convert=torch.Tensor.double):
    """`actual` is `convert` of what fp32 arithmetic and one rounding to `dtype` can make of `exact`."""
    assert actual.shape == exact.shape
    slack = 1e-5 * exact.nan_to_num(0).abs().amax(-1, keepdim=True)
    low, high = (convert(each.to(dtype)) for each in (exact - slack, exact + slack))
    is_right = ((actual >= low) & (actual <= high)).where(~exact.isnan(), actual.isnan())
    assert_none_wrong(what, ~is_right, actual, exact, axes)


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def inside_poison(values, before, after):
    """The same values as a slice of longer rows, whose other bytes are NaN."""
    width = values.shape[-1]
    wide = values.new_empty(*values.shape[:-1], before + width + after)
    wide.view(torch.uint8).fill_(POISON)
    return wide[..., before : before + width].copy_(values), wide


def captured(call, stream=None):
    """Capture fails if the call synchronises, or launches on a stream that is not the current one."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    return graph


def deep_in_a_pool(cache):
    """A pool that ends with these pages, and the count of those before them: 4 GiB, untouched on a CPU."""
    skipped = 2**32 // cache[0].nbytes + 1
    pool = cache.new_empty(skipped + len(cache), *cache.shape[1:])
    if pool.is_cuda:
        pool.view(torch.uint8).fill_(POISON)
    pool[skipped:] = cache
    return pool, skipped


def swapped(values, first, second):
    """The same values, with two axes the other way round in memory."""
    return values.transpose(first, second).contiguous().transpose(first, second)


def _every_other(values):
    spaced = Guarded((len(values), 2, *values.shape[1:]), values.dtype, values.device).tensor[:, 1]
    return spaced.copy_(values)


LAYOUTS = {
    "padded": lambda values: inside_poison(values, 16, 48)[0],
    "misaligned": lambda values: inside_poison(values, 1, 2)[0],
    "every_other": _every_other,
    "swapped": lambda values: swapped(values, 0, min(1, values.dim() - 1)),
    "transposed": lambda values: swapped(values, 0, -1),
}
