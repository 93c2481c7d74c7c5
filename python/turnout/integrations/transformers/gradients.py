"""Refuses a backward pass, which would quietly go round Turnout's kernels by the residual connections."""

from typing import Any

import torch
from torch import Tensor


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        # A result that is returned as it came could not be changed in place.
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "Turnout is for inference: no gradient flows through its MoE layers or its attention."
        )


def refusing_gradients(result: Tensor, *inputs: Tensor | None) -> Tensor:
    """`result`, which a kernel made from `inputs`."""
    if torch.is_grad_enabled() and (
        wanted := [each for each in inputs if each is not None and each.requires_grad]
    ):
        result = _NoGradient.apply(result, *wanted)  # type: ignore[no-untyped-call]
    return result
