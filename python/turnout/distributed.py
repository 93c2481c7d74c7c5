"""A layer's collectives, on torch.distributed groups: NCCL on GPUs, gloo on CPUs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from turnout import _arguments

_ROW_ALIGNMENT = 16
# As an int32 this is -1, an id that adds nothing.
_PADDING_BYTE = 0xFF


@dataclasses.dataclass(frozen=True)
class Groups:
    """The arguments `tp_group`, `ep_group` and `capacity` of `load_layer`."""

    tp: dist.ProcessGroup | None = None
    ep: dist.ProcessGroup | None = None
    capacity: int | None = None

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

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum over the TP group, in fp32: in 16 bits every hop would round again."""
        if self.tp is None:
            return part
        total = part.float()
        dist.all_reduce(total, group=self.tp)
        return total

    def exchange(
        self, x: Tensor, ids: Tensor, gates: Tensor, run: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Sends this rank's tokens to the EP group, has each rank `run` its experts, and sums the answers.

        Every rank keeps `capacity` rows for every other, so no routing can overflow a buffer, and no size
        depends on device data. A token travels once to a rank, however many of its experts are there.
        """
        if self.ep is None or self.capacity is None:
            return run(x, ids, gates)
        tokens, ranks = len(x), self.ep.size()
        if tokens > self.capacity:
            raise ValueError(
                f"x has {tokens} tokens; expected at most the layer's capacity, {self.capacity}."
            )
        parts = (x, ids, gates)
        widths = [part.shape[1] * part.itemsize for part in parts]
        widths.append(-sum(widths) % _ROW_ALIGNMENT)

        def fields(rows: Tensor) -> list[Tensor]:
            return [
                field.view(part.dtype) for field, part in zip(rows.split(widths, -1), parts, strict=False)
            ]

        sent = x.new_full((ranks, self.capacity, sum(widths)), _PADDING_BYTE, dtype=torch.uint8)
        for field, part in zip(fields(sent), parts, strict=True):
            field[:, :tokens] = part
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.ep)

        answers = run(*fields(received.flatten(0, 1)))
        returned = torch.empty_like(answers)
        dist.all_to_all_single(returned, answers, group=self.ep)
        return returned.view(ranks, self.capacity, -1)[:, :tokens].sum(0, dtype=torch.float32)


def _place(name: str, given: tuple[int, int], group: dist.ProcessGroup | None) -> tuple[int, int]:
    given = _arguments.integer_pair(name, given, "(rank, size)")
    if group is None:
        return given
    place = group.rank(), group.size()
    if given not in ((0, 1), place):
        raise ValueError(f"{name} is {given}; expected {place}, this process's place in {name}_group.")
    return place
