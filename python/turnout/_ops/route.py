"""The choice of each token's experts from a router's logits."""

import torch
from torch import Tensor

from turnout import _arguments, _native
from turnout._ops.operators import TensorPair, is_tracing, operator, trace


def _ids_and_gates(logits: Tensor, top_k: int, **_: object) -> TensorPair:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@operator(_ids_and_gates)
def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    epsilon: float = 0.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    padding: Tensor | None = None,
    out: TensorPair | None = None,
) -> TensorPair:
    """Chooses `top_k` experts for each token, best first. The lower id wins a tie, and NaN ranks last.

    Args:
        logits: bf16, fp16 or fp32 [T, E].
        score: "softmax", "sigmoid" or "sqrt_softplus", computed in fp32.
        normalize: divides the chosen scores by their sum plus `epsilon`.
        bias: fp32 [E], added to the scores for the choice only.
        groups, top_groups: chooses only among the best `top_groups` of `groups` equal runs of experts.
            A group ranks by its best score; with a bias, by the sum of its best two.
        scale: multiplies the gates last.
        padding: bool [T]. A token for which it is True gets ids of -1 and gates of 0.
        out: (ids, gates) to write to.

    Returns:
        (ids, gates): int32 and fp32 [T, top_k].
    """
    arguments = logits, top_k, score, normalize, epsilon, bias, groups, top_groups, scale
    if is_tracing():
        return trace(route, *arguments, padding, out)
    return _native.route(*arguments, _arguments.mask("padding", padding), out)
