"""Writes docs/reference/support.md by asking the kernel table about each kind of problem. It needs no GPU."""

import dataclasses
import functools
import itertools
from pathlib import Path

import torch

from turnout import Experts, Weight, _native, quantize
from turnout._ops.moe import explain_on_h100
from turnout._ops.plan import CPU, H100

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "support.md"
KERNELS = _native.kernel_names(H100)
HIDDEN, INTERMEDIATE = 1024, 512
HALVES, E4M3, FNUZ = (torch.bfloat16, torch.float16), torch.float8_e4m3fn, torch.float8_e4m3fnuz
PAGE_SIZES = (1, 16, 24, 64)


def _dense(shape, dtype):
    return Weight.dense(torch.empty(shape, dtype=dtype, device="meta"))


def _packed(format, block=None):
    def make(shape, dtype):
        values = torch.empty(shape, dtype=dtype, device="meta")
        return quantize(values, format, block=block(*shape[1:]) if block else None)

    return make


def _with_zero_points(shape, dtype):
    weight = _packed("int4")(shape, dtype)
    return Weight.int4(weight.values, weight.scales, weight.scales.to(torch.uint8))


def _fnuz(shape, dtype):
    weight = _packed("fp8")(shape, dtype)
    return Weight.fp8(weight.values.view(FNUZ), weight.scales)


WEIGHTS = {
    "dense, in x's dtype": _dense,
    "dense, fp32": lambda shape, _: _dense(shape, torch.float32),
    "dense, a transposed view": lambda shape, dtype: Weight.dense(
        _dense((shape[0], *shape[:0:-1]), dtype).values.mT
    ),
    "MXFP4": _packed("mxfp4"),
    "FP8, 128 x 128 scales": _packed("fp8"),
    "FP8, a scale per row": _packed("fp8", lambda _, columns: (1, columns)),
    "FP8, a scale per matrix": _packed("fp8", lambda rows, columns: (rows, columns)),
    "MXFP8": _packed("fp8", lambda *_: (1, 32)),
    "FP8 in e4m3fnuz": _fnuz,
    "NVFP4": _packed("nvfp4"),
    "int4": _packed("int4"),
    "int4 with zero points": _with_zero_points,
}


def _experts(make, dtype=torch.bfloat16, hidden=HIDDEN, gate_layout="separated", **options):
    rows = INTERMEDIATE * (1 if gate_layout == "none" else 2)
    gate_up, down = make((8, rows, hidden), dtype), make((8, hidden, INTERMEDIATE), dtype)
    return Experts(gate_up, down, gate_layout=gate_layout, **options)


def _moe(experts, tokens=16, **options):
    """A problem, as a function that explains it on the kernel that it is given."""
    explain = functools.partial(explain_on_h100, experts, tokens, 2, **options)
    return lambda kernel: explain(kernel=kernel, batch_invariant=kernel == "serial")


def _linear(make, columns=HIDDEN):
    def explain(dtype, tokens, step, kernel):
        x = torch.empty(tokens, columns * (2 if step == "silu" else 1), dtype=dtype)
        weight = make((1, INTERMEDIATE, columns), dtype)._map(
            lambda held: torch.empty_like(held, device="cpu")
        )
        steps = (
            None,
            x[0] if step == "norm" else None,
            1e-6,
            None,
            None,
            None,
            None,
            step if step == "silu" else None,
        )
        return _native.explain_linear(H100, x, weight._bound_handle(), *steps, False, False, False, kernel)

    return [
        functools.partial(explain, *mix)
        for mix in zip(HALVES * 2, (1, 4, 17, 300), ("norm", "silu", None, "norm"), strict=True)
    ]


def _linear_rows():
    return {name: _linear(make) for name, make in WEIGHTS.items()} | {
        "dense, K not a multiple of 32": _linear(_dense, 1000),
        "NVFP4, K not a multiple of 32": _linear(WEIGHTS["NVFP4"], 1008),
    }


def _batch():
    return [torch.zeros(shape, dtype=torch.int32) for shape in ((1, 4), 2, 1)]


def _cache(dtype, format, *shape):
    if format == "e8m0":
        return torch.empty(shape[0], 2 * shape[1], 584, dtype=torch.uint8)
    if format == "grouped":
        return torch.empty(*shape[:2], 528 + 2 * (shape[2] - 512), dtype=torch.uint8)
    return torch.empty(shape, dtype={"e4m3": E4M3, "e4m3fnuz": FNUZ}.get(format, dtype))


def _attention(key_dim, value_dim, formats=("plain", "e4m3")):
    def explain(dtype, format, page_size, window, softcap, kernel):
        q = torch.empty(2, 24, key_dim, dtype=dtype)
        caches = (_cache(dtype, format, 4, page_size, 8, dim) for dim in (key_dim, value_dim))
        options = 1.0, window, torch.empty(24), softcap, None, None, None, True, False, kernel
        return _native.explain_attention(H100, q, *caches, *_batch(), *options)

    mixes = itertools.product(HALVES, formats, PAGE_SIZES, (None, 128), (None, 30.0))
    return [functools.partial(explain, *mix) for mix in mixes]


def _mla(latents, ropes, formats=("plain", "e4m3"), dtypes=HALVES, kinds=("dense", "sparse")):
    def explain(latent, rope, format, dtype, page_size, heads, kind, kernel):
        q, cache = (
            torch.empty(1, heads, latent + rope, dtype=dtype),
            _cache(dtype, format, 4, page_size, latent + rope),
        )
        options = 1.0, latent, torch.empty(heads), None
        indices, _, lengths = _batch()
        if kind != "dense":
            extra = (cache, indices, lengths) if kind == "two caches" else (None, None, None)
            return _native.explain_sparse_mla(
                H100, q, cache, indices, *options, None, lengths, *extra, False, kernel
            )
        return _native.explain_mla(H100, q, cache, *_batch(), *options, None, None, False, kernel)

    mixes = itertools.product(latents, ropes, formats, dtypes, PAGE_SIZES, (4, 20, 128), kinds)
    return [functools.partial(explain, *mix) for mix in mixes]


def _indexer(head_counts, dims, fp8=E4M3):
    def explain(heads, dim, dtypes, page_size, kernel):
        q, cache = (
            torch.empty(1, heads, dim, dtype=dtypes[0]),
            torch.empty(4, page_size, dim, dtype=dtypes[1]),
        )
        scales = torch.empty(4, page_size) if cache.dtype == fp8 else None
        return _native.explain_index_top_k(
            H100, q, torch.empty(1, heads), cache, *_batch(), 2048, scales, False, 1, kernel
        )

    dtypes = [(q, fp8) for q in (fp8, *HALVES)] + [(half, half) for half in HALVES if fp8 == E4M3]
    return [
        functools.partial(explain, *mix) for mix in itertools.product(head_counts, dims, dtypes, PAGE_SIZES)
    ]


def _attention_rows():
    sizes = ((64, 64), (128, 128), (192, 128), (256, 256), (80, 80), (512, 512))
    return {
        f"`attention`, keys of {key} and values of {value}": _attention(key, value) for key, value in sizes
    } | {
        "`attention`, a cache in e4m3fnuz": _attention(128, 128, ("e4m3fnuz",)),
        "MLA, latent 512 or 256, rope 64 or 0": _mla((512, 256), (64, 0)),
        "MLA, a cache with group scales, bf16": _mla((512,), (64, 0), ("grouped",), (torch.bfloat16,)),
        "MLA, a cache with group scales, fp16": _mla((512,), (64, 0), ("grouped",), (torch.float16,)),
        "MLA, a cache in e4m3fnuz": _mla((512,), (64,), ("e4m3fnuz",)),
        "MLA, latent 128": _mla((128,), (64,)),
        "MLA, rope 128": _mla((256,), (128,)),
        "DeepSeek-V4: `sparse_mla` in bf16, over one or two caches of 584 bytes or of 512 bf16": _mla(
            (512,), (0,), ("e8m0", "plain"), (torch.bfloat16,), ("sparse", "two caches")
        ),
        "Other calls with rows of 584 bytes, or with two caches": _mla(
            (512,), (0,), ("e8m0",), kinds=("dense",)
        )
        + _mla((512,), (0,), ("e8m0",), (torch.float16,), ("sparse",))
        + _mla((512,), (64,), kinds=("two caches",)),
    }


def _indexer_rows():
    return {
        "32 or 64 heads of 128": _indexer((32, 64), (128,)),
        "16 heads": _indexer((16,), (128,)),
        "heads of 256": _indexer((64,), (256,)),
        "keys in e4m3fnuz": _indexer((32, 64), (128,), FNUZ),
    }


def _refusal(explain):
    try:
        explain()
    except _native.KernelRefused as refused:
        return f"{refused.reason}."
    return None


def _every_mix(make, **options):
    """A problem for each activation, gate layout, dtype and bias."""
    for layout, dtype in itertools.product(_native.GateLayout.__members__, (torch.bfloat16, torch.float16)):
        plain = _experts(make, dtype, gate_layout=layout, **options)
        biases = {
            name: torch.empty(weight.shape[:2], device="meta")
            for name, weight in (("gate_up_bias", plain.gate_up), ("down_bias", plain.down))
        }
        for activation, extra in itertools.product(_native.Activation.__members__, ({}, biases)):
            yield _moe(dataclasses.replace(plain, activation=activation, **extra), dtype=dtype)


def _cell(kernel, problems, reasons):
    refusals = [_refusal(functools.partial(problem, kernel=kernel)) for problem in problems]
    numbers = {reasons.setdefault(each, len(reasons) + 1) for each in refusals if each}
    verdict = "no" if all(refusals) else "in part" if numbers else "yes"
    return verdict + "".join(f" ({number})" for number in sorted(numbers))


def _table(heading, rows, reasons, kernels=KERNELS):
    lines = [[heading, *(f"`{kernel}`" for kernel in kernels)], ["---"] * (len(kernels) + 1)]
    lines += [
        [name, *(_cell(kernel, problems, reasons) for kernel in kernels)] for name, problems in rows.items()
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page():
    reasons = {}
    mxfp4 = _experts(WEIGHTS["MXFP4"])
    static = functools.partial(
        _every_mix, input_precision="fp8", input_scales=(torch.empty(1, device="meta"),) * 2
    )
    native = {name: list(_every_mix(make)) for name, make in WEIGHTS.items()}
    fp8 = {name: list(_every_mix(make, input_precision="fp8")) for name, make in WEIGHTS.items()}
    fp8 |= {
        f"{name}; static input scales": list(static(WEIGHTS[name]))
        for name in ("MXFP4", "FP8, a scale per matrix")
    }
    others = {
        "8192 tokens": [_moe(mxfp4, tokens=8192)],
        "`gate_input=True`": [_moe(mxfp4, gate_input=True)],
        "H or I not a multiple of 32": [_moe(_experts(_dense, hidden=1000))],
        "`gate_up` and `down` in different formats": [
            _moe(dataclasses.replace(mxfp4, down=_experts(_dense).down))
        ],
        "an FP8 shard that starts inside a scale block": [
            _moe(_experts(WEIGHTS["FP8, 128 x 128 scales"]).shard(tp=(1, 8)))
        ],
        "an empty rank": [_moe(mxfp4.shard(ep=(8, 9)))],
    }
    tables = [
        _table(*parts, reasons) for parts in (("Weights", native), ("Weights", fp8), ("Problem", others))
    ]
    tables.append(_table("Problem", _attention_rows(), reasons, _native.attention_kernel_names(H100)))
    tables.append(_table("Problem", _indexer_rows(), reasons, _native.indexer_kernel_names(H100)))
    tables.append(_table("Weights", _linear_rows(), reasons, _native.linear_kernel_names(H100)))
    notes = "\n".join(f"{number}. {reason}" for reason, number in reasons.items())
    cpu = ", ".join(f"`{name}`" for name in _native.kernel_names(CPU))
    return f"""# Kernel support

Every valid problem runs on both the GPU and the CPU. This page says which of an H100's kernels can take each
kind of problem. Turnout picks the first one that applies and suits the batch size. `explain` reports that
choice, and `kernel=` forces another. A number in brackets refers to [a reason](#why-a-kernel-refuses).

[Other cards](targets.md) run `portable`. The [CPU's kernels](../guide/cpu.md#kernels) are {cpu},
of which the first two take only bf16, and the others every problem.
`input_precision="int8"` works with every format on the CPU; a GPU refuses it.

`python tests/support_table.py` writes this page by asking the library, and a test keeps it current.

## MoE with 16-bit inputs

On Hopper, `decode` is for small batches and `prefill` for large ones. `serial` takes only
`batch_invariant=True`, for the smallest batches. A "yes" beside a weight format holds
for every activation, gate layout and bias, in bf16 and fp16.

{tables[0]}

## MoE with FP8 inputs

{tables[1]}

## Other MoE problems

{tables[2]}

## linear

On Hopper, `mma` is for up to 8 tokens, or 4 with a quantised weight. `wgmma` is for more, for over 4M
values of 4 bits, for transposed weights, and for `batch_invariant=True`.

A "yes" holds in bf16 and fp16, for any number of tokens and rows, and with a bias, a norm or an activation.
`rms_norm` has only one kernel.

{tables[5]}

## Attention

| Hopper's kernel | Chosen for |
| --- | --- |
| `short` | Up to 8 tokens of `attention` or `rope_attention`, where one launch is faster than two |
| `gather` | A prefill of DeepSeek-V4 with up to 16 heads, over rows in bf16 |
| `decode` | Others that average at most 16 query rows a request, counting tokens x heads of one KV head |
| `paged` | Other batches of `attention` |
| `mla` | Other batches of `mla` and `sparse_mla` |

`kernel="hopper"` means the best of those five. `rope_attention` has the kernels of `attention`. Cache
writes and `merge_attention` have only one kernel.

A "yes" holds in bf16 and fp16, over caches of that dtype and of e4m3, for any page size, and with sinks, a
window and a soft cap where the operation has them. For MLA, it holds dense and sparse, for any number of
heads. The rows of `attention` have 8 KV heads; `decode` also needs them to be adjacent in memory.

{tables[3]}

## The indexer

{tables[4]}

## Why a kernel refuses

{notes}
"""


if __name__ == "__main__":
    PAGE.write_text(page())
