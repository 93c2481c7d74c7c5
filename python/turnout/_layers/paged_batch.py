"""Where the new tokens of a paged batch go."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """The arguments of these names in `attention`."""

    block_table: Tensor
    query_starts: Tensor
    kv_lens: Tensor

    def places(self, tokens: int, page_size: int) -> tuple[Tensor, Tensor]:
        """Each token's position and cache slot. The slot is -1 outside every request or past the table."""
        table, starts, lengths = self
        token = torch.arange(tokens, dtype=torch.int32, device=table.device)
        if table.numel() == 0:
            return token, torch.full_like(token, -1)
        found = torch.searchsorted(starts.contiguous(), token, right=True) - 1
        request = found.clamp(0, len(table) - 1)
        position = (lengths - starts[1:])[request] + token
        wanted = position // page_size
        column = wanted.clamp(0, table.shape[1] - 1)
        slot = table[request, column].long() * page_size + position % page_size
        return position, slot.where((found == request) & (wanted == column), -1)


class PagedLayer(NamedTuple):
    """What one layer needs of a step over paged caches."""

    caches: tuple[Tensor, Tensor]
    """The keys and the values; or latent attention's rows, and its indexer's keys."""
    batch: Batch
    slots: Tensor
    window: int | None
