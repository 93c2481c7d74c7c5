"""What the layers are handed in a forward pass over paged caches, which has all its new tokens in one row."""

from collections.abc import Sequence

from turnout._layers.paged_batch import PagedLayer

PagedStep = Sequence[PagedLayer]
"""One for each layer. It reaches them as the keyword `paged_step`."""
