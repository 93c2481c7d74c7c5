"""The choice of experts."""

from torch import Tensor
from torch.compiler import is_compiling

from turnout import _arguments, _custom_ops, _launch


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
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses `top_k` experts for each token, best first. The lower id wins a tie, and NaN ranks last.

    Args:
        logits: bf16, fp16 or fp32 [T, E].
        score: "softmax", "sigmoid" or "sqrt_softplus", computed in fp32.
        normalize: divides the chosen scores by their sum plus `epsilon`.
        bias: fp32 [E], added to the scores for the choice only.
        groups, top_groups: chooses only among the best `top_groups` of `groups` equal runs of experts.
            A group ranks by its best score; with a bias, by the sum of its best two.
        scale: multiplies the gates last.
        out: (ids, gates) to write to.

    Returns:
        (ids, gates): int32 and fp32 [T, top_k].
    """
    if out is not None:
        out = _arguments.tensor_pair("out", out, "(ids, gates)")
    if is_compiling():
        bias = None if bias is None else bias.detach()
        ids, gates = _custom_ops.route(
            logits.detach(), top_k, score, normalize, epsilon, bias, groups, top_groups, scale
        )
        ids_out, gates_out = (None, None) if out is None else out
        return _custom_ops.deliver(ids, ids_out), _custom_ops.deliver(gates, gates_out)
    options = _arguments.route_options(score, normalize, epsilon, bias, groups, top_groups, scale)
    return _launch.route(logits, top_k, options, out)
