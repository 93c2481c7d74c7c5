"""The eager calls: allocate what the caller did not bring, then go straight to the binding."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout import _native
from turnout._arguments import current_stream, integer, view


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
    _native.route(
        logits_view, top_k, view("ids", ids), view("gates", gates), options, current_stream(logits_view)
    )
    return ids, gates


def moe(
    x: Tensor,
    experts: _native.Experts,
    ids: Tensor,
    gates: Tensor,
    options: _native.MoeOptions,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    x, x_view = _aligned("x", x)
    ids_view = view("ids", ids)
    if workspace is None:
        workspace = _new_workspace(x, x_view, experts, ids.shape[-1] if ids.dim() else 0, options)
    result, result_view = _result(x, out)
    _native.moe(
        x_view,
        experts,
        ids_view,
        view("gates", gates),
        result_view,
        view("workspace", workspace),
        options,
        current_stream(x_view),
    )
    return result if out is None or result is out else out.copy_(result)


def moe_from_logits(
    x: Tensor,
    experts: _native.Experts,
    logits: Tensor,
    top_k: int,
    route_options: _native.RouteOptions,
    options: _native.MoeOptions,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    x, x_view = _aligned("x", x)
    top_k = integer("top_k", top_k)
    if workspace is None:
        workspace = _new_workspace(x, x_view, experts, top_k, options)
    result, result_view = _result(x, out)
    _native.moe_from_logits(
        x_view,
        experts,
        view("logits", logits),
        top_k,
        result_view,
        view("workspace", workspace),
        route_options,
        options,
        current_stream(x_view),
    )
    return result if out is None or result is out else out.copy_(result)


def _aligned(name: str, rows: Tensor) -> tuple[Tensor, _native.View]:
    rows_view = view(name, rows)
    if rows_view.has_aligned_rows:
        return rows, rows_view
    rows = rows.clone(memory_format=torch.contiguous_format)
    return rows, view(name, rows)


def _result(x: Tensor, out: Tensor | None) -> tuple[Tensor, _native.View]:
    if out is not None:
        return _aligned("out", out)
    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    return result, view("out", result)


def _new_workspace(
    x: Tensor, x_view: _native.View, experts: _native.Experts, top_k: int, options: _native.MoeOptions
) -> Tensor:
    try:
        size = _native.workspace_bytes(
            experts, x.shape[0] if x.ndim == 2 else 0, top_k, x_view.dtype, options
        )
    except (TypeError, ValueError):
        size = 0  # The call itself then fails, and names the argument at fault.
    return x.new_empty(size, dtype=torch.uint8)
