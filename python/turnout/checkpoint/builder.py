"""A block's router and experts, built from the matrices that a `Reader` gives."""

from __future__ import annotations

import dataclasses
import logging
import weakref

import torch
from torch import Tensor

from turnout import _native
from turnout._layers.router import HashRouter, Router, ScaledRouter
from turnout._weights.experts import Experts
from turnout._weights.weight import Weight
from turnout.checkpoint.architecture import MAX_EXPERTS
from turnout.checkpoint.block import Block, Expert
from turnout.checkpoint.files import CONFIG, Files
from turnout.checkpoint.matrices import Matrix, Reader, Slice, Storage, whole

_log = logging.getLogger("turnout")
# One line serves all the layers of a model.
_logged_as_dequantized: weakref.WeakSet[Files] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Projections:
    """Reads a projection of some experts, each of which is a list of slices."""

    reader: Reader
    input_precision: str
    uncalibrated: list[str] = dataclasses.field(default_factory=list, init=False)
    dequantized: list[str] = dataclasses.field(default_factory=list, init=False)

    def storage(self, experts: list[list[Slice]]) -> Storage:
        storage = self.reader.common_storage([part.matrix for slices in experts for part in slices])
        if storage.dequantized_since is not None:
            self.dequantized.append(storage.dequantized_since)
            self._log_dequantized(storage)
        return storage

    def _log_dequantized(self, storage: Storage) -> None:
        """Before the memory is taken, so that the line comes before any error for the lack of it."""
        files = self.reader.files
        if self.reader.device.type != "meta" and files not in _logged_as_dequantized:
            _logged_as_dequantized.add(files)
            _log.warning(
                "%s: Turnout dequantises experts to %s, since %s. They take 2 bytes a weight, which is "
                "up to 4 times their stored size.",
                files.name,
                storage.value_dtype,
                storage.dequantized_since,
            )

    def weight(self, storage: Storage, example: list[Slice], experts: list[list[Slice]]) -> Weight:
        shape = sum(len(part.rows) for part in example), len(example[0].columns)
        return self.reader.weight(storage, shape, experts)

    def input_scales(
        self, storages: tuple[Storage, Storage], gate_up: list[list[Slice]], down: list[list[Slice]]
    ) -> tuple[Tensor, Tensor] | None:
        gate_up_suffix, down_suffix = (storage.encoding.input_scale for storage in storages)
        if self.input_precision != "fp8" or (gate_up_suffix is None and down_suffix is None):
            return None

        def read(experts: list[list[Slice]], suffix: str | None) -> Tensor:
            if suffix is None:
                return torch.zeros(len(experts), dtype=torch.float32, device=self.reader.device)
            return torch.stack([self._input_scale(slices, suffix) for slices in experts]).to(
                self.reader.device
            )

        return read(gate_up, gate_up_suffix), read(down, down_suffix)

    def _input_scale(self, slices: list[Slice], suffix: str) -> Tensor:
        """0 asks for dynamic scales, as is right for an expert that calibration never reached."""
        scales = self.reader.scalars([part.matrix for part in slices], suffix)
        usable = scales.isfinite() & (scales >= torch.finfo(torch.float32).tiny)
        # The gate and the up projection read one input, so the scale that clips neither serves both.
        scale = scales.where(usable, 0).max()
        if not scale.is_meta and scale == 0:
            self.uncalibrated.append(slices[0].matrix.tensor(suffix))
        return scale


@dataclasses.dataclass(frozen=True)
class Builder(Projections):
    block: Block
    holds_down_bias: bool

    def router(self) -> Router:
        model, matrix = self.block.architecture, self.block.router
        family, options = model.family, dict(model.routing)
        if name := self.block.selection_bias:
            options["bias"] = self._vector(name, model.experts).float()
        # A router that computes in fp32 sees its weight as stored.
        reader = dataclasses.replace(self.reader, dtype=None) if family.fp32_logits else self.reader
        bias = self.reader.bias([whole(matrix)]) if family.biased else None
        common = reader.dense(matrix), bias, model.top_k, options, family.fp32_logits
        if name := self.block.hash_table:
            return HashRouter(*common, table=self._hash_table(name))
        if names := self.block.router_scales:
            scale, per_expert = map(self._vector, names, (model.hidden, model.experts))
            return ScaledRouter(*common, scale=scale, per_expert_scale=per_expert, epsilon=model.norm_epsilon)
        return Router(*common)

    def projection(self, matrix: Matrix) -> Tensor:
        is_quantized = self.reader.encoding(matrix).scales is not None
        return (self.reader.widening if is_quantized else self.reader).dense(matrix)

    def _vector(self, name: str, size: int) -> Tensor:
        module, _, suffix = name.rpartition(".")
        return self.reader.bias([whole(Matrix(module, size, 1))], suffix)

    def _hash_table(self, name: str) -> Tensor:
        model, files, device = self.block.architecture, self.reader.files, self.reader.device
        header, shape = files.header(name), (model.vocabulary, model.top_k)
        if header.dtype not in ("I32", "I64") or header.shape != shape:
            raise ValueError(
                f"{files.name}: {name} is {header.dtype} {list(header.shape)}; "
                f"expected I32 or I64 {list(shape)} from {CONFIG}."
            )
        if device.type == "meta":
            return torch.empty(shape, dtype=torch.int32, device=device)
        table = files.mapped(name)
        for expert in map(int, table.aminmax()):
            if not 0 <= expert < model.experts:
                raise ValueError(f"{files.name}: {name} holds {expert}; expected 0 to {model.experts - 1}.")
        return table.to(device, torch.int32, copy=True)

    def foldable(self, channels: range) -> list[Expert]:
        """The shared expert as more routed ones, each a range of its channels, if they can share a Weight."""
        model = self.block.architecture
        count, rest = divmod(model.shared_intermediate, model.intermediate)
        if (
            count == 0
            or model.latent is not None
            or rest
            or model.top_k + count > _native.max_top_k
            or model.experts + count > MAX_EXPERTS
        ):
            return []
        routed, shared = self.block.matrices(0), self.block.shared_matrices()
        if any(
            self.reader.storage(routed[side]) != self.reader.storage(shared[side]) for side in (0, -2, -1)
        ):
            return []
        starts = range(0, model.shared_intermediate, model.intermediate)
        return [self.block.shared(range(start + channels.start, start + channels.stop)) for start in starts]

    def experts(self, experts: list[Expert], example: Expert, expert_map: Tensor | None = None) -> Experts:
        """`example` gives the format and shape where a rank holds no expert."""
        model = self.block.architecture
        example = experts[0] if experts else example
        gate_up, down = [expert.gate_up for expert in experts], [expert.down for expert in experts]
        # Every header is checked before any memory is taken.
        storages = self.storage(gate_up or [example.gate_up]), self.storage(down or [example.down])
        biased = model.family.biased and bool(experts)
        return Experts(
            self.weight(storages[0], example.gate_up, gate_up),
            self.weight(storages[1], example.down, down),
            activation=model.activation,
            gate_layout=model.family.gate_layout,
            limit=model.limit,
            alpha=model.alpha,
            gate_up_bias=self._biases(gate_up) if biased else None,
            down_bias=self._biases(down) if biased and self.holds_down_bias else None,
            input_precision=self.input_precision,
            input_scales=self.input_scales(storages, gate_up, down) if experts else None,
            expert_map=expert_map,
        )

    def _biases(self, experts: list[list[Slice]]) -> Tensor:
        return torch.stack([self.reader.bias(slices) for slices in experts])

    def notes(self, example: Expert) -> list[str]:
        """What the checkpoint asks for at a lower precision than the layer computes in."""
        notes = []
        matrices = (example.gate_up[0].matrix, example.down[0].matrix, *self.block.shared_matrices())
        used = {"fp8": "FP8", "int8": "int8"}.get(self.input_precision, "x's own dtype")
        for inputs in dict.fromkeys(self.reader.encoding(matrix).inputs for matrix in matrices):
            if inputs and not (self.input_precision == "fp8" and inputs.endswith(" FP8")):
                notes.append(
                    f"The checkpoint asks for {inputs} activations. They run in {used} instead, "
                    "so any activation scales go unused."
                )
        if self.dequantized:
            notes.append(f"Experts are held dequantised, in more memory, since {self.dequantized[0]}.")
        if self.uncalibrated:
            others = f" and {len(self.uncalibrated) - 1} more" if self.uncalibrated[1:] else ""
            notes.append(
                f"Dynamic scales stand in for {self.uncalibrated[0]}{others}: a static scale must be "
                "positive and finite."
            )
        if self.reader.scheme.quantizes_kv:
            notes.append("The checkpoint's KV-cache scales go unused, except by a cache in FP8.")
        return notes
