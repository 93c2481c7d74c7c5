"""Which of a model's quantised linear layers stay packed."""

from typing import Any

from torch import nn

from turnout._layers.linear import PackedLinear
from turnout.checkpoint.matrices import Matrix, Reader

# Latent attention multiplies by the first one's transpose, and an indexer reads the second's dtype.
_READ_AS_TENSORS = ("kv_b_proj", "weights_proj")


def can_pack(model: Any, name: str, matrix: Matrix, reader: Reader) -> bool:
    is_plain = type(model.get_submodule(name)) is nn.Linear and not name.endswith(_READ_AS_TENSORS)
    return is_plain and reader.can_pack(matrix)


def pack(model: Any, name: str, matrix: Matrix, reader: Reader) -> None:
    """Replaces the layer, and keeps its bias."""
    bias = model.get_submodule(name).bias
    model.set_submodule(name, PackedLinear(reader.packed(matrix), bias, reader.dtype or reader.model_dtype))


def summary(packed: int, dequantized: int) -> list[str]:
    lines = [f"{packed} quantised linear layers outside the experts stay packed."] if packed else []
    return lines + ([f"{dequantized} other quantised matrices are dequantised."] if dequantized else [])
