"""The public operations. They are for inference: no gradient flows through them."""

import dataclasses
import operator

import torch
from torch import Tensor
from torch.compiler import is_compiling

from turnout import _arguments, _custom_ops, _launch, _native, _views
from turnout._ops.plan import H100, Plan, public
from turnout._tuning.choices import Choices
from turnout._weights import experts as _experts
from turnout._weights.experts import Experts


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


def explain(
    experts: Experts,
    tokens: int,
    top_k: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    gate_input: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Plan:
    """The plan of `moe` for `tokens` rows of `dtype`, with the same options. Nothing runs."""
    options = _arguments.moe_options(gate_input, batch_invariant, kernel)
    plan = _plan(None, _experts.checked(experts), tokens, top_k, dtype, options)
    choices = experts._choices
    if choices is None:
        return plan
    if options is not _arguments.DEFAULT_MOE_OPTIONS:
        return _noted(plan, choices, "is not used with kernel, batch_invariant or gate_input")
    tokens, top_k = operator.index(tokens), operator.index(top_k)
    size = max(plan.workspace_bytes, choices.workspace_bytes(tokens, top_k, dtype))
    note = choices.describe(tokens, top_k, dtype, plan.kernel)
    if choices.find(tokens, top_k, dtype):
        plan = _plan(None, experts, tokens, top_k, dtype, choices.options(tokens, top_k, dtype))
    if size > plan.workspace_bytes:
        note += f"\n  to serve every smaller batch too, the workspace is {size} bytes"
    return _noted(dataclasses.replace(plan, workspace_bytes=size), choices, note)


def _noted(plan: Plan, choices: Choices, note: str) -> Plan:
    return dataclasses.replace(plan, description=f"{plan}\ntuning:    {choices.tuning.name} {note}")


def explain_on_h100(
    experts: Experts,
    tokens: int,
    top_k: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    gate_input: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Plan:
    """`explain` for an H100 that need not be present. The experts may be anywhere, on meta too."""
    options = _arguments.moe_options(gate_input, batch_invariant, kernel)
    return _plan(H100, _experts.checked(experts, allow_meta=True), tokens, top_k, dtype, options)


def _plan(
    device: _native.DeviceFacts | None,
    experts: Experts,
    tokens: int,
    top_k: int,
    dtype: torch.dtype,
    options: _native.MoeOptions,
) -> Plan:
    if not isinstance(dtype, torch.dtype):
        raise _arguments.wrong_type("dtype", dtype, "torch.bfloat16 or torch.float16")
    problem = (
        experts._handle(),
        _arguments.integer("tokens", tokens),
        _arguments.integer("top_k", top_k),
        _views.dtype_code("dtype", dtype),
        options,
    )
    return public(_native.explain(*problem) if device is None else _native.explain_on(device, *problem))
