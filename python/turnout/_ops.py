"""The public operations. They are for inference: no gradient flows through them."""

from torch import Tensor
from torch.compiler import is_compiling

from turnout import _arguments, _custom_ops, _launch
from turnout._weights import experts as _experts
from turnout._weights.experts import Experts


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


def moe(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    gates: Tensor,
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    gate_input: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """out[t] = sum over j of gates[t, j] * expert(ids[t, j], x[t]), on the current stream.

    Args:
        x: bf16 or fp16 [T, H].
        ids: int32 or int64 [T, k]. An id outside the experts' range adds nothing.
        gates: fp32, bf16 or fp16 [T, k].
        out: like `x`, and may be `x`.
        workspace: uint8, at least `explain(...).workspace_bytes` long, holding anything.
        gate_input: the gate scales the expert's input instead of its output.
        batch_invariant: a token's bits do not depend on the rest of its batch.
        kernel: forces the kernel of this name. One that does not apply is refused.
    """
    experts = _experts.checked(experts)
    if is_compiling():
        result = _custom_ops.moe(
            x.detach(), experts._key, ids, gates.detach(), gate_input, batch_invariant, kernel
        )
        return _custom_ops.deliver(result, out)
    options = _arguments.moe_options(gate_input, batch_invariant, kernel)
    return _launch.moe(x, experts, ids, gates, options, out, workspace)


def moe_from_logits(
    x: Tensor,
    experts: Experts,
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
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    gate_input: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """`route`, then `moe`, in as few launches as the plan can. It takes the options of both."""
    experts = _experts.checked(experts)
    if is_compiling():
        routing = (
            score,
            normalize,
            epsilon,
            None if bias is None else bias.detach(),
            groups,
            top_groups,
            scale,
        )
        result = _custom_ops.moe_from_logits(
            x.detach(), experts._key, logits.detach(), top_k, *routing, gate_input, batch_invariant, kernel
        )
        return _custom_ops.deliver(result, out)
    route_options = _arguments.route_options(score, normalize, epsilon, bias, groups, top_groups, scale)
    options = _arguments.moe_options(gate_input, batch_invariant, kernel)
    return _launch.moe_from_logits(x, experts, logits, top_k, route_options, options, out, workspace)
