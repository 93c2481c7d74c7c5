"""A single token's MoE block in two launches: the norm, the router and the sort; and then the experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from turnout import _arguments, _native
from turnout._ops.moe import moe_from_logits
from turnout._ops.operators import is_tracing
from turnout._weights.experts import Experts

_DEFAULTS = {
    name: each
    for name, each in (moe_from_logits.__kwdefaults__ or {}).items()
    if name not in ("out", "workspace")
}


def try_routed_token(
    x: Tensor,
    norm: tuple[Tensor, float],
    residuals: tuple[Tensor | None, Tensor | None],
    router: tuple[Tensor, Tensor | None],
    experts: Experts,
    top_k: int,
    outputs: tuple[Tensor, Tensor, Tensor],
    after_router: Callable[[], object] | None = None,
    shared: Experts | None = None,
    **options: Any,
) -> bool:
    """`linear` with a norm, and then `moe_from_logits`. False, with nothing done, means to call those.

    Args:
        norm: its weights and epsilon.
        residuals: `residual` and `summed`.
        router: its matrix, ready as under `weight_ready`, and its bias.
        outputs: `normed`, the logits and the result. Autograd is not told of the writes.
        after_router: called between the two launches. The first product of a shared expert that cannot be
            `shared` belongs there, where its weights load while the router runs.
        shared: one expert whose output is added, in the experts' own launch. It and they must be dense bf16.
        options: those of `moe_from_logits`.
    """
    matrix = router[0]
    if (
        len(x) != 1
        or not x.is_cuda
        or experts._choices
        or is_tracing()
        or matrix.dtype != x.dtype
        or not matrix.is_contiguous()
    ):
        return False
    normed, logits, out = outputs
    options = _DEFAULTS | options | {"padding": _arguments.mask("padding", options.get("padding"))}
    extras = None if shared is None else shared._handle(), after_router
    return _native.try_router_and_moe(
        x, *norm, *residuals, *router, normed, experts._handle(), logits, top_k, out, *extras, **options
    )
