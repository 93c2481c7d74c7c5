"""One rank's part of one MoE layer, from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from turnout import _arguments, _devices, _native
from turnout._layers.distributed import Groups
from turnout._layers.moe import MoeLayer, input_dtype
from turnout._layers.state import Place
from turnout._tuning.file import Tuning
from turnout._weights import sharding as _sharding
from turnout.checkpoint.architecture import read_architecture
from turnout.checkpoint.block import Block
from turnout.checkpoint.builder import Builder
from turnout.checkpoint.files import Files
from turnout.checkpoint.matrices import Reader
from turnout.checkpoint.scales import refuse_unapplied
from turnout.checkpoint.schemes import read_scheme
from turnout.checkpoint.settings import Settings
from turnout.checkpoint.text_model import TextModel

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
        builder = Builder(reader, input_precision, block, holds_down_bias=tp[0] == 0)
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
