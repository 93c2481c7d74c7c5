"""Where one layer's matrices are in a checkpoint, and which slices of them make each expert."""

import dataclasses
import itertools
from collections.abc import Iterator

from turnout._weights import sharding as _sharding
from turnout.checkpoint.architecture import Architecture
from turnout.checkpoint.encodings import VALUE_SUFFIXES
from turnout.checkpoint.families import Layout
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
            if any(down.tensor(suffix) in files.weight_map for suffix in VALUE_SUFFIXES):
                return block
        raise ValueError(
            f"{files.name} has no experts for layer {layer}, which its {CONFIG} calls for; "
            f"expected tensors such as {blocks[0].matrices(0)[-1].tensor('weight')}."
        )

    @property
    def prefix(self) -> str:
        return f"{self.layers}{self.layer}.{self.layout.block}".removesuffix(".") + "."

    @property
    def router(self) -> Matrix:
        return Matrix(self.prefix + self.layout.router, self.architecture.experts, self.architecture.hidden)

    @property
    def shared_gate(self) -> Matrix | None:
        module = self.architecture.family.shared_gate
        return None if module is None else Matrix(self.prefix + module, 1, self.architecture.hidden)

    @property
    def hash_table(self) -> str | None:
        model = self.architecture
        return f"{self.prefix}{model.family.hash_table}" if self.layer in model.hash_layers else None

    @property
    def selection_bias(self) -> str | None:
        is_used = self.architecture.family.selection_bias and self.hash_table is None
        return self.prefix + self.layout.selection_bias if is_used else None

    @property
    def router_scales(self) -> list[str]:
        return [self.prefix + name for name in self.architecture.family.router_scales or ()]

    @property
    def latent_projections(self) -> list[Matrix]:
        """To the routed experts' width and back, or none."""
        sizes, modules = self.architecture, self.architecture.family.latent_projections
        if sizes.latent is None or modules is None:
            return []
        down, up = (self.prefix + module for module in modules)
        return [Matrix(down, sizes.latent, sizes.hidden), Matrix(up, sizes.hidden, sizes.latent)]

    def matrices(self, expert: int) -> list[Matrix]:
        """A routed expert's matrices, the down projection last."""
        sizes, layout = self.architecture, self.layout
        stack = (expert, sizes.experts) if layout.stacked else None
        width, halves = sizes.latent or sizes.hidden, 1 if sizes.family.gate_layout == "none" else 2
        shapes = [
            (module, halves * sizes.intermediate // len(layout.gate_up), width) for module in layout.gate_up
        ]
        return [
            Matrix(self.prefix + module.format(expert), rows, columns, stack, layout.bare, layout.transposed)
            for module, rows, columns in (*shapes, (layout.down, width, sizes.intermediate))
        ]

    def shared_matrices(self) -> list[Matrix]:
        hidden, width = self.architecture.hidden, self.architecture.shared_intermediate
        if width == 0:
            return []
        *gate_up, down = (
            f"{self.prefix}{self.architecture.family.shared}.{name}" for name in self.layout.shared
        )
        return [*(Matrix(module, width, hidden) for module in gate_up), Matrix(down, hidden, width)]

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
        known = {self.selection_bias, self.hash_table, *self.router_scales}
        matrices = self.router, self.shared_gate, *self.latent_projections, *self.expert_matrices()
        for matrix in filter(None, matrices):
            encoding = reader.encoding(matrix)
            files.file_of(matrix.tensor(encoding.values))
            known.update(map(matrix.tensor, encoding.suffixes() | ({"bias"} if family.biased else set())))
        # Without a block, the rest of the decoder layer lies under the same prefix.
        modules = self.layout.router, self.layout.down
        parts = [""] if self.layout.block else [module.partition(".")[0] + "." for module in modules]
        prefixes = tuple(self.prefix + part for part in parts)
        for name in files.weight_map:
            if name.startswith(prefixes) and name not in known:
                raise files.unaccounted(name)
