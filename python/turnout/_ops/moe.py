"""The routed experts of a mixture-of-experts layer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor

from turnout import _arguments, _native, _views
from turnout._ops.operators import is_tracing, operator, trace
from turnout._ops.plan import H100, Plan, public
from turnout._weights.experts import Experts, checked


def _like_x(x: Tensor, **_: object) -> Tensor:
    return x.new_empty(x.shape)


@operator(_like_x)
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
    options = gate_input, batch_invariant, kernel
    if is_tracing():
        return trace(moe, x, experts, ids, gates, out, workspace, *options)
    if checked(experts)._choices and _are_defaults(options) and _is_matrix(ids):
        options = _forcing(_tuned_kernel(experts, x, ids.shape[1]))
    return _native.moe(x, experts._handle(), ids, gates, out, workspace, *options)


@operator(_like_x)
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
    padding: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    gate_input: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Tensor:
    """`route`, then `moe`, in as few launches as the plan can. It takes the options of both."""
    arguments = logits, top_k, score, normalize, epsilon, bias, groups, top_groups, scale
    options = gate_input, batch_invariant, kernel
    if is_tracing():
        return trace(moe_from_logits, x, experts, *arguments, padding, out, workspace, *options)
    if checked(experts)._choices and _are_defaults(options):
        options = _forcing(_tuned_kernel(experts, x, _arguments.integer("top_k", top_k)))
    padding = _arguments.mask("padding", padding)
    return _native.moe_from_logits(x, experts._handle(), *arguments, padding, out, workspace, *options)


# The fields of `MoeOptions`, in the binding's order.
_DEFAULTS = {
    name: each for name, each in (moe.__kwdefaults__ or {}).items() if name not in ("out", "workspace")
}
_CHECKS: dict[type, Callable[[str, Any], object]] = {
    bool: _arguments.flag,
    int: _arguments.integer,
    float: _arguments.real,
    str: _arguments.string,
}


@functools.cache
def _forcing(kernel: str | None) -> tuple[Any, ...]:
    """The options of a call that sets only `kernel`."""
    return tuple((_DEFAULTS | {"kernel": kernel}).values())


def _are_defaults(options: tuple[Any, ...]) -> bool:
    """A tuning was timed with no option set, so it serves only such calls.

    The types are checked here, since the binding never sees options that a tuning replaces.
    """
    return all(map(is_, options, _forcing(None))) or all(map(_is_default, _DEFAULTS, options))


def _is_default(name: str, given: Any) -> bool:
    if given is (default := _DEFAULTS[name]):
        return True
    if name == "kernel":
        return not _arguments.string(name, given)
    return type(default) in _CHECKS and _CHECKS[type(default)](name, given) == default


def _is_matrix(value: Tensor) -> bool:
    """The binding refuses anything else, with the better message."""
    return isinstance(value, Tensor) and value.ndim == 2


def _tuned_kernel(experts: Experts, x: Tensor, top_k: int) -> str | None:
    choice = experts._choices.find(x.shape[0], top_k, x.dtype) if experts._choices and _is_matrix(x) else None
    return choice.kernel if choice else None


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
    options = gate_input, batch_invariant, kernel
    plan = _plan(None, checked(experts), tokens, top_k, dtype, *options)
    choices = experts._choices
    if choices is None:
        return plan
    if not _are_defaults(options):
        first, *others = _DEFAULTS
        note = f"is not used with {', '.join(reversed(others))} or {first}"
    else:
        tokens, top_k = _arguments.integer("tokens", tokens), _arguments.integer("top_k", top_k)
        size = max(plan.workspace_bytes, choices.workspace_bytes(tokens, top_k, dtype))
        note = choices.describe(tokens, top_k, dtype, plan.kernel)
        if choice := choices.find(tokens, top_k, dtype):
            plan = _plan(None, experts, tokens, top_k, dtype, *_forcing(choice.kernel))
        if size > plan.workspace_bytes:
            note += f"\n  to serve every smaller batch too, the workspace is {size} bytes"
        plan = dataclasses.replace(plan, workspace_bytes=size)
    return dataclasses.replace(plan, description=f"{plan}\ntuning:    {choices.tuning.name} {note}")


def explain_on_h100(experts: Experts, tokens: int, top_k: int, **options: Any) -> Plan:
    """`explain` for an H100 that need not be present. The experts may be anywhere, on meta too."""
    call = inspect.signature(explain).bind(checked(experts, allow_meta=True), tokens, top_k, **options)
    call.apply_defaults()
    return _plan(H100, *call.arguments.values())


def _plan(
    device: _native.DeviceFacts | None,
    experts: Experts,
    tokens: int,
    top_k: int,
    dtype: torch.dtype,
    *options: Any,
) -> Plan:
    if not isinstance(dtype, torch.dtype):
        raise _arguments.wrong_type("dtype", dtype, "torch.bfloat16 or torch.float16")
    return public(
        _native.explain(device, experts._handle(), tokens, top_k, _views.dtype_code("dtype", dtype), *options)
    )
