"""The distinct layers that the ranks of a shape or a checkpoint run, for `turnout tune` to time."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable

import torch

from turnout import _native
from turnout._layers.moe import MoeLayer
from turnout._weights import sharding as _sharding
from turnout.bench.machine import free_bytes
from turnout.bench.shapes import Shape
from turnout.bench.workload import Layer
from turnout.checkpoint.architecture import MAX_EXPERTS
from turnout.checkpoint.loader import Checkpoint

Maker = Callable[[], Layer]
"""Loads the weights, so that only one layer's are held at a time."""

_META = torch.device("meta")


def parse_shape(name: str) -> Shape | None:
    """From experts, top-k, hidden and intermediate, as in 64x8x2048x1024."""
    if not re.fullmatch(r"\d{1,9}(x\d{1,9}){3}", name):
        return None
    experts, top_k, hidden, intermediate = map(int, name.split("x"))
    if not 1 <= top_k <= min(experts, _native.max_top_k) or experts > MAX_EXPERTS:
        raise ValueError(
            f"{name} is top-{top_k} of {experts} experts; expected up to {MAX_EXPERTS} experts, "
            f"and top-1 to top-{_native.max_top_k} of them."
        )
    if any(size == 0 or size % _sharding.CHANNEL_UNIT for size in (hidden, intermediate)):
        raise ValueError(
            f"{name} has hidden {hidden} and intermediate {intermediate}; "
            f"expected positive multiples of {_sharding.CHANNEL_UNIT}."
        )
    return Shape(experts, top_k, hidden, intermediate)


@dataclasses.dataclass(frozen=True)
class Deployment:
    device: torch.device
    dtype: torch.dtype
    tp: int
    ep: int

    def of_shape(self, name: str, shape: Shape) -> list[Maker]:
        makers: list[Maker] = []
        for tp, ep in self._distinct_ranks(shape.experts, shape.intermediate):
            rank = dataclasses.replace(
                shape,
                experts=len(_sharding.expert_range(shape.experts, ep)),
                intermediate=len(_sharding.channel_range(shape.intermediate, tp)),
                global_experts=shape.global_experts or shape.experts,
            )
            if (size := rank.layer(name, _META, self.dtype).experts.nbytes) > free_bytes(self.device):
                raise ValueError(f"{name} has {size / 1e9:,.1f} GB of weights, which do not fit in memory.")
            makers.append(functools.partial(rank.layer, name, self.device, self.dtype))
        return makers

    def of_checkpoint(self, name: str, revision: str | None, input_precision: str) -> list[Maker]:
        headers = Checkpoint(name, headers_only=True, revision=revision)
        model = headers.architecture
        if not model.moe_layers:
            raise ValueError(f"{name} has no MoE layer, so there is nothing to tune.")

        def load(index: int, tp: tuple[int, int], ep: tuple[int, int]) -> Layer:
            loaded = Checkpoint(name, revision=revision).layer(
                index, self.device, tp=tp, ep=ep, input_precision=input_precision, dtype=self.dtype
            )
            return _with_shared_experts(name, index, loaded)

        # A checkpoint may hold some layers in another format than the rest.
        makers: dict[object, Maker] = {}
        for tp, ep in self._distinct_ranks(model.experts, model.intermediate):
            for index in model.moe_layers:
                shape = headers.layer(index, _META, tp=tp, ep=ep, dtype=self.dtype).experts._shape()
                makers.setdefault(shape, functools.partial(load, index, tp, ep))
        return list(makers.values())

    def _distinct_ranks(
        self, experts: int, intermediate: int
    ) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        channels = functools.partial(_sharding.channel_range, intermediate)
        held = functools.partial(_sharding.expert_range, experts)
        return list(itertools.product(_distinct(channels, self.tp), _distinct(held, self.ep)))


def _distinct(part: Callable[[tuple[int, int]], range], size: int) -> list[tuple[int, int]]:
    """One rank for each size of part, but none that is empty."""
    places: dict[int, tuple[int, int]] = {}
    for rank in range(size):
        places.setdefault(len(part((rank, size))), (rank, size))
    return [place for length, place in places.items() if length]


def _with_shared_experts(name: str, index: int, loaded: MoeLayer) -> Layer:
    experts, router, folded = loaded.experts, loaded.router, loaded._folded
    routing = router.options
    if folded:
        # Every token takes the shared experts that are folded in: their bias is above any softmax score.
        routing = {"bias": 2.0 * (torch.arange(experts.count, device=experts.device) >= len(router.weight))}
    return Layer(name, f"layer {index} of the checkpoint", experts, router.top_k + folded, routing)
