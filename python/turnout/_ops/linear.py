"""A linear layer for few tokens, with the small steps before it."""

import torch
from torch import Tensor

from turnout import _native
from turnout._ops.operators import Mutated, is_tracing, operator, trace
from turnout._ops.plan import explainer
from turnout._weights.weight import Weight, checked


def _result(x: Tensor, weight: list[int], fp32_out: bool, **_: object) -> Tensor:
    _key, _matrices, rows, _columns = weight
    return x.new_empty((*x.shape[:-1], rows), dtype=torch.float32 if fp32_out else x.dtype)


@operator(_result)
def linear(
    x: Tensor,
    weight: Weight,
    *,
    bias: Tensor | None = None,
    norm: Tensor | None = None,
    epsilon: float = 1e-6,
    residual: Tensor | None = None,
    pending: Tensor | None = None,
    summed: Mutated | None = None,
    normed: Mutated | None = None,
    activation: str | None = None,
    fp32_out: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    batch_invariant: bool = False,
    weight_ready: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """out[t] = weight @ x[t] + bias, for few tokens at the speed of reading the weight: [T, N].

    Args:
        x: bf16 or fp16 [T, K].
        weight: one matrix [N, K], in any format. With E matrices, x is [T, E, K] and the result [T, E, N];
            that takes no bias, norm or activation.
        bias: floating [N], or [T, N], which may be `out`.
        norm: x goes through `rms_norm` first, with these weights and the four arguments that follow.
        normed: where to write that norm's result, if it is needed too.
        activation: with "silu", x is [T, 2K], gate and up, and the product's input is silu(gate) * up.
        fp32_out: the result is fp32, and not of x's dtype.
        workspace: uint8, at least `explain_linear(...).workspace_bytes` long, holding anything.
        batch_invariant: a token's bits do not depend on the rest of its batch.
        weight_ready: promises that the weight was last written before the latest launch on the stream that is
            not Turnout's. A GPU can then load it while the calls before this one still run.
        kernel: forces the kernel of this name. One that does not apply is refused.
    """
    steps = bias, norm, epsilon, residual, pending, summed, normed, activation
    options = *steps, fp32_out, out, workspace, batch_invariant, weight_ready, kernel
    if is_tracing():
        return trace(linear, x, weight, *options)
    return _native.linear(x, checked(weight)._bound_handle(), *options)


explain_linear = explainer(linear)
