"""A forward pass over Turnout's paged caches, with every request's new tokens in one row."""

from typing import NamedTuple

from torch import Tensor

from turnout._layers.mla.steps import MlaCache
from turnout._layers.paged_batch import Batch


class PagedStep(NamedTuple):
    """What every layer of one forward pass needs. It reaches them as the keyword `paged_step`."""

    batch: Batch
    slots: Tensor
    page_size: int
    pools: tuple[list[Tensor], list[Tensor]]
    """The keys' and the values' [slots, kv_heads, dim]."""

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = (pool[layer].unflatten(0, (-1, self.page_size)) for pool in self.pools)
        return keys, values

    def latent_cache(self, layer: int, width: int) -> MlaCache:
        """Even layers use the keys' pool and odd ones the values'. The indexer's key ends each row."""
        rows = self.pools[layer % 2][layer // 2].flatten(1).unflatten(0, (-1, self.page_size))
        return MlaCache(rows[..., :width], None, rows[..., width:])
