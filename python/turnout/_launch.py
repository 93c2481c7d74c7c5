"""The eager calls: allocate what the caller did not bring, then go straight to the binding."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout import _native
from turnout._arguments import integer, view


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
    return ids, gates
