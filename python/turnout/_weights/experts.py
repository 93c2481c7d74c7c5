"""Experts: the two projections of a layer's routed experts, and what lies between them."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from turnout import _arguments, _devices, _native, _views
from turnout._tuning.choices import Choices
from turnout._tuning.file import Shape, Tuning
from turnout._weights import sharding as _sharding
from turnout._weights.keys import new_key
from turnout._weights.weight import Weight


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Experts:
    """The routed experts of one layer. Immutable, and safe to use from several threads and streams.

    Args:
        gate_up: [E, 2I, H], or [E, I, H] if `gate_layout` is "none".
        down: [E, H, I].
        activation: "silu", "gelu", "gelu_tanh", "swiglu_oai", "relu2", "swiglu_step" or "situ".
        gate_layout: the gate rows are the first half ("separated"), the even rows ("interleaved") or "none".
        limit: clamps the gate to at most `limit` and the up projection to [-limit, limit].
            "swiglu_step" clamps the gate after its SiLU; it and "swiglu_oai" default to 7.
            For "situ" it is the up projection's soft cap, and defaults to 25.
        alpha: the slope inside the sigmoid of "swiglu_oai", which defaults to 1.702, or the soft cap of the
            gate of "situ", which defaults to 4.
        gate_up_bias, down_bias: [E, rows of that weight].
        input_precision: "fp8", or "int8" on the CPU, quantises the inputs of both GEMMs.
        input_scales: static FP8 scales for the inputs of (gate_up, down), each fp32 [1] or [E].
            Without them, or where one is not usable, as 0 is not, each token and 128 channels have a scale.
            The inputs of an e4m3fnuz weight are e4m3fnuz too.
        expert_map: int32 [global experts], the local index of each global id, or -1 if it is held elsewhere.
    """

    gate_up: Weight
    down: Weight
    _: dataclasses.KW_ONLY
    activation: str = "silu"
    gate_layout: str = "separated"
    limit: float | None = None
    alpha: float | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    input_precision: str = "native"
    input_scales: tuple[Tensor, Tensor] | None = None
    expert_map: Tensor | None = None
    _bound: tuple[_native.Experts, _native.Borrowed] = dataclasses.field(init=False)
    _key: int = dataclasses.field(init=False)
    _is_meta: bool = dataclasses.field(init=False)
    _choices: Choices | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        for name in ("gate_up", "down"):
            if not isinstance(getattr(self, name), Weight):
                raise _arguments.wrong_type(
                    name, getattr(self, name), "a Weight, such as Weight.dense(tensor)"
                )
        meta = self.gate_up.values.is_meta
        if self.down.values.is_meta != meta:
            raise ValueError(f"down is on {self.down.device}; expected {self.gate_up.device}, like gate_up.")
        self._detach_tensors()
        vars(self).update(_key=new_key(self), _is_meta=meta, _choices=None)
        self._bind()

    def _handle(self) -> _native.Experts:
        """C++ holds bare addresses, and `share_memory_` or `resize_` moves a storage under its tensors."""
        handle, borrowed = self._bound
        return self._bind() if borrowed.moved() else handle

    def _bind(self) -> _native.Experts:
        meta = self._is_meta
        gate_up_scale, down_scale = self.input_scales or (None, None)
        handle = _native.make_experts(
            self.gate_up._handle("gate_up's "),
            self.down._handle("down's "),
            activation=self.activation,
            gate_layout=self.gate_layout,
            limit=self.limit,
            alpha=self.alpha,
            gate_up_bias=_views.optional_view("gate_up_bias", self.gate_up_bias, meta),
            down_bias=_views.optional_view("down_bias", self.down_bias, meta),
            input_precision=self.input_precision,
            gate_up_input_scale=_views.optional_view("input_scales[0]", gate_up_scale, meta),
            down_input_scale=_views.optional_view("input_scales[1]", down_scale, meta),
            expert_map=_views.optional_view("expert_map", self.expert_map, meta),
        )
        others = self.gate_up_bias, self.down_bias, gate_up_scale, down_scale, self.expert_map
        tensors = *self.gate_up._tensors.values(), *self.down._tensors.values(), *others
        borrowed = _native.Borrowed(() if meta else tuple(each for each in tensors if each is not None))
        vars(self)["_bound"] = handle, borrowed
        return handle

    def _detach_tensors(self) -> None:
        """A detached tensor keeps the memory of a Parameter whose data is replaced."""
        fields = vars(self)
        for name in ("gate_up_bias", "down_bias", "expert_map"):
            if fields[name] is not None:
                fields[name] = _arguments.tensor(name, fields[name]).detach()
        if self.expert_map is not None:
            _views.check_readable("expert_map", self.expert_map)
            fields["expert_map"] = self.expert_map.contiguous()
        if self.input_scales is not None:
            scales = _arguments.tensor_pair("input_scales", self.input_scales, "(gate_up, down)")
            fields["input_scales"] = tuple(
                torch.atleast_1d(_arguments.tensor(f"input_scales[{index}]", scale).detach())
                for index, scale in enumerate(scales)
            )

    @property
    def count(self) -> int:
        """The experts held here."""
        return self.down.shape[0]

    @property
    def global_count(self) -> int:
        """The range of valid ids."""
        return self.count if self.expert_map is None else len(self.expert_map)

    @property
    def hidden(self) -> int:
        return self.down.shape[1]

    @property
    def intermediate(self) -> int:
        return self.down.shape[2]

    @property
    def device(self) -> torch.device:
        return self.down.device

    @property
    def nbytes(self) -> int:
        """The bytes of the weights, their scales and their biases."""
        parts = (self.gate_up, self.down, self.gate_up_bias, self.down_bias)
        return sum(part.nbytes for part in parts if part is not None)

    def to(self, device: Device) -> Experts:
        """These experts on `device`. Tensors that are there already are not copied."""
        target = _devices.named(device)
        return self if target == self.device else self._map(lambda held: held.to(target))

    def shard(self, *, tp: tuple[int, int] = (0, 1), ep: tuple[int, int] = (0, 1)) -> Experts:
        """One rank's part, in memory of its own. It takes global ids, and the ranks sum to the whole.

        `tp` splits the intermediate at multiples of 32, and `ep` the experts; each is (rank, size). Ranks may
        be unequal or empty. The down bias stays with tensor-parallel rank 0.
        """
        channels = _sharding.channel_range(self.intermediate, tp)
        held = _sharding.expert_range(self.count, ep)
        if tp[1] == ep[1] == 1:
            return self
        self._handle()  # refuses a storage that was freed
        rows = _sharding.gate_up_ranges(channels, self.intermediate, self.gate_layout)
        gate_up_bias = down_bias = None
        if self.gate_up_bias is not None:
            gate_up_bias = _sharding.take_ranges(self.gate_up_bias[held.start : held.stop], 1, rows)
        if self.down_bias is not None and tp[0] == 0:
            down_bias = _sharding.take(self.down_bias, 0, held)
        return dataclasses.replace(
            self,
            gate_up=_sharding.slice_rows(self.gate_up, held, rows),
            down=_sharding.slice_columns(self.down, held, channels),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            input_scales=self._input_scales_of(held),
            expert_map=self.expert_map if ep[1] == 1 else self._map_to(held),
        )

    def tuned(self, tuning: str | os.PathLike[str]) -> Experts:
        """These experts, on the same tensors, with kernels chosen by a file that `turnout tune` wrote.

        A file that is damaged, or for another device or shape, is refused. Its times hold for this device and
        shape alone, so experts that are then moved or sharded are not tuned.
        """
        return self._tuned_by(Tuning.read(tuning, self.device))

    def _tuned_by(self, tuning: Tuning) -> Experts:
        twin = dataclasses.replace(self)
        twin._adopt(tuning)
        return twin

    def _adopt(self, tuning: Tuning) -> None:
        # An empty rank multiplies nothing, and has no times.
        if self.count and self.intermediate:
            vars(self)["_choices"] = Choices(
                tuning, self._shape(), self._handle(), _devices.kernel_names(self.device)
            )

    def _shape(self) -> Shape:
        inputs = self.input_precision + ("-static" if self.input_scales else "")
        return Shape(self.count, self.global_count, self.hidden, self.intermediate, self._formats(), inputs)

    def _formats(self) -> str:
        return "/".join(dict.fromkeys((self.gate_up.format, self.down.format)))

    def _select(self, held: Sequence[int]) -> Experts:
        """A copy of these local experts alone, which still takes global ids."""

        def take(source: Tensor) -> Tensor:
            return _sharding.take(source, 0, held)

        return dataclasses.replace(
            self,
            gate_up=self.gate_up._map(take),
            down=self.down._map(take),
            gate_up_bias=None if self.gate_up_bias is None else take(self.gate_up_bias),
            down_bias=None if self.down_bias is None else take(self.down_bias),
            input_scales=self._input_scales_of(held),
            expert_map=self._map_to(held),
        )

    def _input_scales_of(self, held: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        if self.input_scales is None:
            return None
        gate_up, down = (
            scale.clone() if len(scale) == 1 else _sharding.take(scale, 0, held)
            for scale in self.input_scales
        )
        return gate_up, down

    def _map_to(self, held: Sequence[int]) -> Tensor:
        """The expert map of a part that keeps these local experts."""
        if self.expert_map is None:
            return _sharding.expert_map(self.count, held, self.device)
        # Every entry that is out of range reads one extra element, which is -1.
        indices = _sharding.expert_map(self.count + 1, held, self.device)
        return indices[self.expert_map.clamp(-1, self.count)]

    def _map(self, change: Callable[[Tensor], Tensor]) -> Experts:
        """The same layer with `change` applied to every tensor."""

        def changed(part: Any) -> Any:
            if isinstance(part, Weight):
                return part._map(change)
            if isinstance(part, tuple):
                return tuple(map(change, part))
            return change(part) if isinstance(part, Tensor) else part

        return Experts(**{name: changed(part) for name, part in self._fields().items()})

    def _fields(self) -> dict[str, Any]:
        self._handle()  # refuses a storage that was freed
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def __getstate__(self) -> dict[str, Any]:
        return self._fields() | ({} if self._choices is None else {"tuning": self._choices.tuning})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()
        if tuning := vars(self).pop("tuning", None):
            try:
                tuning.check_device(self.device)
                self._adopt(tuning)
            except ValueError as error:  # The weights must still load.
                warnings.warn(f"These experts are no longer tuned: {error}", stacklevel=2)

    def __repr__(self) -> str:
        return (
            f"Experts({self.count} of {self.global_count}, hidden={self.hidden}, "
            f"intermediate={self.intermediate}, {self._formats()}, {self.activation}, device={self.device})"
        )


def checked(experts: Experts, allow_meta: bool = False) -> Experts:
    if not isinstance(experts, Experts):
        raise _arguments.wrong_type("experts", experts, "an Experts")
    if experts._is_meta and not allow_meta:
        raise ValueError("experts is on meta; expected the CPU or a CUDA device.")
    return experts
