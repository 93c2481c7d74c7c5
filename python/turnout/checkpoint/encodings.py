"""How a matrix is stored, as data: the tensors of each weight format, in each library's convention."""

import dataclasses

from turnout._weights.formats import Format

FLOATS = ("BF16", "F16", "F32")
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
    values: str = "weight"
    value_dtypes: tuple[str, ...] = FLOATS
    packing: int = 1
    """Columns in one stored element."""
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

    def suffixes(self) -> set[str]:
        named = (self.values, self.scales, self.global_scale, self.input_scale, *self.unused)
        return {suffix for suffix in named if suffix is not None}


DENSE = Encoding("dense")

_E8M0 = ("U8", "F8_E8M0")
MXFP4 = Encoding("mxfp4", "weight", ("U8",), 2, "weight_scale", _E8M0, (1, 32))
OPENAI_MXFP4 = dataclasses.replace(MXFP4, values="blocks", scales="scales")
COMPRESSED_MXFP4 = dataclasses.replace(MXFP4, values="weight_packed")

FP8 = Encoding("fp8", "weight", ("F8_E4M3",), 1, "weight_scale", FLOATS + _E8M0, (WHOLE, WHOLE))
# Despite its name, this scale multiplies.
DEEPSEEK_FP8 = dataclasses.replace(FP8, scales="weight_scale_inv", block=(128, 128))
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

COMPRESSED_INT4 = Encoding("int4", "weight_packed", ("I32",), 8, "weight_scale", unused=("weight_shape",))
