"""Which slots this rank computes, and AITER's sorted form of them. Turnout's own sort is private."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from turnout.integrations.aiter._enums import refuse

# An entry of `sorted_ids` holds its token in this many low bits, and its place in the top-k above them.
TOKEN_BITS = 24


def local_ids(topk_ids: Tensor, expert_mask: Tensor | None, num_local_tokens: Tensor | None) -> Tensor:
    """Each slot's expert among those that the mask keeps, or -1 if it or its row is masked."""
    ids = topk_ids
    if expert_mask is not None:
        places = pad(expert_mask.cumsum(0) * expert_mask - 1, (0, 1), value=-1)
        ids = places[ids.clamp(-1, len(expert_mask))]
    if num_local_tokens is not None:
        rows = torch.arange(len(ids), device=ids.device)
        ids = ids.masked_fill((rows >= num_local_tokens.reshape(-1)[:1])[:, None], -1)
    return ids


def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
    output: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The slots by expert and then token, each expert's padded to whole blocks.

    Returns (sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids, moe_buf).
    """
    refuse(
        "moe_sorting",
        return_local_topk_ids=return_local_topk_ids,
        flat=flat,
        output_aux=output_aux,
        output=output is not None,
    )
    (tokens, top_k), device = topk_ids.shape, topk_ids.device
    if tokens >= 1 << TOKEN_BITS:
        raise ValueError(f"moe_sorting: topk_ids has {tokens} rows; expected fewer than {1 << TOKEN_BITS}.")
    ids = local_ids(topk_ids, expert_mask, num_local_tokens).flatten().long()
    # Slots that no local expert takes sort last, and are written past the result's end.
    experts, slots = ids.masked_fill((ids < 0) | (ids >= num_experts), num_experts).sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=device))
    padded_starts = pad(((starts.diff() + block_size - 1) // block_size * block_size).cumsum(0), (1, 0))
    capacity = tokens * top_k + num_experts * block_size - top_k
    places = torch.arange(len(slots), device=device) + (padded_starts - starts)[experts]
    places = places.masked_fill(experts == num_experts, capacity).clamp(max=capacity)

    sorted_ids = torch.full((capacity + 1,), top_k << TOKEN_BITS | tokens, dtype=torch.int32, device=device)
    sorted_ids.scatter_(0, places, (slots % top_k << TOKEN_BITS | slots // top_k).int())
    sorted_weights = torch.zeros(capacity + 1, dtype=torch.float32, device=device)
    sorted_weights.scatter_(0, places, topk_weights.flatten().float()[slots])
    block_starts = torch.arange(0, capacity, block_size, device=device)
    block_experts = torch.searchsorted(padded_starts[1:], block_starts, right=True, out_int32=True)
    real_tokens = ids.new_full((1,), tokens) if num_local_tokens is None else num_local_tokens.view(-1)[:1]
    counts = torch.cat((padded_starts[-1:], real_tokens)).int()
    shape = (tokens, model_dim) if accumulate or expert_mask is not None else (0, 0)
    moe_buf = torch.zeros(shape, dtype=moebuf_dtype, device=device)
    return sorted_ids[:-1], sorted_weights[:-1], block_experts, counts, moe_buf
