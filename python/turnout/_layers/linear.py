"""A linear layer whose matrix stays as the checkpoint stores it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from turnout._layers.packed_product import dequantized, packed_product
from turnout._layers.state import (
    CheckedModule,
    check_tensors,
    foreign_key,
    is_assigning,
    weight_tensors,
    weight_with,
    without_casts,
)
from turnout._ops.operators import is_tracing
from turnout._weights import joining
from turnout._weights.weight import Weight


class _Joined(NamedTuple):
    whole: Weight
    parts: tuple[Weight, ...]


class PackedLinear(nn.Linear, CheckedModule):
    """It has no dense weight until something asks for `weight`, as an adapter does.

    Whoever asks may write to it, so the layer then unpacks for good: `packed` becomes None.
    """

    packed: Weight | None

    def __init__(self, packed: Weight, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        """`packed` is one matrix. `dtype` is that of the dense weight that it stands for."""
        nn.Module.__init__(self)
        _, self.out_features, self.in_features = packed.shape
        self.register_parameter("bias", bias)
        self._like = torch.empty(0, dtype=dtype, device=packed.device)
        self._form = packed.to("meta")
        self._joined: _Joined | None = None
        self._captured: list[Weight] = []
        self.packed = packed

    def forward(self, x: Tensor) -> Tensor:
        if (packed := self.packed) is None:
            return nn.functional.linear(x, self.weight, self.bias)
        return packed_product(x, packed, self.bias)

    def unpack(self) -> None:
        if (packed := self.packed) is None:
            return
        with torch.inference_mode(False):
            self._parameters["weight"] = nn.Parameter(dequantized(self._like, packed), requires_grad=False)
        # A CUDA graph still reads these.
        read = packed, *(self._joined[:1] if self._joined else ())
        self._captured = [each for each in read if each._is_captured]
        self._hold(None)

    def _hold(self, packed: Weight | None, joined: _Joined | None = None) -> None:
        self.packed, self._joined = packed, joined

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and (packed := self.packed) is not None:
            if is_tracing() or (self._like.is_cuda and torch.cuda.is_current_stream_capturing()):
                return dequantized(self._like, packed)
            self.unpack()
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_joined": None, "_captured": []}  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.packed is not None:
            change = without_casts(fn, self.packed.device)
            held = self.packed._parts()
            changed = {name: change(tensor) for name, tensor in held.items()}
            if any(changed[name] is not tensor for name, tensor in held.items()):
                self._hold(self.packed._with(changed))
        self._like = fn(self._like)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.packed is not None:
            destination |= weight_tensors(self.packed, f"{prefix}weight")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _as_given(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        """The matrix's keys in the form that the state dict has. Either form loads into either."""
        key, packed = f"{prefix}weight", self.packed
        parts = weight_tensors(packed or self._form, key)
        if key in state_dict or (packed is None and not any(each in state_dict for each in parts)):
            return {key: self._stand_in(self._like.dtype, self._form.shape[1:])}
        return {name: self._stand_in(part.dtype, part.shape) for name, part in parts.items()}

    def _stand_in(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        return self._like.new_empty((), dtype=dtype).expand(*shape)

    def _allow_other_keys(self, held: dict[str, Any], state_dict: Mapping[str, Any], prefix: str) -> None:
        for key in (f"{prefix}weight", *weight_tensors(self._form, f"{prefix}weight")):
            held.pop(key, None)
        held |= self._as_given(state_dict, prefix)

    def _check_state(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> None:
        held, stem = self._as_given(state_dict, prefix), f"{prefix}weight."
        given = [key for key in state_dict if key.startswith(stem)]
        if odd := [key for key in given if key not in held]:
            raise foreign_key(odd[0], held, state_dict)
        if given and self.packed is None and (lacking := [key for key in held if key not in given]):
            raise RuntimeError(f"state_dict has {given[0]}; expected {lacking[0]} too.")
        check_tensors(held, state_dict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *others: Any,
    ) -> None:
        assign, key = is_assigning(local_metadata), f"{prefix}weight"
        self._check_state(state_dict, prefix, assign)
        if key in state_dict:
            self.unpack()
        # PyTorch gives each module a dict of its own, unless it is the root, whose dict is a copy.
        names = weight_tensors(self._form, key)
        given = {name: state_dict.pop(name).detach() for name in names if name in state_dict}
        if self.packed is not None:
            missing_keys += [name for name in names if name not in given]
            self._load_packed(self.packed, given, key, assign)
        elif given:
            state_dict[key] = dequantized(self._like, weight_with(self._form, given, key))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *others)
        self._like = self._like.new_empty(0, device=(self.packed or self.weight).device)

    def _load_packed(self, packed: Weight, given: Mapping[str, Tensor], stem: str, assign: bool) -> None:
        held = weight_tensors(packed, stem)
        if assign and given:
            taken = {name: tensor.contiguous() for name, tensor in given.items()}
            return self._hold(weight_with(packed, held | taken, stem))
        # The layer may have been loaded in inference mode, which can write to either kind of tensor.
        with torch.inference_mode():
            for name, tensor in given.items():
                held[name].copy_(tensor)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, packed={self.packed and self.packed.format}"


def packed_of(layer: nn.Module) -> Weight | None:
    return layer.packed if type(layer) is PackedLinear else None


def join_packed(layers: Sequence[Any], device: torch.device | None = None) -> None:
    """For layers of one input: makes each run that one Weight can hold into views of it."""
    start = 0
    while start < len(layers):
        ends = range(len(layers), start + 1, -1)
        end = next((end for end in ends if _can_join(layers[start:end])), start + 1)
        run, start = layers[start:end], end
        if len(run) > 1:
            with torch.inference_mode(False):
                whole, parts = joining.join([layer.packed for layer in run], device)
            joined = _Joined(whole, parts)
            for layer, part in zip(run, parts, strict=True):
                layer._hold(part, joined)
                layer._like = layer._like.to(whole.device)


def _can_join(layers: Sequence[Any]) -> bool:
    weights = [weight for weight in map(packed_of, layers) if weight is not None]
    return len(weights) == len(layers) and joining.can_join(weights)


def packed_runs(layers: Sequence[Any]) -> Iterator[tuple[Sequence[Any], Weight | None]]:
    """The layers in order: those that are still joined with their one Weight, and any other alone."""
    for _, group in itertools.groupby(layers, lambda layer: id(vars(layer).get("_joined") or layer)):
        run = list(group)
        joined = vars(run[0]).get("_joined")
        if joined is not None and joined.parts == tuple(map(packed_of, run)):
            yield run, joined.whole
        else:
            yield from (([layer], None) for layer in run)
