"""The eager calls: they go straight to the binding."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout import _native
from turnout._arguments import DEFAULT_MOE_OPTIONS, integer
from turnout._views import mark_written, view
from turnout._weights.experts import Experts


def route(
    logits: Tensor, top_k: int, options: _native.RouteOptions, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    logits_view = view("logits", logits)
    top_k = integer("top_k", top_k)
    if out is None:
        # A top_k out of range is C++'s to refuse, so it must not fail here as a size.
        shape = (*logits.shape[:1], min(max(top_k, 0), _native.max_top_k))
        out = logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)
    ids, gates = out
    _native.route(logits_view, top_k, view("ids", ids), view("gates", gates), options)
    mark_written(ids, gates)
    return ids, gates


def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    gates: Tensor,
    options: _native.MoeOptions,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    if experts._choices is not None and options is DEFAULT_MOE_OPTIONS and _is_matrix(x) and _is_matrix(ids):
        options = experts._choices.options(x.shape[0], ids.shape[1], x.dtype)
    result = _native.moe(x, experts._handle(), ids, gates, options, out, workspace)
    if out is not None or workspace is not None:
        mark_written(out, workspace)
    return result


def moe_from_logits(
    x: Tensor,
    experts: Experts,
    logits: Tensor,
    top_k: int,
    route_options: _native.RouteOptions,
    options: _native.MoeOptions,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    top_k = integer("top_k", top_k)
    if experts._choices is not None and options is DEFAULT_MOE_OPTIONS and _is_matrix(x):
        options = experts._choices.options(x.shape[0], top_k, x.dtype)
    result = _native.moe_from_logits(
        x, experts._handle(), logits, top_k, route_options, options, out, workspace
    )
    if out is not None or workspace is not None:
        mark_written(out, workspace)
    return result


def _is_matrix(value: Tensor) -> bool:
    """Anything else is the binding's to refuse."""
    return isinstance(value, Tensor) and value.ndim == 2
