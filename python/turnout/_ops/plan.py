"""What a call will run, and why."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from turnout import _native
from turnout._weights.weight import checked

_Parameters = ParamSpec("_Parameters")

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
    except _native.KernelRefused as refused:
        return f'kernel "{kernel}" does not apply: {refused.reason}.'
    return None


def explainer(operation: Callable[_Parameters, object]) -> Callable[_Parameters, Plan]:
    """`explain_<operation>`, which takes the operation's arguments, less those about its outputs."""
    name, signature = f"explain_{operation.__name__}", inspect.signature(operation)
    inputs = [
        each for each in signature.parameters.values() if each.name not in ("out", "workspace", "return_lse")
    ]
    signature = signature.replace(parameters=inputs, return_annotation=Plan)

    def explain(*args: Any, **kwargs: Any) -> Plan:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        call.apply_defaults()
        if "weight" in call.arguments:
            call.arguments["weight"] = checked(call.arguments["weight"])._bound_handle()
        return public(getattr(_native, name)(None, **call.arguments))

    explain.__name__ = explain.__qualname__ = name
    explain.__module__ = operation.__module__
    explain.__doc__ = f"The plan of `{operation.__name__}`. It reads no tensor's data, and nothing runs."
    vars(explain)["__signature__"] = signature
    return explain
