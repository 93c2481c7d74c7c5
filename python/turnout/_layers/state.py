"""`state_dict` and `load_state_dict` for layers, whose tensors belong to one format and one shard."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from turnout._weights.experts import Experts
from turnout._weights.weight import Weight

_SHARD = re.compile(r"[te]p\d+of\d+")
_PROJECTIONS = ("gate_up", "down")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Place(NamedTuple):
    """Which of a model's layers, and which (rank, size) of it."""

    layer: int = 0
    tp: tuple[int, int] = (0, 1)
    ep: tuple[int, int] = (0, 1)

    @property
    def prefix(self) -> str:
        """Opens a shard's keys, since shapes do not tell one rank from another."""
        axes = ("tp", *self.tp), ("ep", *self.ep)
        return "".join(f"{axis}{rank}of{size}." for axis, rank, size in axes if size > 1)


class CheckedModule(nn.Module):
    """A module that can tell, before anything is written, that a state dict is not for it."""

    def _check_state(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> None:
        raise NotImplementedError

    def _allow_other_keys(self, held: dict[str, Any], state_dict: Mapping[str, Any], prefix: str) -> None:
        """Changes `held`, a model's own state dict, if this module can load the given one's other keys."""


class Layer(CheckedModule):
    """Saves and loads the tensors that a subclass names."""

    _PARTS: ClassVar[Collection[str]]
    """The first words of the names in any layer of this class."""
    _place: Place

    def _tensors(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _replace(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes these in place of all of `_tensors`, or changes nothing."""
        raise NotImplementedError

    def _loaded(self) -> None:
        """Follows tensors that have new values."""
        raise NotImplementedError

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As PyTorch's, but a state dict that is refused changes nothing."""
        return load_checked(self, state_dict, strict, assign)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._tensors().items():
            destination[prefix + self._place.prefix + name] = tensor if keep_vars else tensor.detach()

    def _check_state(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> None:
        held = {prefix + self._place.prefix + name: tensor for name, tensor in self._tensors().items()}
        for key in state_dict:
            if key.startswith(prefix) and key not in held:
                part = key.removeprefix(prefix).partition(".")[0]
                if part in self._PARTS or _SHARD.fullmatch(part):
                    raise foreign_key(key, held, state_dict)
        check_tensors(held, state_dict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        assign = is_assigning(local_metadata)
        self._check_state(state_dict, prefix, assign)
        held = self._tensors()
        names = {prefix + self._place.prefix + name: name for name in held}
        missing_keys += [key for key in names if key not in state_dict]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in names]
        given = {name: state_dict[key].detach() for key, name in names.items() if key in state_dict}
        if not given:
            return
        if assign:
            # A Weight would otherwise keep a contiguous copy beside the tensor.
            self._replace(held | {name: tensor.contiguous() for name, tensor in given.items()})
        # The layer may have been loaded in inference mode, which can write to either kind of tensor.
        with torch.inference_mode():
            for name in () if assign else given:
                held[name].copy_(given[name])
            self._loaded()


def check_tensors(held: Mapping[str, Tensor], state_dict: Mapping[str, Any], assign: bool) -> None:
    """Those that the state dict has of one layer's."""
    given = {key: state_dict[key] for key in held if key in state_dict}
    for key, tensor in given.items():
        _check_fit(key, tensor, held[key], assign)
        # A cast would turn packed codes into others, and round scales.
        casts = not key.endswith(("scale", "scales")) and held[key].dtype in _PLAIN_FLOATS
        if tensor.dtype not in (_PLAIN_FLOATS if casts else (held[key].dtype,)):
            raise RuntimeError(f"state_dict has {key} as {tensor.dtype}; expected {held[key].dtype}.")
        if held[key].is_meta and not tensor.is_meta and not assign:
            raise RuntimeError(f"The layer of {key} is on meta; expected assign=True, or to_empty first.")
    if assign and len(devices := {str(tensor.device) for tensor in {**held, **given}.values()}) > 1:
        raise RuntimeError(
            f"assign=True would leave the layer of {next(iter(given))} on "
            f"{' and '.join(sorted(devices))}; expected all of its tensors on one device."
        )


def without_casts(fn: Callable[[Tensor], Tensor], device: torch.device) -> Callable[[Tensor], Tensor]:
    """What `Module._apply` was given, to move, share or empty tensors. Casts leave integers alone."""
    probe = fn(torch.empty(0, dtype=torch.int32, device=device))

    def change(held: Tensor) -> Tensor:
        if probe.dtype != torch.int32:  # Except for `Module.type`.
            return held.to(probe.device)
        bits = held.detach().view(_INTEGERS[held.itemsize])
        changed = fn(bits)
        return held if changed is bits else changed.view(held.dtype)

    return change


def is_assigning(local_metadata: Mapping[str, Any]) -> bool:
    return bool(local_metadata.get("assign_to_params_buffers"))


def foreign_key(key: str, held: Collection[str], state_dict: Collection[str]) -> RuntimeError:
    lacking = [each for each in held if each not in state_dict] or held
    return RuntimeError(
        f"state_dict has {key}, which is of another kind of layer, format or shard; "
        f"expected keys such as {next(iter(lacking))}."
    )


def check_state(
    module: nn.Module, state_dict: Mapping[str, Any], prefix: str, assign: bool, strict: bool
) -> None:
    """PyTorch writes what fits before it raises for the rest. This raises first."""
    held = module.state_dict(prefix=prefix)
    for part, own_prefix in _checked_parts(module, prefix):
        part._check_state(state_dict, own_prefix, assign)
        part._allow_other_keys(held, state_dict, own_prefix)
    for key, tensor in held.items():
        if key in state_dict:
            _check_fit(key, state_dict[key], tensor, assign)
    for fault, keys, others in (("Unexpected", state_dict, held), ("Missing", held, state_dict)):
        if strict and (odd := [key for key in keys if key not in others]):
            raise RuntimeError(
                f"{fault} key(s) in state_dict: {', '.join(odd)}; expected exactly those of this "
                f"{type(module).__name__}, or strict=False."
            )


def _checked_parts(module: nn.Module, prefix: str) -> Iterator[tuple[CheckedModule, str]]:
    if isinstance(module, CheckedModule):
        yield module, prefix
    else:
        for name, child in module.named_children():
            yield from _checked_parts(child, f"{prefix}{name}.")


def load_checked(
    module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    if isinstance(state_dict, Mapping):  # Anything else is PyTorch's to refuse.
        check_state(module, state_dict, "", assign, strict)
    return nn.Module.load_state_dict(module, state_dict, strict, assign)


def _check_fit(key: str, given: object, held: Tensor, assign: bool) -> None:
    if not isinstance(given, Tensor):
        raise RuntimeError(f"state_dict has {key} of type {type(given).__name__}; expected a torch.Tensor.")
    if given.shape != held.shape:
        raise RuntimeError(
            f"size mismatch: state_dict has {key} of shape {list(given.shape)}; expected {list(held.shape)}."
        )
    if given.is_meta and not held.is_meta and not assign:
        raise RuntimeError(f"state_dict has {key} on meta; expected a tensor that holds values.")


def experts_tensors(experts: Experts, prefix: str) -> dict[str, Tensor]:
    """Such as `gate_up.mxfp4.values`, `down_bias` and `expert_map`."""
    tensors: dict[str, Tensor] = {}
    for name, field in experts._fields().items():
        if isinstance(field, Weight):
            tensors |= weight_tensors(field, name)
        elif isinstance(field, Tensor):
            tensors[name] = field
    for name, scale in zip(_PROJECTIONS, experts.input_scales or (), strict=False):
        tensors[f"{name}_input_scale"] = scale
    return {prefix + name: tensor for name, tensor in tensors.items()}


def experts_with(experts: Experts, tensors: Mapping[str, Tensor], prefix: str) -> Experts:
    """The same experts over other tensors, named as by `experts_tensors`. A tuning stays on its device."""
    changes: dict[str, Any] = {}
    for name, field in experts._fields().items():
        if isinstance(field, Weight):
            changes[name] = weight_with(field, tensors, prefix + name)
        elif isinstance(field, Tensor):
            changes[name] = tensors[prefix + name]
    if experts.input_scales is not None:
        changes["input_scales"] = tuple(tensors[f"{prefix}{name}_input_scale"] for name in _PROJECTIONS)
    changed = dataclasses.replace(experts, **changes)
    if experts._choices is not None and changed.device == experts.device:
        changed._adopt(experts._choices.tuning)
    return changed


def weight_tensors(weight: Weight, name: str) -> dict[str, Tensor]:
    return {f"{name}.{_encoding(weight)}.{part}": held for part, held in weight._parts().items()}


def weight_with(weight: Weight, tensors: Mapping[str, Tensor], name: str) -> Weight:
    """The same format over other tensors, named as by `weight_tensors`."""
    return weight._with({part: tensors[f"{name}.{_encoding(weight)}.{part}"] for part in weight._parts()})


def _encoding(weight: Weight) -> str:
    """A block that is an argument is in the key, since blocks of two sizes can have scales of one shape."""
    return "{}_{}x{}".format(weight.format, *weight.block) if weight._takes_block else weight.format
