"""The language model's head on `linear`, for few tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

import turnout
from turnout._layers.products import HOPPER_TOKENS
from turnout._weights.joining import MAX_ROWS
from turnout.integrations.vllm.step.products import ready_linear, token_limit


class HeadMethod(UnquantizedEmbeddingMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dim() == 2 and len(x) <= token_limit(HOPPER_TOKENS) and not torch.compiler.is_compiling():
            return ready_linear(x, turnout.Weight.dense(layer.weight.data[None]), bias=bias)
        logits: Tensor = super().apply(layer, x, bias)
        return logits


def take_head(owner: Any, dtype: torch.dtype) -> None:
    """Once the weights have loaded, if the model has a plain head."""
    head = getattr(owner, "lm_head", None)
    if head is None or type(getattr(head, "quant_method", None)) is not UnquantizedEmbeddingMethod:
        return
    fits = head.weight.dtype == dtype and head.weight.dim() == 2 and len(head.weight) <= MAX_ROWS
    # vLLM has tuned a kernel of its own for a few shapes.
    if fits and not getattr(head, "use_skinny_gemm", False):
        head.quant_method = HeadMethod()
