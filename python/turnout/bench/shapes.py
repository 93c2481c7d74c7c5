"""The layers of served models by name, with random weights."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from turnout._weights.codes import E8M0_BIAS
from turnout._weights.experts import Experts
from turnout._weights.quantize import quantize
from turnout._weights.weight import Weight
from turnout.bench.workload import Layer

# E8M0 bytes, both ends included. The wide range is far beyond what fp16 or an FP8 tile can hold.
SCALE_BYTES = {"narrow": (118, 121), "wide": (64, 150)}
# Near the size of trained weights, and of random MXFP4 codes under narrow scales.
_WEIGHT_RMS = 0.02
# Maps +-16 to FP8's range, which holds the random activations of these layers.
_STATIC_INPUT_SCALE = 16 / 448


@dataclasses.dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: str = "dense"
    input_precision: str = "native"
    """One of "native", "fp8" and "fp8-static"."""
    gpt_oss: bool = False
    """Biases, interleaved rows and OpenAI's clamped SwiGLU, instead of plain SwiGLU."""
    routing: dict[str, Any] = dataclasses.field(default_factory=dict)
    selection_bias: bool = False
    global_experts: int | None = None
    """If given, the layer is an expert-parallel rank that holds the first `experts` of these."""
    int4_group: int = 128
    limit: float | None = None

    def but(self, format: str | None = None, input_precision: str | None = None) -> "Shape":
        return dataclasses.replace(
            self, format=format or self.format, input_precision=input_precision or self.input_precision
        )

    def layer(self, name: str, device: torch.device, dtype: torch.dtype, scales: str = "narrow") -> Layer:
        """On meta it has the tensors' shapes and no values."""
        draw = _Draw(device)
        gate_up, down = (
            _random_weight(self.format, (self.experts, rows, columns), dtype, scales, self.int4_group, draw)
            for rows, columns in ((2 * self.intermediate, self.hidden), (self.hidden, self.intermediate))
        )
        options: dict[str, Any] = {"input_precision": self.input_precision.removesuffix("-static")}
        options["limit"] = self.limit
        if self.input_precision == "fp8-static":
            options["input_scales"] = (torch.full((1,), _STATIC_INPUT_SCALE, device=device),) * 2
        if self.gpt_oss:
            options |= {"activation": "swiglu_oai", "gate_layout": "interleaved"}
            for bias, weight in (("gate_up_bias", gate_up), ("down_bias", down)):
                options[bias] = draw.normal(weight.shape[:2], dtype, 0.1)
        total = self.global_experts or self.experts
        if total > self.experts:
            ids = torch.arange(total, dtype=torch.int32, device=device)
            options["expert_map"] = ids.where(ids < self.experts, -1)
        # A bias of zeros costs what any other does, and leaves the routing as the logits have it.
        selection = {"bias": torch.zeros(total, device=device)} if self.selection_bias else {}
        experts = Experts(gate_up, down, **options)
        details = {"mxfp4": f", {scales} scales", "mxfp8": ", MXFP8"}
        details |= {"int4-zeros": ", zero points", "int4-g32": ", groups of 32"}
        return Layer(
            name,
            "random" + details.get(self.format, ""),
            experts,
            self.top_k,
            self.routing | selection,
        )


_DEEPSEEK_ROUTING = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5, "epsilon": 1e-20}
_ONE_GROUP_ROUTING = _DEEPSEEK_ROUTING | {"groups": 1, "top_groups": 1}

# A name ending in -tp8 is the widest of eight tensor-parallel ranks, and one in -ep8 an expert-parallel one.
SHAPES = {
    "gpt-oss-120b": Shape(128, 4, 2880, 2880, "mxfp4", gpt_oss=True),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, "mxfp4", gpt_oss=True),
    "gpt-oss-120b-tp8": Shape(128, 4, 2880, 384, "mxfp4", gpt_oss=True),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3.5-35b": Shape(256, 8, 2048, 512),
    "deepseek-v4-flash": Shape(
        256,
        6,
        4096,
        2048,
        "mxfp4",
        routing={"score": "sqrt_softplus", "scale": 1.5, "epsilon": 1e-20},
        selection_bias=True,
        limit=10,
    ),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256, "fp8", "fp8", routing=_DEEPSEEK_ROUTING, selection_bias=True),
    # An expert-parallel rank's GEMMs after the exchange, when each of eight ranks has this batch.
    "deepseek-v3-32e": Shape(
        32, 8, 7168, 2048, "fp8", "fp8", routing=_ONE_GROUP_ROUTING, selection_bias=True
    ),
    "glm-5-tp8": Shape(256, 8, 6144, 256, "fp8", "fp8", routing=_ONE_GROUP_ROUTING, selection_bias=True),
    "kimi-k2-ep8": Shape(
        48,
        8,
        7168,
        2048,
        "int4",
        routing=_ONE_GROUP_ROUTING | {"scale": 2.827},
        selection_bias=True,
        global_experts=384,
        int4_group=32,
    ),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "olmoe-1b-7b": Shape(64, 8, 2048, 1024, routing={"normalize": False}),
    "granite-1b": Shape(32, 8, 1024, 512),
}


class _Draw:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, rms: float) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(std=rms, generator=self._generator)

    def around(self, size: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(
            size / 2, size * 3 / 2, generator=self._generator
        )

    def integers(self, low: int, end: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randint(low, end, shape, dtype=dtype, device=self.device, generator=self._generator)


def random_matrix(format: str, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Weight:
    return _random_weight(format, (1, rows, columns), dtype, "narrow", Shape.int4_group, _Draw(device))


def _random_weight(
    format: str, shape: tuple[int, int, int], dtype: torch.dtype, scales: str, group: int, draw: _Draw
) -> Weight:
    """Drawn in the format's own codes, which is far quicker than quantising. Any other is quantised."""
    experts, rows, columns = shape
    if format == "dense":
        return Weight.dense(draw.normal(shape, dtype, _WEIGHT_RMS))
    if format in ("fp8", "mxfp8"):
        values = torch.empty(shape, dtype=torch.float8_e4m3fn, device=draw.device)
        for matrix in values:
            matrix.copy_(draw.normal(shape[1:], torch.float32, 64).clamp_(-448, 448))
        if format == "mxfp8":
            middle = E8M0_BIAS + round(math.log2(_WEIGHT_RMS / 64))
            exponents = draw.integers(middle - 1, middle + 2, (experts, rows, columns // 32), torch.uint8)
            return Weight.fp8(values, exponents.view(torch.float8_e8m0fnu), (1, 32))
        grid = math.ceil(rows / 128), math.ceil(columns / 128)
        return Weight.fp8(values, draw.around(_WEIGHT_RMS / 64, experts, *grid))
    words = draw.integers(-(2**63), 2**63 - 1, (experts, rows, columns // 16), torch.int64)
    if format in ("int4", "int4-zeros", "int4-g32"):
        groups = experts, rows, columns // math.gcd(columns, 32 if format == "int4-g32" else group)
        group_scales = draw.around(_WEIGHT_RMS / 4.6, *groups).to(dtype)
        zeros = draw.integers(5, 11, groups, torch.uint8) if format == "int4-zeros" else None
        return Weight.int4(words.view(torch.int32), group_scales, zeros)
    if format == "nvfp4":
        block_scales = draw.around(128, experts, rows, columns // 16).to(torch.float8_e4m3fn)
        return Weight.nvfp4(
            words.view(torch.uint8), block_scales, draw.around(_WEIGHT_RMS / 2.9 / 128, experts)
        )
    if format == "mxfp4":
        low, high = SCALE_BYTES[scales]
        scale_bytes = draw.integers(low, high + 1, (experts, rows, columns // 32), torch.uint8)
        return Weight.mxfp4(words.view(torch.uint8), scale_bytes)
    return quantize(draw.normal(shape, dtype, _WEIGHT_RMS), format)
