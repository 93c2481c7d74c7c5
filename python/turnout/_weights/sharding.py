"""Which channels and experts a rank holds, and the cutting of a Weight to match.

`Experts.shard` and the checkpoint loader both cut by these rules.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.types import Device

from turnout import _arguments
from turnout._weights.weight import Weight

# No format has a smaller unit that every kernel takes: an MXFP4 block, or two NVFP4 groups.
CHANNEL_UNIT = 32


def _share(name: str, count: int, place: tuple[int, int]) -> range:
    """A rank's run of `count` things. The first ranks take the remainder, one each."""
    rank, size = _arguments.integer_pair(name, place, "(rank, size)")
    if not 0 <= rank < size:
        raise ValueError(f"{name} is {(rank, size)}; expected (rank, size) with 0 <= rank < size.")
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def channel_range(intermediate: int, tp: tuple[int, int]) -> range:
    """A tensor-parallel rank's channels of the intermediate. It may be empty, but rank 0's never is."""
    units = _share("tp", math.ceil(intermediate / CHANNEL_UNIT), tp)
    return range(min(units.start * CHANNEL_UNIT, intermediate), min(units.stop * CHANNEL_UNIT, intermediate))


def expert_range(experts: int, ep: tuple[int, int]) -> range:
    """An expert-parallel rank's experts. It may be empty."""
    return _share("ep", experts, ep)


def head_range(heads: int, tp: tuple[int, int]) -> range:
    """A tensor-parallel rank's attention heads."""
    held = _share("tp", heads, tp)
    if tp[1] > heads:
        raise ValueError(f"tp is {tuple(tp)}; expected at most one rank for each of the {heads} heads.")
    return held


def expert_map(experts: int, held: Sequence[int], device: Device = "cpu") -> Tensor:
    """int32 [experts]: each expert's place in `held`, or -1."""
    places = {expert: place for place, expert in enumerate(held)}
    return torch.tensor(
        [places.get(expert, -1) for expert in range(experts)], dtype=torch.int32, device=device
    )


def gate_up_spans(channels: range, intermediate: int, gate_layout: str) -> list[range]:
    """The runs of rows of `gate_up` behind these channels, in the order that the shard keeps them."""
    if gate_layout == "interleaved":
        return [range(2 * channels.start, 2 * channels.stop)]
    if gate_layout == "separated":
        return [channels, range(intermediate + channels.start, intermediate + channels.stop)]
    return [channels]


def scale_cover(spans: Sequence[range], block: int, whole_blocks: bool = False) -> tuple[int, list[int]]:
    """Scales for `spans` laid end to end, where the source has one for every `block` places.

    Returns the new block size and the source index of each new scale. A cut inside a block makes the blocks
    smaller and repeats their scale, so no value changes. With `whole_blocks` the last block is not partial.
    """
    sources = [place // block for place in itertools.chain(*spans)]
    changes = [place for place in range(1, len(sources)) if sources[place] != sources[place - 1]]
    block = math.gcd(len(sources) if whole_blocks and sources else block, *changes)
    return block, sources[::block]


def take(source: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """These places along `dim`, in new contiguous memory."""
    index = torch.tensor(indices, dtype=torch.int64, device=source.device)
    # index_select does not take every 8-bit float on every device.
    plain = source.view(torch.uint8) if source.itemsize == 1 else source
    return plain.index_select(dim, index).view(source.dtype)


def take_spans(source: Tensor, dim: int, spans: Sequence[range]) -> Tensor:
    return take(source, dim, list(itertools.chain(*spans)))


def cut_rows(weight: Weight, experts: range, spans: Sequence[range]) -> Weight:
    held = weight._map(lambda each: each[experts.start : experts.stop])
    block_rows, sources = scale_cover(spans, held.block[0])
    return Weight(
        held.format,
        take_spans(held.values, 1, spans),
        None if held.scales is None else take(held.scales, 1, sources),
        None if held.global_scale is None else held.global_scale.clone(),
        (block_rows, held.block[1]),
    )


def cut_columns(weight: Weight, experts: range, columns: range) -> Weight:
    held = weight._map(lambda each: each[experts.start : experts.stop])
    columns_per_item = {"mxfp4": 2, "nvfp4": 2, "int4": 8}.get(held.format, 1)
    values = held.values.flatten(2)[..., columns.start // columns_per_item : columns.stop // columns_per_item]
    block_columns, sources = held.block[1], list[int]()
    if held.scales is not None:
        block_columns, sources = scale_cover([columns], block_columns, whole_blocks=held.format == "int4")
    return Weight(
        held.format,
        values.clone(memory_format=torch.contiguous_format),
        None if held.scales is None else take(held.scales, 2, sources),
        None if held.global_scale is None else held.global_scale.clone(),
        (held.block[0], block_columns),
    )
