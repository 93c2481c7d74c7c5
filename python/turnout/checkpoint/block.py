"""Where one layer's matrices are in a checkpoint, and which slices of them make each expert."""

import dataclasses
import itertools
from collections.abc import Iterator

from turnout._weights import sharding as _sharding
from turnout.checkpoint.architecture import Architecture
from turnout.checkpoint.families import SHARED_PROJECTIONS, Layout
from turnout.checkpoint.files import CONFIG, Files
from turnout.checkpoint.matrices import Matrix, Reader, Slice


@dataclasses.dataclass(frozen=True)
class Expert:
    """Some channels of one stored MLP."""

    gate_up: list[Slice]
    down: list[Slice]


@dataclasses.dataclass(frozen=True)
class Block:
    architecture: Architecture
    layout: Layout
    layers: str
    """What stands before the layer's number."""
    layer: int

    @classmethod
    def find(cls, files: Files, architecture: Architecture, layers: str, layer: int) -> "Block":
        """In the first of its family's layouts that the checkpoint has tensors for."""
        blocks = [cls(architecture, layout, layers, layer) for layout in architecture.family.layouts]
        for block in blocks:
            down = block.matrices(0)[-1]
            if any(
                down.tensor(suffix) in files.weight_map for suffix in ("weight", "weight_packed", "blocks")
            ):
                return block
        raise ValueError(
            f"{files.name} has no experts for layer {layer}, which its {CONFIG} calls for; "
            f"expected tensors such as {blocks[0].matrices(0)[-1].tensor('weight')}."
        )

    @property
    def prefix(self) -> str:
        return f"{self.layers}{self.layer}.{self.layout.block}."

    @property
    def router(self) -> Matrix:
        return Matrix(self.prefix + self.layout.router, self.architecture.experts, self.architecture.hidden)

    @property
    def shared_gate(self) -> Matrix | None:
        module = self.architecture.family.shared_gate
        return None if module is None else Matrix(self.prefix + module, 1, self.architecture.hidden)

    def matrices(self, expert: int) -> list[Matrix]:
        """A routed expert's matrices, the down projection last."""
        sizes, layout = self.architecture, self.layout
        stack = (expert, sizes.experts) if layout.stacked else None
        rows = 2 * sizes.intermediate // len(layout.gate_up)
        shapes = [(module, rows, sizes.hidden) for module in layout.gate_up]
        return [
            Matrix(self.prefix + module.format(expert), rows, columns, stack, layout.bare, layout.transposed)
            for module, rows, columns in (*shapes, (layout.down, sizes.hidden, sizes.intermediate))
        ]

    def shared_matrices(self) -> list[Matrix]:
        hidden, width = self.architecture.hidden, self.architecture.shared_intermediate
        if width == 0:
            return []
        gate, up, down = (
            f"{self.prefix}{self.architecture.family.shared}.{name}" for name in SHARED_PROJECTIONS
        )
        return [Matrix(gate, width, hidden), Matrix(up, width, hidden), Matrix(down, hidden, width)]

    def routed(self, expert: int, channels: range) -> Expert:
        return self._slice(self.matrices(expert), channels)

    def shared(self, channels: range) -> Expert:
        return self._slice(self.shared_matrices(), channels)

    def _slice(self, matrices: list[Matrix], channels: range) -> Expert:
        *gate_up, down = matrices
        hidden = range(down.rows)
        if len(gate_up) == 2:
            slices = [Slice(matrix, channels, hidden) for matrix in gate_up]
        else:
            ranges = _sharding.gate_up_ranges(channels, down.columns, self.architecture.family.gate_layout)
            slices = [Slice(gate_up[0], rows, hidden) for rows in ranges]
        return Expert(slices, [Slice(down, hidden, channels)])

    def expert_matrices(self) -> Iterator[Matrix]:
        """Of the routed and the shared experts, each set of tensors once."""
        experts = range(1 if self.layout.stacked else self.architecture.experts)
        return itertools.chain(*map(self.matrices, experts), self.shared_matrices())

    def refuse_unknown_tensors(self, reader: Reader) -> None:
        """A tensor that nothing reads would mean maths that nothing does. Every rank checks all the names."""
        family, files = self.architecture.family, reader.files
        known = {self.router.tensor(family.selection_bias)} if family.selection_bias else set()
        for matrix in filter(None, (self.router, self.shared_gate, *self.expert_matrices())):
            encoding = reader.encoding(matrix)
            files.file_of(matrix.tensor(encoding.values))
            known.update(map(matrix.tensor, encoding.suffixes() | ({"bias"} if family.biased else set())))
        prefix = self.prefix
        for name in files.weight_map:
            if name.startswith(prefix) and name not in known:
                raise files.unaccounted(name)
