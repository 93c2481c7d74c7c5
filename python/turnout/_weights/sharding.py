"""Which channels and experts a rank holds, and the slicing of a Weight to match.

`Experts.shard` and the checkpoint loader both slice by these rules.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.types import Device

from turnout import _arguments
from turnout._weights.formats import FORMATS, Block
from turnout._weights.weight import Weight

# No format has a smaller unit that every kernel takes: an MXFP4 block, or two NVFP4 groups.
CHANNEL_UNIT = 32


def _rank_range(name: str, count: int, rank_and_size: tuple[int, int]) -> range:
    """A rank's range of `count` items. The first ranks take the remainder, one each."""
    rank, size = _arguments.integer_pair(name, rank_and_size, "(rank, size)")
    if not 0 <= rank < size:
        raise ValueError(f"{name} is {(rank, size)}; expected (rank, size) with 0 <= rank < size.")
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def channel_range(intermediate: int, tp: tuple[int, int]) -> range:
    """A tensor-parallel rank's channels of the intermediate. It may be empty, but rank 0's never is."""
    units = _rank_range("tp", math.ceil(intermediate / CHANNEL_UNIT), tp)
    return range(min(units.start * CHANNEL_UNIT, intermediate), min(units.stop * CHANNEL_UNIT, intermediate))


def expert_range(experts: int, ep: tuple[int, int]) -> range:
    """An expert-parallel rank's experts. It may be empty."""
    return _rank_range("ep", experts, ep)


def head_range(heads: int, tp: tuple[int, int]) -> range:
    """A tensor-parallel rank's attention heads."""
    held = _rank_range("tp", heads, tp)
    if tp[1] > heads:
        raise ValueError(f"tp is {tuple(tp)}; expected at most one rank for each of the {heads} heads.")
    return held


def expert_map(experts: int, held: Sequence[int], device: Device = "cpu") -> Tensor:
    """int32 [experts]: each expert's index in `held`, or -1."""
    indices = {expert: index for index, expert in enumerate(held)}
    return torch.tensor(
        [indices.get(expert, -1) for expert in range(experts)], dtype=torch.int32, device=device
    )


def gate_up_ranges(channels: range, intermediate: int, gate_layout: str) -> list[range]:
    """The ranges of rows of `gate_up` behind these channels, in the order that the shard keeps them."""
    if gate_layout == "interleaved":
        return [range(2 * channels.start, 2 * channels.stop)]
    if gate_layout == "separated":
        return [channels, range(intermediate + channels.start, intermediate + channels.stop)]
    return [channels]


def sliced_scales(ranges: Sequence[range], block: int, whole_blocks: bool = False) -> tuple[int, list[int]]:
    """Scales for `ranges` laid end to end, where the source has one for every `block` indices.

    Returns the new block size and the source index of each new scale. A slice that ends inside a block makes
    the blocks smaller and repeats their scale, so no value changes. With `whole_blocks` the last block is not
    partial.
    """
    sources = [index // block for index in itertools.chain(*ranges)]
    changes = [index for index in range(1, len(sources)) if sources[index] != sources[index - 1]]
    block = math.gcd(len(sources) if whole_blocks and sources else block, *changes)
    return block, sources[::block]


def take(source: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """These indices along `dim`, in new contiguous memory."""
    index = torch.tensor(indices, dtype=torch.int64, device=source.device)
    # index_select does not take every 8-bit float on every device.
    plain = source.view(torch.uint8) if source.itemsize == 1 else source
    return plain.index_select(dim, index).view(source.dtype)


def take_ranges(source: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
    return take(source, dim, list(itertools.chain(*ranges)))


def slice_rows(weight: Weight, experts: range, ranges: Sequence[range]) -> Weight:
    block_rows, sources = sliced_scales(ranges, weight.block[0])
    return _sliced(
        weight,
        experts,
        lambda values: take_ranges(values, 1, ranges),
        1,
        sources,
        (block_rows, weight.block[1]),
    )


def slice_columns(weight: Weight, experts: range, columns: range) -> Weight:
    traits = FORMATS[weight.format]
    stored = slice(columns.start // traits.columns_per_element, columns.stop // traits.columns_per_element)
    block_columns, sources = sliced_scales([columns], weight.block[1], whole_blocks=traits.block == "group")

    def slice_values(values: Tensor) -> Tensor:
        return values.flatten(2)[..., stored].clone(memory_format=torch.contiguous_format)

    return _sliced(weight, experts, slice_values, 2, sources, (weight.block[0], block_columns))


def _sliced(
    weight: Weight,
    experts: range,
    slice_values: Callable[[Tensor], Tensor],
    dim: int,
    sources: list[int],
    block: Block,
) -> Weight:
    """In new memory. A tensor with a value for each block keeps those at `sources` along `dim`."""
    parts = {name: held[experts.start : experts.stop] for name, held in weight._parts().items()}
    values = slice_values(parts.pop("values"))
    rest = {
        name: take(held, dim, sources) if held.dim() == 3 else held.clone() for name, held in parts.items()
    }
    return weight._with({"values": values} | rest, block)
