"""`turnout check` without a model: every kernel of a device on small random problems, against float64."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

import turnout
from turnout import _devices, _native, _reference
from turnout._arguments import dtype_name
from turnout._ops.plan import CPU, H100, refusal
from turnout.bench.attention_workload import PAGE_SIZE, Work
from turnout.bench.shapes import SHAPES, Shape, random_matrix
from turnout.bench.timing import poison
from turnout.cli.options import FORMATS

_DTYPES = (torch.bfloat16, torch.float16)
_EPSILON = 1e-5
# For a route's gates, in fp32.
_GATE_TOLERANCE = 1e-5
# What an output loses by its own rounding.
_ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11}

# Neither size is a multiple of a tile's.
_shape = functools.partial(Shape, 4, 2, 352, 160, int4_group=32)
_SHAPES = {
    **{format: _shape(format, gpt_oss=format == "mxfp4") for format in FORMATS},
    "fp8, FP8 inputs": _shape("fp8", "fp8"),
    "mxfp4, FP8 inputs": _shape("mxfp4", "fp8-static"),
}
_DENSE_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "dense, transposed": lambda values: values.mT.contiguous().mT,
    "dense, fp32": Tensor.float,
}
_WORKS = {
    "decode, d 64": Work("attention", 3, 1, 1500, 16, 2, 64, 64),
    "prefill, d 128, FP8": Work("attention", 2, 90, 200, 8, 2, 128, 128, "e4m3"),
    "d 192 and 128": Work("attention", 2, 3, 300, 4, 2, 192, 128),
    "d 256": Work("attention", 1, 40, 100, 4, 1, 256, 256),
    "d 576 and 512": Work("attention", 1, 2, 100, 4),
    "20 heads": Work("mla", 2, 2, 700, 20),
    "128 heads, FP8": Work("mla", 1, 1, 300, 128, cache="e4m3"),
    "64 heads": Work("sparse_mla", 1, 3, 600, 64, top_k=200),
    "8 heads, 656-byte rows": Work("sparse_mla", 3, 1, 600, 8, cache="grouped", top_k=200),
    "8 heads, rows of 512": Work("sparse_mla", 1, 3, 600, 8, key_dim=512, top_k=200),
    "16 heads, two caches": Work(
        "sparse_mla", 3, 1, 640, 16, key_dim=512, cache="e8m0", top_k=200, window=128
    ),
    "20,000 keys": Work("index_top_k", 1, 2, 20000, 64, 1, 128, 0, "e4m3", 2048),
    "prefill": Work("index_top_k", 2, 30, 200, 32, 1, 128, 0, "e4m3", 64),
}


@dataclasses.dataclass(frozen=True)
class Result:
    operation: str
    kernel: str
    case: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.passed, self.error / self.tolerance if self.tolerance else self.error


def run(device: torch.device) -> bool:
    """Prints the worst case of each kernel, and every case that fails. True if none does."""
    by_kernel: dict[tuple[str, str], list[Result]] = {}
    for dtype in _DTYPES:
        for checks in (
            _route,
            _moe,
            _linear,
            _rms_norm,
            _attention,
            _rope_attention,
            _merge,
            _cache_write,
            _rope_write_mla,
        ):
            for result in checks(device, dtype):
                named = dataclasses.replace(result, case=f"{result.case}, {dtype_name(dtype)}")
                by_kernel.setdefault((result.operation, result.kernel), []).append(named)

    table = Table("operation", "kernel", "cases", "worst case", "error", "limit", "", box=box.SIMPLE)
    for results in by_kernel.values():
        failures = [each for each in results if not each.passed]
        for each in failures or [max(results, key=lambda result: result.severity)]:
            figures = (f"{figure:.1e}" for figure in (each.error, each.tolerance))
            verdict = "ok" if each.passed else "[red]FAILED"
            table.add_row(each.operation, each.kernel, str(len(results)), each.case, *figures, verdict)
    passes = [each.passed for results in by_kernel.values() for each in results]
    console = Console(highlight=False)
    console.print(_header(device), markup=False, soft_wrap=True)
    console.print(table)
    console.print(f"{sum(passes)} of {len(passes)} cases are within tolerance.")
    return all(passes)


def _header(device: torch.device) -> str:
    versions = f"Turnout {turnout.__version__}, PyTorch {torch.__version__}"
    if device.type == "cpu":
        return f"{versions}, on the CPU"
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return f"{versions}, on {card.name} ({architecture})"


def _applicable(kernels: list[str], plan: Callable[..., turnout.Plan]) -> list[str]:
    return [kernel for kernel in kernels if refusal(plan, kernel) is None]


def _normal(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).to(device, dtype)


def _route(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    for name in ("qwen3-30b", "deepseek-v3-tp8"):
        shape = SHAPES[name]
        logits = _normal(device, dtype, 70, shape.experts)
        ids, gates = turnout.route(logits, shape.top_k, **shape.routing)
        expected_ids, expected = _reference.route(logits, shape.top_k, **shape.routing)
        error = _reference.row_error(gates, expected.double()) if ids.cpu().equal(expected_ids) else math.inf
        yield Result("route", "", f"{shape.experts} experts", error, _GATE_TOLERANCE)


def _layers(device: torch.device, dtype: torch.dtype) -> dict[str, turnout.Experts]:
    layers = {name: shape.layer(name, device, dtype).experts for name, shape in _SHAPES.items()}
    dense = layers["dense"].gate_up.values, layers["dense"].down.values
    for name, view in _DENSE_VIEWS.items():
        layers[name] = turnout.Experts(
            turnout.Weight.dense(view(dense[0])), turnout.Weight.dense(view(dense[1]))
        )
    return layers


def _moe(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    for name, experts in _layers(device, dtype).items():
        for tokens, is_invariant in ((3, False), (70, False), (2, True)):
            x, logits = (_normal(device, dtype, tokens, size) for size in (experts.hidden, experts.count))
            expected = _reference.moe(x, experts, *_reference.route(logits, 2))
            plan = functools.partial(
                turnout.explain, experts, tokens, 2, dtype=dtype, batch_invariant=is_invariant
            )
            case = f"{name}, T={tokens}" + ", invariant" * is_invariant
            for kernel in _applicable(_devices.kernel_names(device), plan):
                out = turnout.moe_from_logits(
                    x, experts, logits, 2, out=poison(x.clone()), batch_invariant=is_invariant, kernel=kernel
                )
                error = _reference.row_error(out, expected)
                yield Result("moe", kernel, case, error, _reference.tolerance(experts, dtype))


def _normed(values: Tensor, weights: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(values.double(), weights.shape, weights.double(), _EPSILON)


def _linear(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    rows, columns = 200, 1184
    weights = {format: random_matrix(format, rows, columns, dtype, device) for format in FORMATS}
    weights |= {
        name: turnout.Weight.dense(view(weights["dense"].values)) for name, view in _DENSE_VIEWS.items()
    }
    norm, bias = _normal(device, dtype, columns), _normal(device, dtype, rows)
    x, both = _normal(device, dtype, 3, columns), _normal(device, dtype, 35, 2 * columns)
    gate, up = both.double().chunk(2, 1)
    steps: dict[str, tuple[Tensor, dict[str, Any], Tensor]] = {
        "norm, T=3": (x, {"norm": norm, "epsilon": _EPSILON}, _normed(x, norm)),
        "silu, T=35": (both, {"activation": "silu"}, gate * gate.sigmoid() * up),
    }
    kernels = _native.linear_kernel_names(CPU if device.type == "cpu" else H100)
    tolerance = _reference.linear_tolerance(dtype, rows, columns)
    for (name, weight), (step, (given, options, inputs)) in itertools.product(weights.items(), steps.items()):
        expected = _reference.product(inputs, weight.to("cpu").dequantize()[0].to(device)) + bias
        plan = functools.partial(turnout.explain_linear, given, weight, **options)
        for kernel in _applicable(kernels, plan):
            out = poison(expected.to(dtype))
            turnout.linear(given, weight, bias=bias, out=out, kernel=kernel, **options)
            yield Result("linear", kernel, f"{name}, {step}", _reference.row_error(out, expected), tolerance)


def _rms_norm(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    (x, residual), weights = _normal(device, dtype, 2, 5, 2888), _normal(device, dtype, 2888)
    out = turnout.rms_norm(x, weights, epsilon=_EPSILON, residual=residual, out=poison(x.clone()))
    error = _reference.row_error(out, _normed(x.double() + residual.double(), weights))
    yield Result("rms_norm", "", "2888 columns", error, _ROUNDING[dtype])


def _attention(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    for name, work in _WORKS.items():
        if work.cache == "e8m0" and dtype != torch.bfloat16:
            continue
        call = work.random_call(device, dtype, seed=0)
        for kernel in _applicable(work.kernel_names(device), functools.partial(work.plan, call)):
            out = work.function(**call, out=poison(work.new_output(call)), kernel=kernel)
            yield Result(work.operation, kernel, name, work.error(call, out), work.tolerance(dtype))


def _rotation(heads: Tensor) -> tuple[Tensor, Tensor]:
    """A row of `cos_sin` for each token, and what it makes of `heads`, in float64."""
    angles = _normal(heads.device, torch.float32, len(heads), heads.shape[2] // 2)
    cos, sin, (first, second) = angles.cos()[:, None], angles.sin()[:, None], heads.double().chunk(2, 2)
    return torch.cat((cos, sin), 2)[:, 0], torch.cat(
        (first * cos - second * sin, second * cos + first * sin), 2
    )


def _rope_attention(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    for dim in (64, 128):
        work = Work("attention", 2, 3, 40, 8, 2, dim, dim)
        call = work.random_call(device, dtype, seed=0)
        (k, v), norm = _normal(device, dtype, 2, 6, 2, dim), _normal(device, dtype, dim)
        slots = (call["block_table"] * PAGE_SIZE + torch.arange(37, 40, device=device)).flatten()
        cos_sin, q = _rotation(call["q"])
        after = call | {"q": q.to(dtype)}
        for name, rows in (("k_cache", _rotation(_normed(k, norm))[1]), ("v_cache", v)):
            after[name] = call[name].flatten(0, 1).index_copy(0, slots, rows.to(dtype)).view_as(call[name])
        call |= {"k": k, "v": v, "slots": slots, "cos_sin": cos_sin, "k_norm": norm, "epsilon": _EPSILON}
        plan = functools.partial(turnout.explain_rope_attention, **call)
        for kernel in _applicable(work.kernel_names(device), plan):
            caches = {name: call[name].clone() for name in ("k_cache", "v_cache")}
            out = poison(work.new_output(call))
            turnout.rope_attention(**call | caches, out=out, kernel=kernel)
            stored = (_reference.row_error(caches[name], after[name].double()) for name in caches)
            error = max(work.error(after, out), *stored)
            yield Result("rope_attention", kernel, f"d {dim}", error, work.tolerance(dtype))


def _merge(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    values, lses = _normal(device, dtype, 2, 5, 3, 72), _normal(device, torch.float32, 2, 5, 3)
    out, lse = turnout.merge_attention((values[0], lses[0]), (values[1], lses[1]))
    expected = (values.double() * lses.double().softmax(0)[..., None]).sum(0)
    error = max(_reference.row_error(out, expected), _reference.row_error(lse, lses.double().logsumexp(0)))
    yield Result("merge_attention", "", "d 72", error, _ROUNDING[dtype])


def _cache_write(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    """The error is the fraction of bytes that differ from PyTorch's conversion."""
    rows = _normal(device, dtype, 2, 12, 2, 48)
    slots = torch.arange(11, -1, -1, device=device)
    for name, stored in (("plain", dtype), ("FP8", torch.float8_e4m3fn)):
        caches = torch.zeros(2, 3, 4, 2, 48, device=device).to(stored)
        turnout.write_kv_cache(rows[0], rows[1], caches[0], caches[1], slots)
        differing = caches.cpu().view(torch.uint8).flatten(1, 2) != rows.cpu().flip(1).to(stored).view(
            torch.uint8
        )
        yield Result("write_kv_cache", "", name, float(differing.double().mean()), 0.0)


def _rope_write_mla(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    latent, heads, norm = (_normal(device, dtype, *shape) for shape in ((6, 512), (6, 4, 64), (512,)))
    cos_sin, rotated = _rotation(heads)
    cache, slots = poison(latent.new_empty(2, 3, 576)), torch.arange(6, device=device)
    out = turnout.rope_write_mla(
        heads[:, 1:], latent, heads[:, 0], cache, slots, cos_sin, norm=norm, epsilon=_EPSILON
    )
    rows = torch.cat((_normed(latent, norm), rotated[:, 0]), 1)
    error = max(_reference.row_error(out, rotated[:, 1:]), _reference.row_error(cache.flatten(0, 1), rows))
    yield Result("rope_write_mla", "", "3 heads", error, _ROUNDING[dtype])
