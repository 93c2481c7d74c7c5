"""Which kernel a tuning gives each batch size of one layer's experts."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from turnout import _native, _views
from turnout._tuning.file import DTYPES, Shape, Times, Tuning


class Choice(NamedTuple):
    """The kernel for batches of `first` to `last` tokens."""

    first: int
    last: int
    kernel: str


def fastest_kernels(microseconds: dict[int, Times]) -> list[Choice]:
    """From the smallest batch size that was timed to the largest. Times in between are interpolated."""
    timed = sorted(microseconds.items())
    choices = [Choice(tokens, tokens, _fastest(times)) for tokens, times in timed if times]
    for below, above in itertools.pairwise(timed):
        choices += _between(*below, *above)
    merged: list[Choice] = []
    for choice in sorted(choices):
        if merged and merged[-1].kernel == choice.kernel and merged[-1].last + 1 == choice.first:
            choice = choice._replace(first=merged.pop().first)
        merged.append(choice)
    return merged


def _fastest(times: Times) -> str:
    return min(times, key=times.__getitem__)


def _between(low: int, low_times: Times, high: int, high_times: Times) -> Iterator[Choice]:
    """Only kernels that were timed at both ends count: another may refuse the sizes in between."""
    kernels = [kernel for kernel in low_times if kernel in high_times]

    def fastest(tokens: int) -> str:
        return min(
            kernels, key=lambda each: low_times[each] * (high - tokens) + high_times[each] * (tokens - low)
        )

    def overtaken(first: int) -> int:
        """Times are straight lines, so a kernel that has lost the lead never leads again."""
        lead = fastest(first)
        return first + bisect.bisect(range(first, high), False, key=lambda tokens: fastest(tokens) != lead)

    first = low + 1
    while kernels and first < high:
        end = overtaken(first)
        yield Choice(first, end - 1, fastest(first))
        first = end


class Choices:
    """The choices that this build can apply to these experts, so that a tuning never makes a call fail."""

    def __init__(self, tuning: Tuning, shape: Shape, experts: _native.Experts, kernels: list[str]) -> None:
        """`kernels` are this build's, which may differ from the file's."""
        self.tuning, self._experts, self._kernels = tuning, experts, kernels
        self._ignored: set[str] = set()
        self._choices: dict[tuple[int, torch.dtype], list[Choice]] = {}
        for layer in tuning.layers:
            if layer.shape == shape:
                call = layer.top_k, DTYPES[layer.dtype]
                self._choices[call] = fastest_kernels(
                    {size: self._usable(times, size, *call) for size, times in layer.microseconds.items()}
                )
        if not self._choices:
            raise ValueError(
                f"{tuning.name} has no times for {shape}; its first are for {tuning.layers[0].shape}."
            )

    def _usable(self, times: Times, tokens: int, top_k: int, dtype: torch.dtype) -> Times:
        """The times of the kernels that still exist, and that accept this call."""

        def planned(kernel: str | None) -> str | None:
            try:
                return self._plan(kernel, tokens, top_k, dtype).kernel
            except ValueError:
                return None

        usable = {name: time for name, time in times.items() if name in self._kernels and planned(name)}
        self._ignored |= times.keys() - usable.keys()
        # A lost winner may have a successor that was never timed, and that is far faster than the runner-up.
        # So the runner-up is forced only where the untuned choice was timed too.
        if _fastest(times) in usable or planned(None) in usable:
            return usable
        return {}

    def find(self, tokens: int, top_k: int, dtype: torch.dtype) -> Choice | None:
        for choice in self._choices.get((top_k, dtype), ()):
            if choice.first <= tokens <= choice.last:
                return choice
        return None

    def describe(self, tokens: int, top_k: int, dtype: torch.dtype, untuned: str) -> str:
        """For `explain`: what the tuning does to this call, and where it no longer fits the build."""
        text = f"has no times for {tokens} tokens at top-{top_k} in {dtype}"
        if choice := self.find(tokens, top_k, dtype):
            first, last, kernel = choice
            text = f"forces {kernel} from {first} to {last} tokens; untuned, it is {untuned}"
        if ignored := ", ".join(sorted(self._ignored)):
            text += f"\n  it ignores kernels that are gone or refuse these experts: {ignored}"
        if new := [name for name in self._kernels if name not in self.tuning.environment.kernels]:
            text += f"\n  it never timed {', '.join(new)}; run `turnout tune` again"
        return text

    def workspace_bytes(self, tokens: int, top_k: int, dtype: torch.dtype) -> int:
        """Enough for every kernel that this chooses for so many tokens or fewer."""
        reached = (choice for choice in self._choices.get((top_k, dtype), ()) if choice.first <= tokens)
        return max(
            (self._workspace_bytes(each, min(each.last, tokens), top_k, dtype) for each in reached), default=0
        )

    def _workspace_bytes(self, choice: Choice, tokens: int, top_k: int, dtype: torch.dtype) -> int:
        return self._plan(choice.kernel, tokens, top_k, dtype).workspace_bytes

    def _plan(self, kernel: str | None, tokens: int, top_k: int, dtype: torch.dtype) -> _native.Plan:
        return _native.explain_kernel(self._experts, tokens, top_k, _views.DTYPES[dtype], kernel)
