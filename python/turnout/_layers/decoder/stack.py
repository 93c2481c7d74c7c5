"""The layers in order, and what they share during a step."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor

from turnout._layers.decoder.projection import Projection
from turnout._layers.paged_batch import PagedLayer
from turnout._layers.rope import rotation


class Sublayer(Protocol):
    """Attention or a feed-forward block. It returns its update to the residual stream, and does not add it.

    The next sublayer's first launch does: it gets that update as `x`, and writes x + `residual` to `summed`.
    """

    @property
    def sizes(self) -> Hashable:
        """Sublayers whose sizes are equal share their buffers."""

    def buffers(self, x: Tensor) -> Any: ...

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None, summed: Tensor | None) -> Tensor: ...


class Step:
    """It makes buffers and views first, so that no PyTorch kernel and little Python lie between launches."""

    paged: PagedLayer
    """The current layer's."""
    indices: Tensor | None = None
    """The keys that the last indexer chose."""

    def __init__(self, x: Tensor, positions: Tensor, cos_sin: Tensor, kinds: Sequence[Sublayer]) -> None:
        self.tokens, self.positions, self.cos_sin = len(x), positions, cos_sin
        self.stream, self.normed, self.update = x.new_empty((3, *x.shape)).unbind()
        self.buffers = {each.sizes: each.buffers(x) for each in kinds}

    @functools.cached_property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """For `rotate`."""
        return rotation(*self.cos_sin.index_select(0, self.positions).chunk(2, 1))


class Decoder:
    def __init__(
        self,
        layers: Sequence[tuple[Sublayer, Sublayer]],
        head: Projection,
        cos_sin: Tensor,
        multiplier: float = 1.0,
    ) -> None:
        """`head` has the final norm. `multiplier` scales each update, at the price of a launch."""
        self.layers, self._head, self._cos_sin, self._multiplier = layers, head, cos_sin, multiplier
        self._kinds = list({each.sizes: each for layer in layers for each in layer}.values())

    def head(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self._head(x, x.new_empty((len(x), self._head.width)) if out is None else out, residual)

    def run(
        self, stream: Tensor, positions: Tensor, paged: Sequence[PagedLayer], layers: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """The last update, and the residual stream without it. It overwrites `stream`.

        The stream alternates between two buffers, since a sum in place would take a launch of its own.
        """
        step, multiplier = Step(stream, positions, self._cos_sin, self._kinds), self._multiplier
        x, residual, summed = stream, None, None
        for (attention, feed_forward), step.paged in zip(self.layers[layers], paged[layers], strict=True):
            x = attention(step, x, residual, summed)
            x = feed_forward(step, x if multiplier == 1 else x.mul_(multiplier), stream, step.stream)
            x, residual, summed = x if multiplier == 1 else x.mul_(multiplier), step.stream, stream
        return x, step.stream
