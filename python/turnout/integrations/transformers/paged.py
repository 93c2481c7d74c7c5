"""What the layers are handed in a forward pass over paged caches, which has all its new tokens in one row."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from turnout._layers.paged_batch import Batch


class PagedLayer(NamedTuple):
    caches: tuple[Tensor, Tensor]
    """The keys and the values; or latent attention's rows, and its indexer's keys."""
    batch: Batch
    slots: Tensor
    window: int | None


PagedStep = Sequence[PagedLayer]
"""One for each layer. It reaches them as the keyword `paged_step`."""
