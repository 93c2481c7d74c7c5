"""Which kernel a tuning gives each batch size of one layer's experts."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from turnout import _arguments, _native, _views
from turnout._tuning.file import DTYPES, Shape, Tuning

Times = dict[str, float]


class Span(NamedTuple):
    first: int
    last: int
    kernel: str


def spans(microseconds: dict[int, Times]) -> list[Span]:
    """The fastest kernel from the least batch size timed to the greatest, with times linear in between."""
    rungs = sorted(microseconds.items())
    pieces = [Span(tokens, tokens, min(times, key=times.__getitem__)) for tokens, times in rungs]
    for below, above in itertools.pairwise(rungs):
        pieces += _between(*below, *above)
    merged: list[Span] = []
    for span in sorted(pieces):
        if merged and merged[-1].kernel == span.kernel and merged[-1].last + 1 == span.first:
            span = span._replace(first=merged.pop().first)
        merged.append(span)
    return merged


def _between(low: int, low_times: Times, high: int, high_times: Times) -> Iterator[Span]:
    """A kernel that was timed at one end only may not apply anywhere in between."""
    kernels = [kernel for kernel in low_times if kernel in high_times]

    def fastest(tokens: int) -> str:
        return min(
            kernels, key=lambda each: low_times[each] * (high - tokens) + high_times[each] * (tokens - low)
        )

    def overtaken(first: int) -> int:
        """Of straight lines, one that has lost the lead never leads again."""
        lead = fastest(first)
        return first + bisect.bisect(range(first, high), False, key=lambda tokens: fastest(tokens) != lead)

    first = low + 1
    while kernels and first < high:
        end = overtaken(first)
        yield Span(first, end - 1, fastest(first))
        first = end


class Choices:
    """Checked against these experts, so that no call is refused for what the tuning chose."""

    def __init__(self, tuning: Tuning, shape: Shape, experts: _native.Experts) -> None:
        self.tuning, self._experts = tuning, experts
        self._spans = {
            (ladder.top_k, DTYPES[ladder.dtype]): spans(ladder.microseconds)
            for ladder in tuning.ladders
            if ladder.shape == shape
        }
        if not self._spans:
            raise ValueError(
                f"{tuning.name} has no times for {shape}; its first are for {tuning.ladders[0].shape}."
            )
        self._options = {name: _native.MoeOptions(False, False, name) for name in tuning.setting.kernels}
        for (top_k, dtype), chosen in self._spans.items():
            for span in chosen:
                self._check_applies(span, top_k, dtype)

    def _check_applies(self, span: Span, top_k: int, dtype: torch.dtype) -> None:
        for tokens in (span.first, span.last):
            try:
                self._workspace_bytes(span, tokens, top_k, dtype)
            except ValueError as error:
                cause = f"at {tokens} tokens, {str(error).removeprefix('moe: ')}"
                raise ValueError(f"{self.tuning.name} does not suit these experts: {cause}") from None

    def span(self, tokens: int, top_k: int, dtype: torch.dtype) -> Span | None:
        for span in self._spans.get((top_k, dtype), ()):
            if span.first <= tokens <= span.last:
                return span
        return None

    def options(self, tokens: int, top_k: int, dtype: torch.dtype) -> _native.MoeOptions:
        span = self.span(tokens, top_k, dtype)
        return _arguments.DEFAULT_MOE_OPTIONS if span is None else self._options[span.kernel]

    def workspace_bytes(self, tokens: int, top_k: int, dtype: torch.dtype) -> int:
        """Enough for every kernel that this chooses for so many tokens or fewer."""
        reached = (span for span in self._spans.get((top_k, dtype), ()) if span.first <= tokens)
        return max(
            (self._workspace_bytes(span, min(span.last, tokens), top_k, dtype) for span in reached), default=0
        )

    def _workspace_bytes(self, span: Span, tokens: int, top_k: int, dtype: torch.dtype) -> int:
        return _native.workspace_bytes(
            self._experts, tokens, top_k, _views.DTYPES[dtype], self._options[span.kernel]
        )
