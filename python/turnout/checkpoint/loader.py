"""One rank's part of one MoE layer, from a checkpoint."""

from __future__ import annotations

import dataclasses
import logging
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from turnout import _arguments, _devices, _native
from turnout._layers.distributed import Groups
from turnout._layers.moe import MoeLayer, input_dtype
from turnout._layers.router import HashRouter, Router, ScaledRouter
from turnout._layers.state import Place
from turnout._tuning.file import Tuning
from turnout._weights import sharding as _sharding
from turnout._weights.experts import Experts
from turnout._weights.weight import Weight
from turnout.checkpoint.architecture import MAX_EXPERTS, read_architecture
from turnout.checkpoint.block import Block, Expert
from turnout.checkpoint.files import CONFIG, Files
from turnout.checkpoint.matrices import Matrix, Reader, Slice, Storage, whole
from turnout.checkpoint.scales import refuse_unapplied
from turnout.checkpoint.schemes import read_scheme
from turnout.checkpoint.settings import Settings
from turnout.checkpoint.text_model import TextModel

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_log = logging.getLogger("turnout")
# One line serves all the layers of a model.
_logged_as_dequantized: weakref.WeakSet[Files] = weakref.WeakSet()


def load_layer(
    checkpoint: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int = "cpu",
    tp: tuple[int, int] = (0, 1),
    ep: tuple[int, int] = (0, 1),
    expert_map: Tensor | Sequence[int] | None = None,
    tp_group: ProcessGroup | None = None,
    ep_group: ProcessGroup | None = None,
    capacity: int | None = None,
    input_precision: str = "native",
    revision: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
) -> MoeLayer:
    """Loads one MoE layer, or one rank's part of it, and reads nothing else.

    Args:
        checkpoint: a folder or a Hub id. From the Hub, only the files that hold this part are downloaded.
        layer: its index among all of the model's layers, dense ones included.
        tp, ep: (rank, size), as in `Experts.shard`. Without a group, the ranks' outputs sum to the layer's.
        expert_map: each expert's local index on this rank, or -1. It replaces the even split of `ep`.
        tp_group: ranks that hold the same tokens. The layer all-reduces over them. It sets `tp`.
        ep_group: ranks that hold their own tokens. The layer dispatches and combines over them. It sets `ep`.
        capacity: with `ep_group`, the most tokens that one rank passes in one call; the same on every rank.
        input_precision: "fp8" quantises the experts' inputs, by the checkpoint's static scales if it has any.
            So does "int8", on the CPU and by dynamic scales.
        revision: a branch, tag or commit on the Hub.
        tuning: a file that `turnout tune` wrote for this checkpoint, device and split.
    """
    groups = Groups(tp_group, ep_group, capacity)
    tp, ep = groups.places(tp, ep)
    device = _devices.usable(device)
    times = None if tuning is None else Tuning.read(tuning, device)
    source = Checkpoint(checkpoint, headers_only=device.type == "meta", revision=revision)
    loaded = source.layer(
        layer, device, tp=tp, ep=ep, expert_map=expert_map, groups=groups, input_precision=input_precision
    )
    if times is not None:
        loaded._tune(times)
    return loaded


class Source:
    """A checkpoint of any family. `options` are those of `Files`."""

    def __init__(self, source: str | os.PathLike[str] | Files, **options: Any) -> None:
        self.files = source if isinstance(source, Files) else Files(source, **options)
        self.text = TextModel(self.files)
        self.configure(self.text.config)
        self.scheme = read_scheme(self.files, self.text.quantization)

    def configure(self, config: dict[str, Any]) -> None:
        self.config = Settings(config, self.text.where)
        self.stored_dtype = self.config.values.get("dtype", self.config.values.get("torch_dtype"))


class Checkpoint(Source):
    """A checkpoint whose config has been read and accepted by its family's row."""

    def configure(self, config: dict[str, Any]) -> None:
        super().configure(config)
        self.architecture = read_architecture(config, self.config.where)

    def block(self, layer: int) -> Block:
        layer, model = _arguments.integer("layer", layer), self.architecture
        if layer not in model.moe_layers:
            fault = "is dense" if 0 <= layer < model.layers else "does not exist"
            raise ValueError(f"{self.files.name}: layer {layer} {fault}; {_describe(model.moe_layers)}.")
        return Block.find(self.files, model, self.text.layers, layer)

    def refuse_unapplied_scales(self, blocks: Sequence[str]) -> None:
        """In the text model, outside these MoE blocks."""
        layers = tuple(f"{self.text.layers}{layer}." for layer in range(self.architecture.layers))
        ends = "lm_head.", "model.embed_tokens."
        names = (name for name in self.files.weight_map if not name.startswith(tuple(blocks)))
        refuse_unapplied(
            self.files,
            (
                name
                for name in names
                if name.startswith(layers) or self.text.plain_name(name).startswith(ends)
            ),
        )

    def layer(
        self,
        layer: int,
        device: torch.device,
        *,
        tp: tuple[int, int] = (0, 1),
        ep: tuple[int, int] = (0, 1),
        expert_map: Tensor | Sequence[int] | None = None,
        groups: Groups | None = None,
        input_precision: str = "native",
        dtype: torch.dtype | None = None,
    ) -> MoeLayer:
        """As `load_layer`. Dense matrices are cast to `dtype`."""
        model, groups = self.architecture, groups or Groups()
        _arguments.choice("input_precision", input_precision, _native.InputPrecision)
        channels = _sharding.channel_range(model.intermediate, tp)
        held: Sequence[int] = _sharding.expert_range(model.experts, ep)
        if expert_map is not None:
            held = _held_by(expert_map, model.experts)
            if model.shared_intermediate and len(held) < model.experts and ep[1] == 1:
                raise ValueError(
                    "expert_map leaves experts to other ranks, but ep is (0, 1); "
                    "expected ep=(rank, size) as well, so that the shared experts count once."
                )
        block = self.block(layer)
        reader = Reader(self.files, self.scheme, device, dtype, input_dtype(None, self.stored_dtype))
        block.refuse_unknown_tensors(reader)
        builder = _Builder(reader, input_precision, block, holds_down_bias=tp[0] == 0)
        try:
            router = builder.router()
            routed = [block.routed(expert, channels) for expert in held]
            if not model.family.biased:
                reader.refuse_biases(block.router, block.shared_gate, *block.latent_projections)
                reader.refuse_biases(*block.shared_matrices())
                reader.refuse_biases(*(matrix for expert in held for matrix in block.matrices(expert)))
            every_expert = list(held) == list(range(model.experts))
            folded = builder.foldable(channels) if every_expert and ep[1] == 1 and not groups.ep else []
            places = None if every_expert else _sharding.expert_map(model.experts, held, device)
            experts = builder.experts(routed + folded, block.routed(0, channels), places)
            shared = None
            if model.shared_intermediate and not folded:
                # In an EP group every rank has tokens of its own to run the shared experts on.
                place = tp if groups.ep else (ep[0] * tp[1] + tp[0], ep[1] * tp[1])
                part = block.shared(_sharding.channel_range(model.shared_intermediate, place))
                shared = builder.experts([part], part)
            gate = block.shared_gate
            return MoeLayer(
                router,
                experts,
                shared=shared,
                folded=len(folded),
                shared_gate=None if gate is None else reader.dense(gate),
                latent=[builder.projection(matrix) for matrix in block.latent_projections],
                groups=groups,
                place=Place(layer, tp, ep),
                notes=builder.notes(routed[0] if routed else block.routed(0, channels)),
            )
        finally:
            self.files.unmap()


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
class _Builder(Projections):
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


def _held_by(expert_map: Tensor | Sequence[int], experts: int) -> list[int]:
    """The global ids of a rank's experts, in local order."""
    places = expert_map.tolist() if isinstance(expert_map, Tensor) else expert_map
    if not isinstance(places, Sequence) or not all(type(place) is int for place in places):
        raise TypeError(
            "expert_map is not a sequence of integers; expected each expert's local index, or -1."
        )
    if len(places) != experts:
        raise ValueError(f"expert_map has {len(places)} entries; expected one for each of {experts} experts.")
    held = sorted((expert for expert in range(experts) if places[expert] != -1), key=places.__getitem__)
    if [places[expert] for expert in held] != list(range(len(held))):
        raise ValueError(
            f"expert_map holds {len(held)} experts; expected their local indices to be 0 to {len(held) - 1}, "
            "each once, and -1 for every other expert."
        )
    return held


def _describe(layers: Sequence[int]) -> str:
    if not layers:
        return "the model has no MoE layer"
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"the MoE layers are {layers[0]} to {layers[-1]}"
    return f"the MoE layers are {', '.join(map(str, layers))}"
