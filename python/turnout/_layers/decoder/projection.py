"""The linear layers of one input, with the residual add and the norm before them.

A step starts with PyTorch's lookup of the embeddings, and writes no weights. So all are `weight_ready`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turnout._layers.packed_product import dequantized, few_packed_tokens
from turnout._layers.products import Linear, few_tokens, product
from turnout._ops.linear import linear
from turnout._ops.norm import rms_norm
from turnout._weights.weight import Weight


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    def __call__(
        self, x: Tensor, out: Tensor | None, residual: Tensor | None = None, summed: Tensor | None = None
    ) -> Tensor:
        return rms_norm(x, self.weight, epsilon=self.epsilon, residual=residual, summed=summed, out=out)


class Projection:
    """Their outputs lie side by side. One matrix and few tokens take one launch."""

    def __init__(self, layers: Sequence[Linear], norm: Norm | None = None) -> None:
        self._layers, self._norm = layers, norm
        self._weights = [as_weight(matrix) for matrix, _ in layers]
        self._ends = list(itertools.accumulate(weight.shape[1] for weight in self._weights))
        self.width = self._ends[-1]
        self.few_tokens = min(_few_tokens(matrix) for matrix, _ in layers)
        self._first = (
            self._weights[0],
            layers[0][1],
            norm.weight if norm else None,
            norm.epsilon if norm else 0.0,
        )

    def __call__(
        self,
        x: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        summed: Tensor | None = None,
        normed: Tensor | None = None,
    ) -> Tensor:
        """The arguments are those of `linear`. `out` may be fp32."""
        if x.shape[0] > self.few_tokens:
            x = x if self._norm is None else self._norm(x, normed, residual, summed)
            return self._multiply(x, out, 0)
        weight, bias, norm, epsilon = self._first
        is_one = len(self._weights) == 1
        if not is_one and norm is not None and normed is None:
            normed = x.new_empty(x.shape)
        linear(
            x,
            weight,
            bias=bias,
            norm=norm,
            epsilon=epsilon,
            residual=residual,
            summed=summed,
            normed=normed,
            fp32_out=out.dtype is torch.float32,
            out=out if is_one else out[:, : self._ends[0]],
            weight_ready=True,
        )
        return out if is_one else self._multiply(x if normed is None else normed, out, 1)

    def _multiply(self, x: Tensor, out: Tensor, first: int) -> Tensor:
        """By the layers from `first` on, with no norm."""
        parts = out.tensor_split(self._ends[:-1], 1)
        for (matrix, bias), weight, part in list(zip(self._layers, self._weights, parts, strict=True))[
            first:
        ]:
            if len(x) <= _few_tokens(matrix):
                linear(x, weight, bias=bias, fp32_out=out.dtype is torch.float32, out=part, weight_ready=True)
                continue
            matrix = dequantized(x, matrix) if isinstance(matrix, Weight) else matrix
            if not x.dtype == matrix.dtype == out.dtype:
                part.copy_(product(x, matrix.to(x.dtype), bias))
            elif bias is None:
                torch.mm(x, matrix.T, out=part)
            else:
                torch.addmm(bias, x, matrix.T, out=part)
        return out


def _few_tokens(matrix: Tensor | Weight) -> int:
    return (few_packed_tokens if isinstance(matrix, Weight) else few_tokens)(matrix.device)


def as_weight(matrix: Tensor | Weight) -> Weight:
    return matrix if isinstance(matrix, Weight) else Weight.dense(matrix[None])
