"""The C++ float64 reference for tensors on any device, and the accuracy that kernels promise against it."""

import math
from typing import Any

import torch
from torch import Tensor

from turnout import _arguments, _native
from turnout._ops.moe import moe as _moe
from turnout._ops.route import route as _route
from turnout._weights.experts import Experts

_TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1.5e-3}
_FP8_ROW_TOLERANCE = 6e-2
# Over fewer channels than this, rounding errors average out less.
_FEW_CHANNELS = 128
_WIDENED_AT_ONCE = 2**24


def moe(x: Tensor, experts: Experts, ids: Tensor, gates: Tensor, **options: Any) -> Tensor:
    """`moe` as float64 [T, H] on the host. From a GPU, only the experts that `ids` names are copied."""
    if experts.device.type != "cpu":
        experts = experts._select(touched(experts, ids)).to("cpu")
    return _native.reference_moe(
        x.cpu(), experts._handle(), ids.cpu(), gates.cpu(), **_with_defaults(_moe, options)
    )


def route(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    """`route` by float64 arithmetic, on the host."""
    if options.get("bias") is not None:
        options["bias"] = options["bias"].cpu()
    if options.get("padding") is not None:
        options["padding"] = _arguments.mask("padding", options["padding"].cpu())
    return _native.reference_route(logits.cpu(), top_k, out=None, **_with_defaults(_route, options))


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix.T in float64, on their own device."""
    parts = matrix.split(1 + _WIDENED_AT_ONCE // matrix.shape[1])
    return torch.cat([x.double() @ part.double().T for part in parts], 1)


def _with_defaults(operation: Any, options: dict[str, Any]) -> dict[str, Any]:
    defaults = operation.__kwdefaults__
    return {name: defaults[name] for name in defaults if name not in ("out", "workspace")} | options


def touched(experts: Experts, ids: Tensor) -> list[int]:
    """The local experts that these global ids reach, in order."""
    local = ids[(ids >= 0) & (ids < experts.global_count)].to(experts.device)
    if experts.expert_map is not None:
        local = experts.expert_map[local]
    return [expert for expert in local.unique().tolist() if 0 <= expert < experts.count]


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's L2 error over max(that row's norm, the RMS row norm). NaN counts as infinite."""
    if expected.numel() == 0:
        return 0.0
    errors = (actual.to(expected.device, torch.float64) - expected).norm(dim=-1)
    norms = expected.norm(dim=-1)
    relative = torch.where(errors == 0, 0.0, errors / norms.clamp(min=norms.square().mean().sqrt()))
    return math.inf if relative.isnan().any() else float(relative.max())


def tolerance(experts: Experts, dtype: torch.dtype) -> float:
    """The largest `row_error` that the kernels promise."""
    if experts.input_precision != "native":
        return _FP8_ROW_TOLERANCE
    return linear_tolerance(dtype, experts.hidden, experts.intermediate)


def linear_tolerance(dtype: torch.dtype, rows: int, columns: int) -> float:
    return _TOLERANCE[dtype] * (2 if min(rows, columns) < _FEW_CHANNELS else 1)
