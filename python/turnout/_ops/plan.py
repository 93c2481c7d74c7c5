"""What a call will run, and why."""

import dataclasses
from collections.abc import Callable

from turnout import _native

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
