"""Finds what a stock experts module computes, by running its own code on small weights.

Its gate is arbitrary Python, which neither its flags nor its config determine. So a few values give each of
Turnout's activations its parameters, and the one that then agrees with the module on a wide grid is taken.
"""

import dataclasses
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from turnout import _reference
from turnout._weights.experts import Experts
from turnout._weights.weight import Weight

_CHANNELS = 8
# Past any clamp or soft cap, and short of every one.
_HUGE, _TINY = 2.0**40, 2.0**-12
# Exact in bf16, and from the linear part of any activation to beyond any limit.
_MAGNITUDES = (*(step * 2.0**power for power in range(-5, 9) for step in (1, 1.5)), 2.0**12, 2.0**16, 2.0**30)
# Some gates compute in fp32. The nearest two activations, the GELUs, differ by 3e-4.
_TOLERANCE = 2e-5
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


class DeclinedError(ValueError):
    """Why Turnout does not run a module."""


class Tensors(NamedTuple):
    """A module's parameters, in its own orientation."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None


def takes_interface(module: nn.Module) -> bool:
    """Whether its class has transformers' `use_experts_implementation`."""
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed"))


def tensor_names(module: Any) -> tuple[str, ...]:
    """In the order of `Tensors`."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return first, "down_proj", f"{first}_bias", "down_proj_bias", f"{first}_scale_inv", "down_proj_scale_inv"


def tensors_of(module: Any) -> Tensors:
    """As they are in this call: peft and tensor parallelism swap them."""
    found: list[Any] = [getattr(module, name, None) for name in tensor_names(module)]
    return Tensors(*found)


@dataclasses.dataclass(frozen=True)
class Form:
    """The options of `Experts`, and whether the module's matrices are [K, N]."""

    activation: str
    gate_layout: str
    limit: float | None = None
    alpha: float | None = None
    transposed: bool = False

    def experts(self, gate_up: Weight, down: Weight, **options: Any) -> Experts:
        return Experts(
            gate_up,
            down,
            activation=self.activation,
            gate_layout=self.gate_layout,
            limit=self.limit,
            alpha=self.alpha,
            **options,
        )

    def dense(self, tensors: Tensors, **options: Any) -> Experts:
        weights = (Weight.dense(each.mT if self.transposed else each) for each in tensors[:2])
        return self.experts(
            *weights, gate_up_bias=tensors.gate_up_bias, down_bias=tensors.down_bias, **options
        )

    def __str__(self) -> str:
        parts = [self.activation]
        parts += [f"{name} {value:g}" for name in ("limit", "alpha") if (value := getattr(self, name))]
        parts += {"none": ["no gate"], "interleaved": ["interleaved"]}.get(self.gate_layout, [])
        return ", ".join(parts)


def stand_in(module: Any, tensors: Tensors) -> Any:
    """The module's code and settings over other tensors."""
    twin: Any = object.__new__(parametrize.type_before_parametrizations(module))
    vars(twin).update(vars(module), _parameters={}, _buffers={}, _modules=dict(_children(module)))
    for name, tensor in zip(tensor_names(module), tensors, strict=True):
        vars(twin)[name] = tensor
    return twin


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A parametrisation only changes the tensors."""
    return [(name, child) for name, child in module.named_children() if name != "parametrizations"]


def settings(module: nn.Module) -> list[object]:
    """All that the probe's finding rests on. It holds while each of these is the same object."""
    found: list[object] = [parametrize.type_before_parametrizations(module)]
    for name, value in vars(module).items():
        if name not in _MODULE_INTERNALS:
            # One such as accelerate's `forward` holds the module, which a finding must not keep alive.
            found += name, weakref.ref(value) if type(value).__weakrefoffset__ else value
    for _, child in _children(module):
        found += *settings(child), bool(child._forward_pre_hooks or child._forward_hooks)
    return found


def find_form(module: Any) -> Form:
    """Raises `DeclinedError` if Turnout has no match. It reads none of the module's weights."""
    known = tensor_names(module)
    for name, _ in itertools.chain(module.named_parameters(), module.named_buffers()):
        # Static scales of FP8 inputs mean nothing to inputs of 16 bits.
        if not (name in known or name.startswith("parametrizations.") or name.endswith("_activation_scale")):
            raise DeclinedError(f"it has a tensor {name}, which Turnout does not apply")
    for name, child in _children(module):
        if any(each._forward_hooks or each._forward_pre_hooks for each in child.modules()):
            raise DeclinedError(f"its {name} has a hook, which Turnout would not call")
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            form = _match_gate(module)
            _check_whole(module, form)
    except DeclinedError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise DeclinedError(f"trying it on small weights gave {cause}") from error
    return form


def _run(module: Any, function: Callable[..., Tensor], tensors: Tensors, x: Tensor, *slots: Tensor) -> Tensor:
    twin = stand_in(module, Tensors(*(None if each is None else each.double() for each in tensors)))  # type: ignore[arg-type]
    twin.num_experts = len(tensors.down)
    ids, gates = slots
    return function(twin, x.double(), ids, gates.double())


def _tensors(module: Any, gate_up: Tensor, down: Tensor, make_bias: Callable[..., Tensor]) -> Tensors:
    """From matrices of [E, N, K]."""
    biases = [make_bias(each.shape[:2]).float() for each in (gate_up, down) if module.has_bias]
    weights = [(each.mT if module.is_transposed else each).float() for each in (gate_up, down)]
    return Tensors(*weights, *biases)


def _match_gate(module: Any) -> Form:
    """With identities for matrices, the layer is its activation."""
    width = 2 * _CHANNELS
    rows = width if module.has_gate else _CHANNELS
    tensors = _tensors(module, torch.eye(rows, width)[None], torch.eye(width, _CHANNELS)[None], torch.zeros)

    def slots(x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros(len(x), 1, dtype=torch.int64), torch.ones(len(x), 1, dtype=torch.float32)

    def stock(x: Tensor) -> Tensor:
        return _run(module, ALL_EXPERTS_FUNCTIONS["batched_mm"], tensors, x, *slots(x))

    values = torch.tensor([0, *_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.bfloat16)
    pairs = torch.cartesian_prod(values, values)
    gate, up = torch.cat((pairs, pairs[: -len(pairs) % _CHANNELS])).T.reshape(2, -1, _CHANNELS)
    # In fp32, 1 + erf(g) is lost in the lower tail, and `up` multiplies what is lost.
    floor = (up.double().abs() + 1 if module.has_gate else torch.ones_like(up)) * _TOLERANCE / 10
    for layout in ("separated", "interleaved") if module.has_gate else ("none",):

        def at(gate: float, up: float, layout: str = layout) -> Tensor:
            ones = torch.ones(1, _CHANNELS, dtype=torch.float64)
            return stock(_rows(gate * ones, up * ones, layout))[0, 0]

        x = _rows(gate, up, layout)
        expected = stock(x)[:, :_CHANNELS]
        for form in _candidates(at, layout, module.is_transposed):
            actual = _reference.moe(x, form.dense(tensors), *slots(x))[:, :_CHANNELS]
            if ((actual - expected).abs() <= _TOLERANCE * expected.abs() + floor).all():
                return form
    raise DeclinedError(
        "what it computes between and after its two projections is none of Turnout's activations"
    )


def _rows(gate: Tensor, up: Tensor, layout: str) -> Tensor:
    return torch.stack((gate, up), 2 if layout == "interleaved" else 1).flatten(1)


def _candidates(at: Callable[[float, float], Tensor], layout: str, transposed: bool) -> Iterator[Form]:
    """Each activation, with the parameters that it would need to give the values of `at(gate, up)`."""
    gated = layout != "none"
    # Without a gate, only a clamp before SiLU, a GELU or ReLU² is left to find, and no model has one.
    limit = _parameter(_TINY * at(1, _HUGE) / at(1, _TINY)) if gated else None
    guesses: list[tuple[str, float | None, float | None]] = [
        (name, limit, None) for name in ("silu", "gelu", "gelu_tanh", "relu2")
    ]
    if limit is not None:
        guesses.append(("swiglu_step", limit, None))
    if (cap := _parameter(at(_HUGE, _TINY) / (_TINY if gated else 1))) and (limit or not gated):
        guesses.append(("situ", limit, cap))
    if gated and (slope := _parameter(2 * torch.logit(2 * at(0.5, 0)))):
        guesses.append(("swiglu_oai", _parameter(at(1, _HUGE) / at(1, 0) - 1) or math.inf, slope))
    for activation, limit, alpha in guesses:
        yield Form(activation, layout, limit, alpha, transposed)


def _parameter(measured: Tensor) -> float | None:
    """Rounded to the digits that fp32 keeps. None if it is no positive number, or is a bound never met."""
    return float(f"{float(measured):.6g}") if 0 < measured < _HUGE / 4 else None


def _check_whole(module: Any, form: Form) -> None:
    """Random matrices that are not square, with biases and gates, through both of transformers' own paths."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: Any) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=torch.float32)

    # At one width alone, gate and up rows that alternate in blocks of that width would pass for two halves.
    experts, hidden, channels, tokens = 3, 3 * _CHANNELS, 5 * _CHANNELS, 12
    rows = channels * (2 if module.has_gate else 1)
    tensors = _tensors(module, random(experts, rows, hidden), random(experts, hidden, channels), random)
    x = (random(tokens, hidden) * torch.logspace(-2, 2, tokens)[:, None]).bfloat16()
    slots = random(tokens, experts).argsort()[:, :2], random(tokens, 2)
    ours = _reference.moe(x, form.dense(tensors), *slots)
    functions = [ALL_EXPERTS_FUNCTIONS["batched_mm"]]
    if tensors_of(module).down_scales is None:  # The loop of FP8 experts takes only FP8.
        functions.append(_own_loop(module))
    for function in functions:
        expected = _run(module, function, tensors, x, *slots)
        if not ((ours - expected).norm(dim=1) <= 10 * _TOLERANCE * expected.norm(dim=1) + 1e-9).all():
            raise DeclinedError(f"its gate is {form}, but its whole forward pass computes something else")


def _own_loop(module: nn.Module) -> Callable[..., Tensor]:
    """What "eager" runs: the forward pass that transformers' decorator wraps."""
    forwards = (vars(each).get("forward") for each in type(module).__mro__)
    decorated: Any = next(each for each in forwards if hasattr(each, "__wrapped__"))
    loop: Callable[..., Tensor] = inspect.unwrap(decorated)
    return loop
