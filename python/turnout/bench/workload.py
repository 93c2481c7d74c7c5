"""A layer to time, and the inputs of its calls."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from turnout import _reference
from turnout._ops.route import route
from turnout._weights.experts import Experts
from turnout.bench.timing import Timing

# The float64 reference is slow, so it follows this many rows of a batch, evenly spread.
_CHECKED_ROWS = 4


def checked_rows(tokens: int, count: int = _CHECKED_ROWS) -> list[int]:
    return sorted({step * (tokens - 1) // (count - 1) for step in range(count)})


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    weights: str
    """Where the weights came from."""
    experts: Experts
    top_k: int
    routing: dict[str, Any]
    """The keywords of `route`."""

    @property
    def expert_bytes(self) -> float:
        return self.experts.nbytes / self.experts.count

    def slots_held(self, tokens: int) -> float:
        """The slots that reach this rank's experts, under uniform routing."""
        return tokens * self.top_k * self.experts.count / self.experts.global_count

    def flops(self, tokens: int) -> float:
        experts = self.experts
        return (
            2 * self.slots_held(tokens) * experts.hidden * (experts.gate_up.shape[1] + experts.intermediate)
        )


def checkpoint_layer(
    source: str, revision: str | None, index: int | None, device: torch.device, input_precision: str
) -> Layer:
    """The routed experts of a checkpoint's layer; by default, of its first MoE layer."""
    from turnout.checkpoint.loader import Checkpoint

    checkpoint = Checkpoint(source, revision=revision)
    if index is None:
        index = next(iter(checkpoint.architecture.moe_layers), 0)
    loaded = checkpoint.layer(index, device, input_precision=input_precision)
    router = loaded.router
    # Shared experts may be folded in behind the routed ones.
    routed = loaded.experts._map(lambda held: held[: len(router.weight)])
    return Layer(source, f"layer {index} of the checkpoint", routed, router.top_k, router.options)


@dataclasses.dataclass(frozen=True)
class Call:
    layer: Layer
    x: Tensor
    logits: Tensor

    @functools.cached_property
    def choices(self) -> tuple[Tensor, Tensor]:
        return route(self.logits, self.layer.top_k, **self.layer.routing)

    def error(self, out: Tensor, input_precision: str) -> float:
        """The worst sampled row of `out`, against float64 from the logits onwards."""
        experts = self.layer.experts
        if input_precision != experts.input_precision:
            experts = dataclasses.replace(experts, input_precision=input_precision, input_scales=None)
        rows = self._checked_rows
        if input_precision not in self._expected:
            choices = _reference.route(self.logits[rows], self.layer.top_k, **self.layer.routing)
            self._expected[input_precision] = _reference.moe(self.x[rows], experts, *choices)
        return _reference.row_error(out[rows], self._expected[input_precision])

    @functools.cached_property
    def _checked_rows(self) -> list[int]:
        """Tokens that reach one of this rank's experts, if any does: the others' zeros prove little."""
        held = self.layer.experts.expert_map
        reached = [] if held is None else (held[self.choices[0]] >= 0).any(1).nonzero().flatten().tolist()
        tokens = reached or range(len(self.x))
        return [tokens[row] for row in checked_rows(len(tokens))]

    @functools.cached_property
    def _expected(self) -> dict[str, Tensor]:
        return {}


def timed_error(calls: list[Call], timing: Timing, input_precision: str = "native") -> float:
    if not timing.all_finite:
        return math.inf
    return calls[timing.steps[0]].error(timing.first_output, input_precision)


def random_calls(layer: Layer, tokens: int, count: int, dtype: torch.dtype, routing: str) -> list[Call]:
    """Each has activations and routing of its own. "zipf" favours the expert of rank r by 1 / r."""
    experts = layer.experts
    generator = torch.Generator(experts.device).manual_seed(tokens)
    x = torch.empty(count, tokens, experts.hidden, dtype=dtype, device=experts.device)
    logits = torch.empty(count, tokens, experts.global_count, dtype=torch.float32, device=experts.device)
    x.normal_(generator=generator)
    if routing == "zipf":
        # The top k of log(weight) plus Gumbel noise are k draws by weight, without replacement.
        ranks = torch.randperm(experts.global_count, device=experts.device, generator=generator) + 1
        logits = -(logits.exponential_(generator=generator) * ranks).log()
    else:
        logits.normal_(generator=generator)
    return [Call(layer, *inputs) for inputs in zip(x, logits, strict=True)]
