"""The calls as torch operators. They serve torch.compile only: eager calls cannot afford the dispatcher."""

import torch
from torch import Tensor

from turnout import _arguments, _launch
from turnout._weights.experts import BY_KEY


@torch.library.custom_op("turnout::route", mutates_args=())
def route(
    logits: Tensor,
    top_k: int,
    score: str,
    normalize: bool,
    epsilon: float,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    options = _arguments.route_options(score, normalize, epsilon, bias, groups, top_groups, scale)
    return _launch.route(logits, top_k, options)


@torch.library.custom_op("turnout::moe", mutates_args=())
def moe(
    x: Tensor,
    experts_key: int,
    ids: Tensor,
    gates: Tensor,
    gate_input: bool,
    batch_invariant: bool,
    kernel: str | None,
) -> Tensor:
    options = _arguments.moe_options(gate_input, batch_invariant, kernel)
    return _launch.moe(x, BY_KEY[experts_key], ids, gates, options)


@torch.library.custom_op("turnout::moe_from_logits", mutates_args=())
def moe_from_logits(
    x: Tensor,
    experts_key: int,
    logits: Tensor,
    top_k: int,
    score: str,
    normalize: bool,
    epsilon: float,
    bias: Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
    gate_input: bool,
    batch_invariant: bool,
    kernel: str | None,
) -> Tensor:
    route_options = _arguments.route_options(score, normalize, epsilon, bias, groups, top_groups, scale)
    options = _arguments.moe_options(gate_input, batch_invariant, kernel)
    return _launch.moe_from_logits(x, BY_KEY[experts_key], logits, top_k, route_options, options, None, None)


@route.register_fake
def _choices_like(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _rows_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


moe.register_fake(_rows_like)
moe_from_logits.register_fake(_rows_like)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """The operators are functional, so `out` is filled by a copy, which must not cast or broadcast."""
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"out is {out.dtype}; expected {result.dtype}.")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out is {list(out.shape)} on {out.device}; expected {list(result.shape)} on {result.device}."
        )
    return out.copy_(result)
