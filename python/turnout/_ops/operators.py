"""Each operation as one torch operator, derived from its public function's signature.

They serve torch.compile and torch.export only: a custom operator would add about 95 us to an eager call.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, cast, get_args

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from turnout import _arguments
from turnout._weights import experts, weight
from turnout._weights.experts import Experts
from turnout._weights.keys import BY_KEY
from turnout._weights.weight import Weight

Mutated = Annotated[Tensor, "mutated"]
"""Annotates a tensor that the operation updates in place."""
TensorPair = tuple[Tensor, Tensor]
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...]], Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")

# How an operator's schema spells each annotation. A mutated tensor needs an alias set of its own.
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Mutated: "Tensor({alias}!)",
    TensorPair: "Tensor[]",
    Experts: "SymInt",
    # Its key, then its shape, which the result's depends on.
    Weight: "SymInt[]",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
}
_SCHEMA_TYPES |= {annotation | None: f"{spelling}?" for annotation, spelling in _SCHEMA_TYPES.items()}


class _Thread(threading.local):
    is_in_operator = False
    interceptor: Interceptor | None = None


_thread = _Thread()


def is_tracing() -> bool:
    """False inside an operator, which calls the public function: export may run one while it traces."""
    if is_compiling():
        return is_dynamo_compiling() or not _thread.is_in_operator
    return _thread.interceptor is not None


@contextlib.contextmanager
def intercepted(interceptor: Interceptor | None) -> Iterator[None]:
    """This thread's operations hand it their function and arguments, and do not run."""
    before, _thread.interceptor = _thread.interceptor, interceptor
    try:
        yield
    finally:
        _thread.interceptor = before


def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    return cast(tuple[str, ...], cast(Any, function)._operator._parameters)


@contextlib.contextmanager
def inside_operator() -> Iterator[None]:
    _thread.is_in_operator = True
    try:
        yield
    finally:
        _thread.is_in_operator = False


def operator(fake: Callable[..., Any], sized_by_out: bool = False) -> Callable[[_Function], _Function]:
    """Defines `torch.ops.turnout.<name>` for a function, which it returns as it is.

    `fake` takes the function's arguments by name, and returns empty tensors like its results. The operator
    is functional: it takes neither `out` nor `workspace`. With `sized_by_out`, `fake` also gets `out_shape`.
    """

    def define(function: _Function) -> _Function:
        # Not in a global dict: Dynamo would miss the entries of a module that is first imported as it traces.
        vars(function)["_operator"] = _Operator(function, fake, sized_by_out)
        return function

    return define


def trace(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls the function's operator. `arguments` are all of the function's, in the order of its signature."""
    if not is_compiling() and _thread.interceptor is not None:
        return cast(_Result, _thread.interceptor(function, arguments))
    return cast(_Result, cast(Any, function)._operator.trace(arguments))


class _Operator:
    def __init__(self, function: Callable[..., Any], fake: Callable[..., Any], sized_by_out: bool) -> None:
        signature = inspect.signature(function, eval_str=True)
        annotations = {name: each.annotation for name, each in signature.parameters.items()}
        self._function, self._fake, self._sized_by_out = function, fake, sized_by_out
        self._parameters = tuple(annotations)
        self._may_fill_first = Tensor in get_args(annotations.pop("out", None))
        annotations.pop("workspace", None)
        self._experts = [name for name, annotation in annotations.items() if annotation is Experts]
        self._weights = [name for name, annotation in annotations.items() if annotation is Weight]
        types = {
            name: _SCHEMA_TYPES[each].format(alias=f"a{place}")
            for place, (name, each) in enumerate(annotations.items())
        }
        self._types = types | ({"out_shape": "SymInt[]?"} if sized_by_out else {})
        inputs = ", ".join(f"{spelling} {name}" for name, spelling in self._types.items())
        outputs = {None: "()", Tensor: "Tensor"}.get(signature.return_annotation, "Tensor[]")
        self._returns_list = outputs == "Tensor[]"
        mutated = [name for name, spelling in types.items() if "!" in spelling]
        # PyTorch cannot functionalise a mutating operator that returns a list, so its lse may be a dummy.
        self._always_pair = self._returns_list and bool(mutated)
        self._custom_op = torch.library.custom_op(
            f"turnout::{function.__name__}",
            self._run,
            mutates_args=mutated,
            schema=f"({inputs}) -> {'(Tensor, Tensor)' if self._always_pair else outputs}",
        )
        self._custom_op.register_fake(lambda *inputs: self._returned(fake(**self._named(inputs))))

    def trace(self, arguments: tuple[object, ...]) -> Any:
        given: dict[str, Any] = dict(zip(self._parameters, arguments, strict=True))
        out = given.get("out")
        if self._sized_by_out:
            given["out_shape"] = None if out is None else out.shape
        results = self._custom_op(*(self._packed(name, given[name]) for name in self._types))
        if not self._returns_list:
            return _deliver(results, out)
        if len(results) == 1 or (self._always_pair and not given["return_lse"]):
            return _deliver(results[0], out)
        if out is None or (self._may_fill_first and isinstance(out, Tensor)):
            out = out, None
        first, second = _arguments.tensor_pair("out", out, "to fill")
        return _deliver(results[0], first), _deliver(results[1], second)

    def _packed(self, name: str, value: Any) -> Any:
        """Inputs are detached, since the operator has no gradient and autograd would ask for one."""
        if name in self._experts:
            return experts.checked(value)._key
        if name in self._weights:
            return [weight.checked(value)._key, *value.shape]
        if self._types[name] == "bool" and not isinstance(value, torch.SymBool):
            return _arguments.flag(name, value)
        if self._types[name] == "Tensor[]":
            return [each.detach() for each in _arguments.tensor_pair(name, value, "in a tuple")]
        return value.detach() if isinstance(value, Tensor) and "!" not in self._types[name] else value

    def _named(self, inputs: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self._types, inputs, strict=True))

    def _returned(self, results: Any) -> Any:
        if not self._returns_list:
            return results
        if self._always_pair:
            return (results, results.new_empty(0)) if isinstance(results, Tensor) else tuple(results)
        return [results] if isinstance(results, Tensor) else list(results)

    def _run(self, *inputs: Any) -> Any:
        given = self._named(inputs)
        for name in self._experts:
            given[name] = BY_KEY[given[name]]
        for name in self._weights:
            given[name] = BY_KEY[given[name][0]]
        if given.get("out_shape") is not None:
            given["out"] = self._fake(**given)
        given.pop("out_shape", None)
        with inside_operator():
            return self._returned(self._function(**given))


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """`out` is filled by a copy, which must not cast or broadcast."""
    if out is None:
        return result
    if _arguments.tensor("out", out).dtype != result.dtype:
        raise TypeError(f"out is {out.dtype}; expected {result.dtype}.")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out is {list(out.shape)} on {out.device}; expected {list(result.shape)} on {result.device}."
        )
    return out.copy_(result)
