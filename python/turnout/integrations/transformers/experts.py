"""`experts_implementation="turnout"`: Turnout's kernels on the parameters of a stock experts module.

Each call borrows the tensors that the module has then, and keeps none. So they may be moved, cast, replaced,
offloaded or adapted between calls, and their memory is freed when the module lets go of it.
"""

import ctypes
import logging
import weakref
from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import assume_constant_result, is_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.utils import parametrize
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from turnout._ops.moe import moe
from turnout._ops.operators import inside_operator
from turnout._weights.experts import Experts
from turnout._weights.weight import Weight
from turnout.integrations.transformers import probe
from turnout.integrations.transformers.probe import DeclinedError, Form, Tensors

NAME = "turnout"
_TRAINING = "it is asked for gradients in training mode or under torch.compile"

_log = logging.getLogger("turnout")


class _Finding(NamedTuple):
    settings: list[object]
    form: Form | str
    """Or why there is none."""


_findings: weakref.WeakKeyDictionary[Any, _Finding] = weakref.WeakKeyDictionary()
_said: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
# A compiled graph cannot hold a Python object, so it names its module by id.
_traced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def run_experts(module: Any, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """For `ExpertsInterface`. The families have several names for the ids and the gates."""
    ids, gates = (*args, *(kwargs[name] for name in sorted(kwargs, key=lambda name: "weight" in name)))
    tensors = probe.tensors_of(module)
    inputs = hidden_states, ids, gates, *tensors
    if transform := active_transform(*inputs):
        note(module, f"{transform} cannot follow Turnout's kernels")
        return _stock(tensors)(module, hidden_states, ids, gates)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        if module.training or is_compiling():
            _note_training(id(module))
            return _stock(tensors)(module, hidden_states, ids, gates)
        result: Tensor = _Recomputed.apply(module, *inputs)  # type: ignore[no-untyped-call]
        return result
    if is_compiling():
        result = _operator(_register(id(module)), *inputs)
        return result
    return _run(module, hidden_states, ids, gates, tensors)


def active_transform(x: Tensor, *others: Tensor | None) -> str | None:
    """The name of what is at work, if it sees only PyTorch's operators and would miss a kernel's launch."""
    if is_compiling():
        return None
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return "torch.jit.trace"
    if get_proxy_mode() is not None:
        return "make_fx"
    if isinstance(x, FakeTensor):
        return "FakeTensorMode"
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    if any(each is not None and unpack_dual(each).tangent is not None for each in (x, *others)):
        return "forward-mode AD"
    return None


def form_of(module: Any) -> Form:
    """Raises `DeclinedError`. The module is probed again once one of its settings has changed."""
    settings, finding = probe.settings(module), _findings.get(module)
    if (
        finding is None
        or len(settings) != len(finding.settings)
        or not all(map(is_, settings, finding.settings))
    ):
        try:
            finding = _Finding(settings, probe.find_form(module))
        except DeclinedError as error:
            finding = _Finding(settings, str(error))
        _findings[module] = finding
    if isinstance(finding.form, str):
        raise DeclinedError(finding.form)
    return finding.form


def _run(module: Any, x: Tensor, ids: Tensor, gates: Tensor, tensors: Tensors) -> Tensor:
    try:
        return moe(x, _borrowed(module, form_of(module), tensors), ids, gates)
    except (TypeError, ValueError) as error:
        note(module, str(error).removeprefix("moe: ").rstrip("."))
    return _stock(tensors)(probe.stand_in(module, tensors), x, ids, gates)


def _borrowed(module: Any, form: Form, tensors: Tensors) -> Experts:
    if tensors.gate_up_scales is None or tensors.down_scales is None:
        return form.dense(tensors)
    return form.experts(
        _quantized(module, tensors.gate_up, tensors.gate_up_scales),
        _quantized(module, tensors.down, tensors.down_scales),
    )


def _quantized(module: Any, values: Tensor, scales: Tensor) -> Weight:
    """As transformers' `FP8Experts` holds them."""
    if values.dtype == torch.int8:
        return Weight.mxfp4(values.view(torch.uint8), scales)
    block = module.block_size or (values.shape[1] // scales.shape[1], values.shape[2])
    return Weight.fp8(values, scales, block)


def _stock(tensors: Tensors) -> Callable[..., Tensor]:
    """What transformers runs by default."""
    functions = ALL_EXPERTS_FUNCTIONS if tensors.down_scales is None else ALL_FP8_EXPERTS_FUNCTIONS
    function: Callable[..., Tensor] = functions["auto" if "auto" in functions else "grouped_mm"]
    return function


def note(module: Any, reason: str, quietly: bool = False) -> None:
    """Logs why a layer stays with transformers: once for all the layers of a model that share the reason."""
    name = parametrize.type_before_parametrizations(module).__name__
    line = f"transformers runs {name}, not Turnout, since {reason}."
    if line in _said.setdefault(module, set()):
        return
    if not quietly and not any(
        line in lines and each.config is module.config for each, lines in list(_said.items())
    ):
        _log.warning("%s", line)
    _said[module].add(line)


class _Recomputed(torch.autograd.Function):
    """Turnout's forward pass. Turnout has no backward pass, so that runs transformers' forward pass first."""

    @staticmethod
    def forward(ctx: Any, module: Any, x: Tensor, ids: Tensor, gates: Tensor, *tensors: Any) -> Tensor:
        ctx.module = module
        ctx.save_for_backward(x, ids, gates, *tensors)
        return _run(module, x, ids, gates, Tensors(*tensors))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        is_needed, create_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # The gates depend on x too. Aliases keep that path, which autograd follows itself, out of this.
            inputs: list[Any] = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            tensors = Tensors(*inputs[3:])
            result = _stock(tensors)(probe.stand_in(ctx.module, tensors), *inputs[:3])
        wanted = [each for each, needed in zip(inputs, is_needed, strict=True) if needed]
        found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=create_graph))
        return None, *(next(found) if needed else None for needed in is_needed)


def _module_at(address: int) -> Any:
    """While it is being traced, and so alive. Dynamo passes only constants out of a trace."""
    return ctypes.cast(address, ctypes.py_object).value


@assume_constant_result  # type: ignore[untyped-decorator]
def _register(address: int) -> int:
    _traced[address] = _module_at(address)
    return address


@assume_constant_result  # type: ignore[untyped-decorator]
def _note_training(address: int) -> None:
    note(_module_at(address), _TRAINING)


@torch.library.custom_op("turnout::stock_experts", mutates_args=())
def _operator(
    address: int,
    x: Tensor,
    ids: Tensor,
    gates: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Tensor:
    """The probe runs in here, so a graph follows the module's settings as an eager call does."""
    if (module := _traced.get(address)) is None:
        raise RuntimeError("The model that this graph was traced from is gone; expected it in this process.")
    tensors = Tensors(gate_up, down, gate_up_bias, down_bias, gate_up_scales, down_scales)
    with inside_operator():
        return _run(module, x, ids, gates, tensors).contiguous()


_operator.register_fake(lambda address, x, *_: x.new_empty(x.shape))

ALL_EXPERTS_FUNCTIONS.register(NAME, run_experts)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, run_experts)
