"""What a call will run, and why."""

import dataclasses
import operator
from collections.abc import Callable

import torch

from turnout import _arguments, _native, _views
from turnout._tuning.choices import Choices
from turnout._weights import experts as _experts
from turnout._weights.experts import Experts

CPU = _native.DeviceFacts(is_gpu=False, compute_capability=0, multiprocessors=0, shared_bytes=0)
H100 = _native.DeviceFacts(is_gpu=True, compute_capability=90, multiprocessors=132, shared_bytes=227 * 1024)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Print it for the launches, the workspace's layout, and why each other kernel was passed over."""

    kernel: str
    workspace_bytes: int
    """Serves the call with the same options, for this many tokens or fewer."""
    description: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.description


def public(plan: _native.Plan) -> Plan:
    return Plan(plan.kernel, plan.workspace_bytes, plan.description)


def refusal(plan_for: Callable[..., Plan], kernel: str | None) -> str | None:
    """Why `plan_for(kernel=kernel)` cannot take that kernel, or None. Any other fault is raised."""
    try:
        plan_for(kernel=kernel)
    except ValueError as error:
        if "does not apply" not in str(error):
            raise
        return str(error).partition(": ")[2]
    return None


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
