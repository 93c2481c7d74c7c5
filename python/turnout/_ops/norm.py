"""RMSNorm, with the residual add before it."""

from torch import Tensor

from turnout import _native
from turnout._ops.operators import Mutated, is_tracing, operator, trace


@operator(lambda x, **_: x.new_empty(x.shape))
def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    epsilon: float = 1e-6,
    residual: Tensor | None = None,
    pending: Tensor | None = None,
    summed: Mutated | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """h * weight / sqrt(mean(h ** 2) + epsilon) for each row, where h is x, plus any residual stream.

    Args:
        x: bf16 or fp16 [T, H], H a multiple of 8.
        weight: x's dtype [H].
        residual: like `x`. It is added first, in fp32.
        pending: like `x`. An earlier update that `residual` still lacks, and that is added to it before x is.
        summed: where to write the sum, rounded. It may be `residual`, `pending` or `x`.
        out: like `x`, and may be `x`.
    """
    arguments = x, weight, epsilon, residual, pending, summed, out
    return trace(rms_norm, *arguments) if is_tracing() else _native.rms_norm(*arguments)
