"""Keeps the ranks of a process group in step when one of them fails.

Before each collective the ranks gather one int64 each, a header: which collective of which layer comes next,
on how many tokens of which dtype, or that the rank has failed. Its size never varies, so a rank that knows
nothing of the batch can send it. The collective runs only if the headers agree.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_DTYPES = (torch.bfloat16, torch.float16)
# A header's state is an index into _DTYPES, or one of these.
_IDLE, _FAILED = 2, 3
_TOKEN_BITS, _STATE_BITS, _TAG_BITS = 32, 2, 29

# Ranks that once reached different collectives cannot know that a later match is of the same batch.
_OUT_OF_STEP: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class _Header(NamedTuple):
    tag: int
    state: int
    tokens: int = 0

    def packed(self) -> int:
        return (self.tag << _STATE_BITS | self.state) << _TOKEN_BITS | self.tokens

    @classmethod
    def unpacked(cls, value: int) -> _Header:
        rest, tokens = divmod(value, 1 << _TOKEN_BITS)
        return cls(*divmod(rest, 1 << _STATE_BITS), tokens)

    def __str__(self) -> str:
        return f"{self.tokens} tokens of " * (self.tokens > 0) + str(_DTYPES[self.state])


@dataclasses.dataclass
class Step:
    """One collective of one call. Every rank either passes `agree`, or fails in `preparing`."""

    name: str
    """The group's, for messages."""
    group: dist.ProcessGroup
    device: torch.device
    tag: int
    """The same on every rank, and different for every other collective."""

    def __post_init__(self) -> None:
        self.tag %= 1 << _TAG_BITS

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """An error in here reaches the other ranks too."""
        try:
            yield
        except Exception:
            if self.can_report():
                with contextlib.suppress(Exception):  # The first error is the one to raise.
                    self._compare(self._gather(_Header(self.tag, _FAILED)))
            raise
        except BaseException:
            _OUT_OF_STEP.add(self.group)
            raise

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        """After an error in here, nobody knows what the other ranks have received."""
        if self.group in _OUT_OF_STEP:
            raise RuntimeError(
                f"The ranks of {self.name} fell out of step in an earlier call; "
                "expected layers that are loaded on a new group."
            )
        try:
            yield
        except BaseException:
            _OUT_OF_STEP.add(self.group)
            raise

    def can_report(self) -> bool:
        """No rank waits for a call that is only being captured, or is on meta."""
        kind = self.device.type
        return kind == "cpu" or (kind == "cuda" and not torch.cuda.is_current_stream_capturing())

    def agree(self, dtype: torch.dtype, tokens: int = 0) -> None:
        header = _Header(self.tag, _DTYPES.index(dtype), tokens)
        headers = self._gather(header)
        if self.device.type == "cpu" or dist.get_backend(self.group) == "gloo":
            self._compare(headers)
            return
        # Reading the headers would make the host wait for the device, and no graph could capture that.
        with self.communicating():
            idle = _Header(self.tag, _IDLE)
            torch._assert_async(
                ((headers == header.packed()) | (headers == idle.packed())).all(),
                f"Turnout: a rank of {self.name} failed, or its layer, tokens or dtype are not this rank's.",
            )

    def agree_to_any(self) -> torch.dtype | None:
        """For a rank without valid tokens: the others' dtype, or None if no rank has any."""
        return self._compare(self._gather(_Header(self.tag, _IDLE)))

    def _gather(self, header: _Header) -> Tensor:
        with self.communicating():
            mine = torch.full((1,), header.packed(), dtype=torch.int64, device=self.device)
            headers = mine.new_empty(self.group.size())
            dist.all_gather_into_tensor(headers, mine, group=self.group)
        return headers

    def _compare(self, gathered: Tensor) -> torch.dtype | None:
        """Every rank sees the same headers, so all raise or none does."""
        with self.communicating():
            headers = dict(enumerate(map(_Header.unpacked, gathered.tolist())))
            for rank, header in headers.items():
                if header.tag != self.tag:
                    raise RuntimeError(
                        f"Rank {rank} of {self.name} is in a call of another layer; expected every rank to "
                        "make every call once and in the same order, with the same checkpoint and capacity."
                    )
        if failed := [rank for rank, header in headers.items() if header.state == _FAILED]:
            raise RuntimeError(f"Rank {failed[0]} of {self.name} failed in this call, which has no result.")
        working = [(rank, header) for rank, header in headers.items() if header.state != _IDLE]
        if not working:
            return None
        first, expected = working[0]
        for rank, header in working:
            if header != expected:
                raise ValueError(
                    f"x is {header} on rank {rank} of {self.name}; expected {expected}, as on rank {first}."
                )
        return _DTYPES[expected.state]
