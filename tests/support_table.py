"""Writes docs/support.md by asking the kernel table about each kind of problem. It needs no GPU."""

import dataclasses
import functools
import itertools
from pathlib import Path

import torch

from turnout import Experts, Weight, _explain, _native, quantize

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
KERNELS = _native.kernel_names(_explain.H100)
HIDDEN, INTERMEDIATE = 1024, 512


def _dense(shape, dtype):
    return Weight.dense(torch.empty(shape, dtype=dtype, device="meta"))


def _packed(format, block=None):
    def make(shape, dtype):
        values = torch.empty(shape, dtype=dtype, device="meta")
        return quantize(values, format, block=block(*shape[1:]) if block else None)

    return make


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
    "NVFP4": _packed("nvfp4"),
    "int4": _packed("int4"),
}


def _experts(make, dtype=torch.bfloat16, hidden=HIDDEN, gate_layout="separated", **options):
    rows = INTERMEDIATE * (1 if gate_layout == "none" else 2)
    gate_up, down = make((8, rows, hidden), dtype), make((8, hidden, INTERMEDIATE), dtype)
    return Experts(gate_up, down, gate_layout=gate_layout, **options)


def _refusal(kernel, experts, tokens=16, **options):
    try:
        _explain.explain_on_h100(experts, tokens, 2, kernel=kernel, **options)
    except ValueError as error:
        return str(error).split("does not apply: ")[1]
    return None


def _every_mix(make, **options):
    """(experts, the call's options) for each activation, gate layout, dtype and bias."""
    for layout, dtype in itertools.product(_native.GateLayout.__members__, (torch.bfloat16, torch.float16)):
        plain = _experts(make, dtype, gate_layout=layout, **options)
        biases = {
            name: torch.empty(weight.shape[:2], device="meta")
            for name, weight in (("gate_up_bias", plain.gate_up), ("down_bias", plain.down))
        }
        for activation, extra in itertools.product(_native.Activation.__members__, ({}, biases)):
            yield dataclasses.replace(plain, activation=activation, **extra), {"dtype": dtype}


def _cell(kernel, problems, reasons):
    refusals = [_refusal(kernel, experts, **options) for experts, options in problems]
    numbers = {reasons.setdefault(each, len(reasons) + 1) for each in refusals if each}
    verdict = "no" if all(refusals) else "in part" if numbers else "yes"
    return verdict + "".join(f" ({number})" for number in sorted(numbers))


def _table(heading, rows, reasons):
    lines = [[heading, *(f"`{kernel}`" for kernel in KERNELS)], ["---"] * (len(KERNELS) + 1)]
    lines += [
        [name, *(_cell(kernel, problems, reasons) for kernel in KERNELS)] for name, problems in rows.items()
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
        "8192 tokens": [(mxfp4, {"tokens": 8192})],
        "`gate_input=True`": [(mxfp4, {"gate_input": True})],
        "H or I not a multiple of 32": [(_experts(_dense, hidden=1000), {})],
        "`gate_up` and `down` in different formats": [
            (dataclasses.replace(mxfp4, down=_experts(_dense).down), {})
        ],
        "an FP8 shard cut inside a scale block": [
            (_experts(WEIGHTS["FP8, 128 x 128 scales"]).shard(tp=(1, 8)), {})
        ],
        "an empty rank": [(mxfp4.shard(ep=(8, 9)), {})],
    }
    tables = [
        _table(*parts, reasons) for parts in (("Weights", native), ("Weights", fp8), ("Problem", others))
    ]
    notes = "\n".join(f"{number}. {reason}" for reason, number in reasons.items())
    cpu = ", ".join(f"`{name}`" for name in _native.kernel_names(_explain.CPU))
    return f"""# Which kernel runs what

Every valid problem runs on both back ends. This page says which GPU kernels take it on an H100. A plan
picks the first that applies and suits the batch size; `explain` says which, and `kernel=` forces one. A
"yes" beside a weight format holds for every activation, gate layout and bias, in bf16 and fp16.

The CPU's kernels are {cpu}. Each takes every problem, and a plan picks the first
whose instructions the processor has.

`python tests/support_table.py` writes this page from the kernel table, and a test keeps it current.

## Native inputs

{tables[0]}

## FP8 inputs

{tables[1]}

## Other cases

{tables[2]}

## Why a kernel refuses

{notes}
"""


if __name__ == "__main__":
    PAGE.write_text(page())
