"""How a matrix is stored, as data: the tensors of each weight format, in each library's convention."""

import dataclasses

from turnout._weights.formats import Format
from turnout.checkpoint.packings import AWQ_ORDER, Packing

FLOATS = ("BF16", "F16", "F32")
VALUE_SUFFIXES = ("weight", "weight_packed", "blocks", "qweight")
SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv", "scales")
"""A module with one of these tensors is quantised."""
KV_SCALES = r"\.(k|v|q|kv|prob|prob_output)_scale$"
"""The names of the scales of a quantised KV cache and of attention's other inputs."""
WHOLE = 0
"""A block's extent, where one scale serves all of the rows or all of the columns."""


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Tensors are named by their suffixes, and dtypes as safetensors spells them."""

    format: Format
    """That of the Weight. Integers that no kernel reads are dequantised, and so are "dense" with scales."""
    values: str = "weight"
    value_dtypes: tuple[str, ...] = FLOATS
    packing: int = 1
    """Columns in one element of the Weight's values."""
    scales: str | None = None
    scale_dtypes: tuple[str, ...] = FLOATS
    block: tuple[int, int] = (1, 1)
    global_scale: str | None = None
    global_scale_divides: bool = False
    input_scale: str | None = None
    """The static scale of FP8 inputs."""
    unused: tuple[str, ...] = ()
    """Tensors that may be present, and that native inputs have no use for."""
    inputs: str | None = None
    """What the checkpoint quantises this matrix's inputs to."""
    integers: Packing | None = None
    """How the values are stored, if they are integers."""
    scales_transposed: bool = False
    zeros: str | None = None
    zero_packing: Packing = dataclasses.field(default_factory=Packing)
    symmetric: bool = True
    """Any stored zero points are the middle code, so the Weight holds none."""
    group_index: str | None = None
    """Each column's group. It may be absent, and must not reorder the columns."""
    column_scale: str | None = None
    """A factor for each input, which may be absent."""
    keeps_orientation: bool = False
    """Values and scales are [K, N] in a layout whose unquantised matrices are."""
    groups_outputs: bool = False
    """In such a layout, the [K, N] matrix was quantised as if N were its inputs."""

    @property
    def is_widened(self) -> bool:
        return self.format == "dense" and self.scales is not None

    def suffixes(self) -> set[str]:
        optional = (self.zeros, self.group_index, self.column_scale, *self.unused)
        named = (self.values, self.scales, self.global_scale, self.input_scale, *optional)
        return {suffix for suffix in named if suffix is not None}


DENSE = Encoding("dense", keeps_orientation=True)

_E8M0 = ("U8", "F8_E8M0")
MXFP4 = Encoding("mxfp4", "weight", ("U8",), 2, "weight_scale", _E8M0, (1, 32))
OPENAI_MXFP4 = dataclasses.replace(MXFP4, values="blocks", scales="scales")
COMPRESSED_MXFP4 = dataclasses.replace(MXFP4, values="weight_packed")

FP8 = Encoding("fp8", "weight", ("F8_E4M3",), 1, "weight_scale", FLOATS + _E8M0, (WHOLE, WHOLE))
# Despite its name, this scale multiplies.
DEEPSEEK_FP8 = dataclasses.replace(FP8, scales="weight_scale_inv", block=(128, 128))
MXFP8 = dataclasses.replace(FP8, scale_dtypes=_E8M0, block=(1, 32))
# What `expert_dtype: fp4` means under an FP8 config.
DEEPSEEK_MXFP4 = dataclasses.replace(MXFP4, value_dtypes=("I8", "U8"), scales="weight_scale_inv")
SHORT_SCALE = "scale"
"""DeepSeek-V4's name for `weight_scale_inv`. Some norms and routers have a tensor of that name too."""

MODELOPT_NVFP4 = Encoding(
    "nvfp4", "weight", ("U8",), 2, "weight_scale", ("F8_E4M3",), (1, 16), "weight_scale_2"
)
COMPRESSED_NVFP4 = dataclasses.replace(
    MODELOPT_NVFP4, values="weight_packed", global_scale="weight_global_scale", global_scale_divides=True
)

SIGNED_BYTES = Packing(8, "I8", signed=True)


def integers(packing: Packing, block: tuple[int, int], values: str = "weight") -> Encoding:
    """Symmetric ones, with a `weight_scale`."""
    format: Format = "int4" if packing.bits == 4 else "dense"
    columns = 8 if format == "int4" else 1
    return Encoding(format, values, (packing.dtype,), columns, "weight_scale", block=block, integers=packing)


def gptq(bits: int, group: int, symmetric: bool, first_version: bool) -> Encoding:
    return dataclasses.replace(
        integers(Packing(bits, transposed=True), (1, group), "qweight"),
        scales="scales",
        scales_transposed=True,
        zeros="qzeros",
        zero_packing=Packing(bits, along_rows=True, transposed=True, less_one=first_version),
        symmetric=symmetric,
        group_index="g_idx",
        # AutoGPTQ gives every matrix a bias, of zeros where the model has none.
        unused=("bias",),
    )


def awq(group: int, symmetric: bool) -> Encoding:
    packing = Packing(along_rows=True, transposed=True, order=AWQ_ORDER)
    return dataclasses.replace(gptq(4, group, symmetric, False), integers=packing, zero_packing=packing)
