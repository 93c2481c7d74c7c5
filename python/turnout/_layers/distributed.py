"""A layer's collectives, on torch.distributed groups: NCCL on GPUs, gloo on CPUs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from turnout import _arguments
from turnout._layers.lockstep import Step

_ROW_ALIGNMENT = 16
# As an int32 this is -1, an id that adds nothing.
_PADDING_BYTE = 0xFF

# A compiled graph calls a layer that has a group through one operator, which finds it here. So the call's
# errors arise as it runs, when the other ranks can be told, and not as it is traced.
LAYERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys = map(DynamicInt, itertools.count(2))

Run = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Groups:
    """The arguments `tp_group`, `ep_group` and `capacity` of `load_layer`."""

    tp: dist.ProcessGroup | None = None
    ep: dist.ProcessGroup | None = None
    capacity: int | None = None
    tag: int = 0
    """Tells one layer's collectives from another's."""

    def __post_init__(self) -> None:
        for name, group in (("tp_group", self.tp), ("ep_group", self.ep)):
            if group is not None and not isinstance(group, dist.ProcessGroup):
                raise _arguments.wrong_type(name, group, "a ProcessGroup that this process belongs to")
        if self.ep is None and self.capacity is not None:
            raise ValueError(f"capacity is {self.capacity!r}; expected None without an ep_group.")
        if self.ep is not None and (
            self.capacity is None or _arguments.integer("capacity", self.capacity) < 1
        ):
            raise ValueError(
                f"capacity is {self.capacity!r}; expected the most tokens that one rank of ep_group passes."
            )

    def places(self, tp: tuple[int, int], ep: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
        """This process's (rank, size) on each axis. Where there is a group, a given place must agree."""
        tp, ep = _place("tp", tp, self.tp), _place("ep", ep, self.ep)
        if self.tp or self.ep:
            for name, place, group in (("tp", tp, self.tp), ("ep", ep, self.ep)):
                if group is None and place[1] > 1:
                    raise ValueError(
                        f"{name} is {place} with no {name}_group; expected a group for both axes."
                    )
        return tp, ep

    def __bool__(self) -> bool:
        return self.tp is not None or self.ep is not None

    def key_for(self, layer: torch.nn.Module) -> int:
        """The layer's key in `LAYERS`, if it needs one."""
        if not self:
            return 0
        key: int = next(_keys)
        LAYERS[key] = layer
        return key

    def tagged(self, layer: int, weight: Tensor) -> Groups:
        """For a layer of this index, by a matrix of it that is whole on every rank."""
        if not self:
            return self
        row = [] if weight.is_meta else weight[0].tolist()
        return dataclasses.replace(
            self, tag=zlib.crc32(repr((int(layer), int(self.capacity or 0), row)).encode())
        )

    def all_reduce(self, device: torch.device, compute: Callable[[], tuple[Tensor, torch.dtype]]) -> Tensor:
        """The sum over the TP group, in fp32: in 16 bits every hop would round again.

        `compute` gives this rank's part and x's dtype. If it raises on any rank, this does on all.
        """
        if self.tp is None:
            return compute()[0]
        step = Step("tp_group", self.tp, device, self.tag)
        with step.preparing():
            part, dtype = compute()
            total = part.float()
        step.agree(dtype, len(total))
        with step.communicating():
            dist.all_reduce(total, group=self.tp)
        return total

    def exchange(
        self,
        device: torch.device,
        hidden: int,
        top_k: int,
        route: Callable[[], tuple[Tensor, Tensor, Tensor]],
        run: Run,
    ) -> Tensor:
        """Sends this rank's tokens to the EP group, has each rank `run` its experts, and sums the outputs.

        `route` gives x, ids and gates. If it raises, this rank first runs its experts for the others.
        """
        exchange = _Exchange(self, device, hidden, top_k, run)
        try:
            x, ids, gates = route()
            buffers = exchange.pack(x, ids, gates)
        except Exception:
            with contextlib.suppress(Exception):  # The first error is the one to raise.
                exchange.serve_others()
            raise
        exchange.dispatch.agree(x.dtype)
        return exchange.round_trip(*buffers, x.dtype)[:, : len(x)].sum(0, dtype=torch.float32)


class _Exchange:
    """Every rank keeps `capacity` rows for every other, so no routing can overflow a buffer, and no size
    depends on device data. A token travels once to a rank, however many of its experts are there.
    """

    def __init__(self, groups: Groups, device: torch.device, hidden: int, top_k: int, run: Run) -> None:
        assert groups.ep is not None
        assert groups.capacity is not None
        self.dispatch, self.combine = (Step("ep_group", groups.ep, device, groups.tag + n) for n in (1, 2))
        self._group, self._capacity, self._run = groups.ep, groups.capacity, run
        # The bytes of a row's 16-bit x, int32 ids, fp32 gates and padding.
        self._widths = [2 * hidden, 4 * top_k, 4 * top_k]
        self._widths.append(-sum(self._widths) % _ROW_ALIGNMENT)

    def _buffers(self) -> tuple[Tensor, Tensor]:
        """To send, with no tokens yet, and to receive."""
        shape = self._group.size(), self._capacity, sum(self._widths)
        sent = torch.full(shape, _PADDING_BYTE, dtype=torch.uint8, device=self.dispatch.device)
        return sent, torch.empty_like(sent)

    def _fields(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        x, ids, gates, _ = rows.split(self._widths, -1)
        return x.view(dtype), ids.view(torch.int32), gates.view(torch.float32)

    def pack(self, x: Tensor, ids: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        if len(x) > self._capacity:
            raise ValueError(
                f"x has {len(x)} tokens; expected at most the layer's capacity, {self._capacity}."
            )
        sent, received = self._buffers()
        for field, part in zip(self._fields(sent, x.dtype), (x, ids, gates), strict=True):
            field[:, : len(x)] = part
        return sent, received

    def serve_others(self) -> None:
        """Takes part with no tokens."""
        if self.dispatch.can_report():
            with self.dispatch.preparing():
                buffers = self._buffers()
            if (dtype := self.dispatch.agree_to_any()) is not None:
                self.round_trip(*buffers, dtype)

    def round_trip(self, sent: Tensor, received: Tensor, dtype: torch.dtype) -> Tensor:
        """Each rank's output for each row: [ranks, capacity, H]."""
        with self.dispatch.communicating():
            dist.all_to_all_single(received, sent, group=self._group)
        with self.combine.preparing():
            outputs = self._run(*self._fields(received.flatten(0, 1), dtype))
            returned = torch.empty_like(outputs)
        self.combine.agree(dtype)
        with self.combine.communicating():
            dist.all_to_all_single(returned, outputs, group=self._group)
        return returned.view(*sent.shape[:2], -1)


def _place(name: str, given: tuple[int, int], group: dist.ProcessGroup | None) -> tuple[int, int]:
    given = _arguments.integer_pair(name, given, "(rank, size)")
    if group is None:
        return given
    place = group.rank(), group.size()
    if given not in ((0, 1), place):
        raise ValueError(f"{name} is {given}; expected {place}, this process's place in {name}_group.")
    return place
