"""Which tensors are plain, as a checkpoint has them, and which an installed AITER has shuffled.

The bytes do not tell, and views and parameters drop AITER's `is_shuffled`. So tensors are known by their
storage. A copy, or a stack of matrices, has a new storage and is known only by its size.
"""

import dataclasses
import sys
import weakref
from typing import Literal

import torch
from torch import Tensor, UntypedStorage

Kind = Literal["weight", "scale", "bias"]

# AITER pads E8M0 scales to whole tiles of this many rows and columns.
TILE_ROWS, TILE_COLUMNS = 32, 8


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A matrix of scales in AITER's usual tiles."""

    shape: tuple[int, ...]
    padded: tuple[int, ...]

    def undo(self, scales: Tensor) -> Tensor:
        rows, columns = self.padded
        # A tile's bytes go by column % 4, row % 16, column // 4 and row // 16.
        tiles = scales.view(torch.uint8).view(rows // TILE_ROWS, columns // TILE_COLUMNS, 4, 16, 2, 2)
        plain = tiles.permute(0, 5, 3, 1, 4, 2).reshape(rows, columns)
        return plain[: self.shape[0], : self.shape[1]].view(scales.dtype)


@dataclasses.dataclass
class _Known:
    plain: weakref.WeakSet[UntypedStorage] = dataclasses.field(default_factory=weakref.WeakSet)
    """What Turnout's shuffles have left as it was."""
    plain_shapes: set[tuple[Kind, tuple[int, ...]]] = dataclasses.field(default_factory=set)
    plain_sizes: set[tuple[Kind, int]] = dataclasses.field(default_factory=set)
    shuffled: weakref.WeakKeyDictionary[UntypedStorage, Tiles | None] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    shuffled_sizes: set[tuple[Kind, int]] = dataclasses.field(default_factory=set)
    is_late: bool = False
    """AITER's shuffles were imported before `install`, and may run unseen."""


_known = _Known()


def start(is_late: bool) -> None:
    """Sizes count from `install` on."""
    _known.is_late = is_late
    _known.plain_shapes.clear()
    _known.plain_sizes.clear()
    _known.shuffled_sizes.clear()


def _has_layouts(tensor: Tensor | None, kind: Kind) -> bool:
    """AITER leaves float scales, and None, as they are."""
    return tensor is not None and (kind != "scale" or tensor.itemsize == 1)


def keep_plain(name: str, tensor: Tensor, kind: Kind) -> Tensor:
    """Turnout's shuffle."""
    if _has_layouts(tensor, kind):
        _refuse_shuffled(name, tensor)
        _known.plain.add(tensor.untyped_storage())
        _known.plain_shapes.add((kind, tuple(tensor.shape)))
        _known.plain_sizes.add((kind, tensor.nbytes))
    return tensor


def note_shuffled(tensor: Tensor, kind: Kind, tiles: Tiles | None = None) -> None:
    _known.shuffled[tensor.untyped_storage()] = tiles
    _known.shuffled_sizes.add((kind, tensor.nbytes))


def _refuse_shuffled(name: str, tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    if storage in _known.shuffled:
        raise ValueError(
            f"{name} was shuffled by AITER, for its own kernels; expected the checkpoint's layout."
        )
    # Engines set `is_shuffled` themselves on whatever a shuffle returns.
    is_marked = getattr(tensor, "is_shuffled", False) or getattr(tensor._base, "is_shuffled", False)
    if is_marked and storage not in _known.plain:
        raise ValueError(
            f"{name} is marked is_shuffled, but not by Turnout's shuffle; expected the checkpoint's layout. "
            "Call turnout.integrations.aiter.install() before the weights load."
        )


def check_plain(name: str, tensor: Tensor, kind: Kind, experts: int) -> None:
    """For Turnout's kernels."""
    if tensor.untyped_storage() in _known.plain:
        return
    _refuse_shuffled(name, tensor)
    if "aiter" not in sys.modules:
        return
    whole, matrix = (kind, tensor.nbytes), (kind, tensor.nbytes // max(experts, 1))
    may_be_unseen = _known.is_late and kind != "bias"
    if whole in _known.shuffled_sizes or (
        whole not in _known.plain_sizes and (may_be_unseen or matrix in _known.shuffled_sizes)
    ):
        cause = (
            "AITER's shuffles were imported before install()"
            if may_be_unseen
            else f"AITER has shuffled a {kind} of its size"
        )
        raise ValueError(
            f"{name} may be shuffled, since {cause}; expected what Turnout's moe_shuffle_weight or "
            "moe_shuffle_scale returns for the checkpoint's layout."
        )


def plain_scales(name: str, scales: Tensor | None, experts: int) -> Tensor | None:
    """For Turnout's kernels. Tiles are undone anew for each call, so that new values count."""
    if scales is None or not _has_layouts(scales, "scale"):
        return scales
    storage = scales.untyped_storage()
    tiles = _known.shuffled.get(storage)
    if tiles is not None and scales.is_contiguous() and scales.nbytes == storage.nbytes():
        return tiles.undo(scales)
    check_plain(name, scales, "scale", experts)
    return scales


def check_shuffled(call: str, name: str, tensor: Tensor) -> None:
    """For AITER's kernels."""
    storage = tensor.untyped_storage()
    is_copy = tensor.dim() > 2 and ("weight", tuple(tensor.shape)) in _known.plain_shapes
    if storage in _known.plain or (is_copy and storage not in _known.shuffled):
        raise ValueError(
            f"{call}: {name} comes from Turnout's shuffles, which leave experts as they are; "
            "expected AITER's layout. Only fused_moe and asm_moe_tkw1 take such a tensor."
        )
