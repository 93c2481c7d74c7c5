"""How a layer's experts are stored, from the settings of a checkpoint that an engine has parsed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from turnout.checkpoint import encodings
from turnout.checkpoint.encodings import WHOLE
from turnout.checkpoint.packings import Packing


class UnsupportedError(Exception):
    """Why a layer stays on the engine's own kernels."""


@dataclasses.dataclass(frozen=True)
class Scheme:
    format: Literal["dense", "mxfp4", "nvfp4", "int4", "fp8"]
    # What one weight scale covers, in the words of the engines' loaders.
    scaling: Literal["block", "channel", "tensor"] = "block"
    block: tuple[int, int] = (1, 32)
    scale_name: str = "weight_scale"
    static_inputs: bool = False
    # False for FP8 weights whose checkpoint leaves the activations in 16 bits.
    quantizes_inputs: bool = True
    values_name: str = "weight"
    global_scale_name: str | None = None
    # Tensors that Turnout does not need, but that the engine wants a place for.
    unused: tuple[str, ...] = ()
    # An expert's scales by channel are [rows, 1], and not [rows].
    scales_are_columns: bool = False
    is_modelopt: bool = False
    # FP8 whose scales stay E8M0 bytes.
    is_mxfp8: bool = False
    # How the checkpoint has int4. The parameters are always as `Weight.int4` takes them.
    packing: Packing = dataclasses.field(default_factory=Packing)
    scales_transposed: bool = False
    zeros_name: str | None = None
    zero_packing: Packing = dataclasses.field(default_factory=Packing)
    # The checkpoint may have biases although the model has none.
    may_have_bias: bool = False


DENSE = Scheme("dense")
MXFP4 = Scheme("mxfp4")
# vLLM gives these 16-bit inputs on Hopper.
MXFP8 = Scheme("fp8", is_mxfp8=True, quantizes_inputs=False)
# This one divides, where ModelOpt's multiplies.
GLOBAL_DIVISOR = "weight_global_scale"
COMPRESSED_NVFP4 = Scheme(
    "nvfp4",
    block=(1, 16),
    values_name="weight_packed",
    global_scale_name=GLOBAL_DIVISOR,
    unused=("input_global_scale",),
)


def fp8(block: Sequence[int] | None, activation_scheme: str) -> Scheme:
    if block is None:
        return Scheme("fp8", "tensor", static_inputs=activation_scheme == "static")
    return Scheme("fp8", "block", (block[0], block[1]), "weight_scale_inv")


def _int4_group(bits: int, size: int | None) -> int:
    if bits != 4:
        raise UnsupportedError(f"its weights are {bits}-bit integers")
    if size is None or size == -1:
        return WHOLE
    if size % 32 != 0:
        raise UnsupportedError(f"its int4 weights are in groups of {size}")
    return size


def _transposed_int4(encoding: encodings.Encoding) -> Scheme:
    """GPTQ's or AWQ's."""
    assert encoding.integers is not None
    return Scheme(
        "int4",
        block=encoding.block,
        values_name="qweight",
        scale_name="scales",
        unused=("qzeros",) if encoding.symmetric else (),
        packing=encoding.integers,
        scales_transposed=True,
        zeros_name=None if encoding.symmetric else "qzeros",
        zero_packing=encoding.zero_packing,
    )


def gptq(settings: Mapping[str, Any]) -> Scheme:
    """`settings` has a layer's "bits", "group_size" and "sym"."""
    if not settings["sym"]:
        raise UnsupportedError("its GPTQ weights have zero points")
    return _transposed_int4(
        encodings.gptq(4, _int4_group(settings["bits"], settings["group_size"]), True, True)
    )


def awq(bits: int, group_size: int, zero_point: bool, version: object) -> Scheme:
    if (version := str(version or "gemm").lower()) != "gemm":
        raise UnsupportedError(f"its AWQ version is {version}")
    return _transposed_int4(encodings.awq(_int4_group(bits, group_size), not zero_point))


def _compressed_4_bit(spec: dict[str, Any]) -> Scheme:
    weights, format = spec["weights"], spec["format"]
    group = weights.group_size
    if weights.actorder in ("group", "dynamic"):
        raise UnsupportedError("its 4-bit weights are in activation order")
    if not weights.symmetric and weights.type != "int":
        raise UnsupportedError("its 4-bit floats have zero points")
    match weights.type, format, group:
        case "float", "nvfp4-pack-quantized", 16:
            return COMPRESSED_NVFP4
        case "float", "mxfp4-pack-quantized", 32:
            return Scheme("mxfp4", values_name="weight_packed")
        case "int", "pack-quantized", _ if weights.strategy in ("group", "channel"):
            return Scheme(
                "int4",
                block=(1, _int4_group(4, group)),
                values_name="weight_packed",
                unused=("weight_shape",),
                zeros_name=None if weights.symmetric else "weight_zero_point",
                zero_packing=Packing(along_rows=True),
            )
    raise UnsupportedError(f"its weights are 4-bit {weights.type}, {format}, in groups of {group}")


def compressed_tensors(spec: dict[str, Any]) -> Scheme:
    """`spec` has the "weights", "input_activations" and "format" of the experts' config group."""
    weights, inputs = spec["weights"], spec.get("input_activations")
    strategy = weights.strategy
    if weights.num_bits == 4:
        return _compressed_4_bit(spec)
    if (spec["format"], strategy, weights.group_size) == ("mxfp8-quantized", "group", 32):
        return MXFP8
    if (weights.type, weights.num_bits) != ("float", 8) or strategy not in ("block", "channel", "tensor"):
        raise UnsupportedError(f"its weights are {weights.num_bits}-bit {weights.type} by {strategy}")
    static = inputs is not None and not inputs.dynamic
    scheme = Scheme("fp8", static_inputs=static, quantizes_inputs=inputs is not None)
    if strategy == "block":
        return dataclasses.replace(scheme, block=tuple(weights.block_structure))
    if strategy == "channel":
        return dataclasses.replace(scheme, scaling="channel", scales_are_columns=True)
    return dataclasses.replace(scheme, scaling="tensor")
