"""What a CUDA graph is to a GPU, for the CPU: the calls of a function, to repeat without its Python.

Each product flushes the core's caches, so Python that takes 5 us in a loop takes 25 us between two of them.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from turnout import _native
from turnout._ops.operators import intercepted, parameters_of
from turnout._weights.experts import Experts
from turnout._weights.weight import Weight

# The binding takes these operations' arguments as they come, with a handle for a Weight or Experts.
_DIRECT = ("linear", "rms_norm", "rope_attention", "rope_write_mla", "mla", "moe", "moe_from_logits")


class Recording:
    """Runs `function` once. As for a graph, it must not read a tensor's values on the host."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._calls: list[Callable[[], object]] = []
        self._borrowed: list[_native.Borrowed] = []
        self._torch = _TorchCalls(self._calls)
        with intercepted(self._record), self._torch:
            function()

    def is_valid(self) -> bool:
        """Not once a weight's storage has moved, since a handle holds bare addresses."""
        return not any(map(_native.Borrowed.moved, self._borrowed))

    def replay(self) -> None:
        """On the same tensors, with the values that they have now."""
        for call in self._calls:
            call()

    def _record(self, operation: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        given = dict(zip(parameters_of(operation), arguments, strict=True))
        self._torch.is_paused = True
        try:
            with intercepted(None):
                result = operation(**given)
        finally:
            self._torch.is_paused = False
        is_tuned = "experts" in given and given["experts"]._choices is not None
        if operation.__name__ in _DIRECT and not is_tuned and given.get("padding") is None:
            handles = map(self._for_binding, (given | {"out": result}).values())
            self._calls.append(functools.partial(getattr(_native, operation.__name__), *handles))
        else:
            self._calls.append(functools.partial(_repeat, functools.partial(operation, **given), result))
        return result

    def _for_binding(self, argument: object) -> object:
        if not isinstance(argument, Weight | Experts):
            return argument
        assert argument._bound is not None
        handle, borrowed = argument._bound
        self._borrowed.append(borrowed)
        return handle


class _TorchCalls(TorchDispatchMode):
    """Views and new memory are left out: the recorded calls keep those that they use."""

    is_paused = False

    def __init__(self, calls: list[Callable[[], object]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls = calls

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(function, *args, **kwargs or {})
        result = call()
        if not (self.is_paused or function.is_view or "empty" in function.__name__):
            self._calls.append(
                call if function._schema.is_mutable else functools.partial(_repeat, call, result)
            )
        return result


def _repeat(call: Callable[[], Any], result: Any) -> None:
    """Later calls read the first result's memory."""
    found = call()
    if result is not None:
        for old, new in [(result, found)] if isinstance(result, Tensor) else zip(result, found, strict=True):
            if new is not old:
                old.copy_(new)
