"""Random problems, made directly in each format's codes."""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch

import oracle
from turnout import Experts, Weight

FORMATS = ("dense", "mxfp4", "fp8", "nvfp4", "int4", "int4_zeros")
VARIANTS = (
    "fp32",
    "other_half",
    "fp8_row",
    "fp8_tensor",
    "fp8_e8m0",
    "fp8_32x64",
    "fp8_mx",
    "fp8_fnuz",
    "int4_128",
    "int4_row",
)
VARIANTS += ("int4_128_zeros", "int4_row_zeros")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai", "relu2", "swiglu_step", "situ")
GATE_LAYOUTS = ("separated", "interleaved", "none")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Draw:
    """Seeded random tensors on one device."""

    def __init__(self, device, seed=0):
        self.options = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def normal(self, *shape):
        return torch.randn(shape, **self.options)

    def uniform(self, low, high, *shape):
        return torch.rand(shape, **self.options) * (high - low) + low

    def bytes(self, *shape, low=0, high=256):
        return torch.randint(low, high, shape, dtype=torch.uint8, **self.options)

    def e8m0(self, near, *shape):
        middle = 127 + round(math.log2(near))
        return self.bytes(*shape, low=middle - 1, high=middle + 2)

    def ids(self, tokens, experts, top_k):
        return self.uniform(0, 1, tokens, experts).topk(top_k).indices.int()


def random_weight(draw, format, shape, dtype=torch.bfloat16):
    """A weight that keeps inputs of unit size near unit size. No two neighbouring scales need agree."""
    experts, rows, columns = shape
    size = 1 / math.sqrt(columns)
    kind, _, variant = format.removesuffix("_zeros").removesuffix("_fnuz").partition("_")
    if kind == "mxfp4":
        blocks = draw.bytes(experts, rows, columns // 32, 16)
        return Weight.mxfp4(blocks, draw.e8m0(size / 4, experts, rows, columns // 32))
    if kind == "nvfp4":
        scales = draw.uniform(32, 224, experts, rows, columns // 16).to(torch.float8_e4m3fn)
        global_scale = draw.uniform(0.5, 1.5, experts) * size / 400
        return Weight.nvfp4(draw.bytes(experts, rows, columns // 2), scales, global_scale)
    if kind == "int4":
        group = {"": 32, "64": math.gcd(64, columns), "128": math.gcd(128, columns), "row": columns}[variant]
        scales = draw.uniform(0.5, 1.5, experts, rows, columns // group) * size / 5
        packed = draw.bytes(experts, rows, columns // 2).view(torch.int32)
        zeros = draw.bytes(*scales.shape, high=16) if format.endswith("_zeros") else None
        return Weight.int4(packed, scales if variant == "row" else scales.to(dtype), zeros)
    if kind == "fp8":
        blocks = {"row": (1, columns), "tensor": (rows, columns), "32x64": (32, 64), "mx": (1, 32)}
        block = blocks.get(variant, (128, 128))
        grid = (experts, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        if variant in ("e8m0", "mx"):
            scales = draw.e8m0(size / 64, *grid).view(torch.float8_e8m0fnu)
        else:
            scales = draw.uniform(0.5, 1.5, *grid) * size / 64
        fp8 = oracle.FNUZ if format.endswith("_fnuz") else oracle.E4M3
        largest = torch.finfo(fp8).max
        return Weight.fp8((draw.normal(*shape) * 64).clamp(-largest, largest).to(fp8), scales, block)
    other_half = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    stored = {"dense": dtype, "fp32": torch.float32, "other_half": other_half}[format]
    return Weight.dense((draw.normal(*shape) * size).to(stored))


class Problem(NamedTuple):
    """The positional arguments of `moe`."""

    x: torch.Tensor
    experts: Experts
    ids: torch.Tensor
    gates: torch.Tensor

    def rows(self, index):
        return Problem(self.x[index], self.experts, self.ids[index], self.gates[index])

    def with_experts(self, **changes):
        return self._replace(experts=dataclasses.replace(self.experts, **changes))


@dataclasses.dataclass(frozen=True)
class Case:
    format: str = "mxfp4"
    tokens: int = 19
    experts: int = 4
    top_k: int = 2
    hidden: int = 160
    intermediate: int = 192
    dtype: str = "bf16"
    activation: str = "silu"
    gate_layout: str = "separated"
    bias: bool = True
    limit: float | None = None
    input_precision: str = "native"
    down_format: str | None = None

    def __str__(self):
        changed = [
            field.name for field in dataclasses.fields(self)[1:] if getattr(self, field.name) != field.default
        ]
        return ",".join([self.format, *(f"{name}={getattr(self, name)}" for name in changed)])

    def build(self, device, seed=0):
        draw, dtype = Draw(device, seed), DTYPES[self.dtype]
        rows = self.intermediate * (1 if self.gate_layout == "none" else 2)
        experts = Experts(
            random_weight(draw, self.format, (self.experts, rows, self.hidden), dtype),
            random_weight(
                draw, self.down_format or self.format, (self.experts, self.hidden, self.intermediate), dtype
            ),
            activation=self.activation,
            gate_layout=self.gate_layout,
            limit=None if (self.activation, self.gate_layout) == ("situ", "none") else self.limit,
            gate_up_bias=(draw.normal(self.experts, rows) / 2).to(dtype) if self.bias else None,
            down_bias=(draw.normal(self.experts, self.hidden) / 4).to(dtype) if self.bias else None,
            input_precision=self.input_precision,
        )
        return Problem(
            draw.normal(self.tokens, self.hidden).to(dtype),
            experts,
            draw.ids(self.tokens, self.experts, self.top_k),
            draw.uniform(0.1, 1, self.tokens, self.top_k),
        )


@functools.lru_cache(maxsize=512)
def solved(case, device):
    """A problem and its answer, shared by every kernel: do not write to them."""
    problem = case.build(device)
    return problem, oracle.moe(*problem)
