"""The indexer of DeepSeek-V3.2, DeepSeek-V4 and GLM-5, which chooses the keys of `sparse_mla`."""

import torch
from torch import Tensor

from turnout import _native
from turnout._ops.operators import is_tracing, operator, trace
from turnout._ops.plan import explainer


def _scores(
    q: Tensor, cache: Tensor, block_table: Tensor, out_shape: list[int] | None, **_: object
) -> Tensor:
    columns = block_table.shape[1] * cache.shape[1] if out_shape is None else out_shape[-1]
    return q.new_empty((q.shape[0], columns), dtype=torch.float32)


@operator(_scores, sized_by_out=True)
def index_scores(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scales: Tensor | None = None,
    tokens_per_key: int = 1,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """out[t, s] = scales[s] * sum over h of weights[t, h] * relu(q[t, h] . key s of t's request).

    A position that the token does not see scores minus infinity. The batch is that of `attention`.

    Args:
        q: [T, heads, dim] in the cache's dtype, or in bf16 or fp16 over an e4m3 cache.
        weights: floating [T, heads].
        cache: bf16, fp16 or e4m3 [pages, page_size, dim].
        scales: fp32 [pages, page_size], with an e4m3 cache only.
        tokens_per_key: a power of two. The token at position p sees the first (p + 1) // tokens_per_key
            keys. `kv_lens` still counts tokens; pages and results count keys.
        out: fp32 [T, any number of positions]. By default, those that `block_table` covers.
    """
    arguments = q, weights, cache, block_table, query_starts, kv_lens, scales, tokens_per_key, out, kernel
    return trace(index_scores, *arguments) if is_tracing() else _native.index_scores(*arguments)


@operator(lambda q, top_k, **_: q.new_empty((q.shape[0], top_k), dtype=torch.int32))
def index_top_k(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    top_k: int = 2048,
    scales: Tensor | None = None,
    positions: bool = False,
    tokens_per_key: int = 1,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Each token's best keys by `index_scores`, in order of position, then -1: int32 [T, top_k].

    The earlier key wins a tie, and a score of NaN or minus infinity is never chosen.

    Args:
        positions: gives positions in the request, not the slots that `sparse_mla` takes.
        workspace: uint8, at least `explain_index_top_k(...).workspace_bytes` long, holding anything.
    """
    inputs = q, weights, cache, block_table, query_starts, kv_lens
    arguments = *inputs, top_k, scales, positions, tokens_per_key, out, workspace, kernel
    return trace(index_top_k, *arguments) if is_tracing() else _native.index_top_k(*arguments)


explain_index_top_k = explainer(index_top_k)
