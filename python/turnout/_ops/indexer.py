"""The indexer of DeepSeek-V3.2 and GLM-5, which chooses the keys of `sparse_mla`."""

from torch import Tensor
from torch.compiler import is_compiling

from turnout import _attention_custom_ops as custom_ops
from turnout import _attention_launch as launch
from turnout._arguments import integer
from turnout._custom_ops import deliver
from turnout._ops.plan import Plan, public


def index_scores(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scales: Tensor | None = None,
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
        out: fp32 [T, any number of positions]. By default, those that `block_table` covers.
    """
    tensors = q, weights, cache, block_table, query_starts, kv_lens, scales
    if is_compiling():
        columns = None if out is None else out.shape[-1]
        return deliver(custom_ops.index_scores(*custom_ops.detached(*tensors, kernel, columns)), out)
    copies: list[Tensor] = []
    return launch.index_scores(launch.indexer_inputs(*tensors, False, kernel, copies), q, out)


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
    tensors = q, weights, cache, block_table, query_starts, kv_lens, scales
    if is_compiling():
        return deliver(custom_ops.index_top_k(*custom_ops.detached(*tensors, positions, kernel, top_k)), out)
    copies: list[Tensor] = []
    inputs = launch.indexer_inputs(*tensors, positions, kernel, copies)
    return launch.index_top_k(inputs, q, top_k, out, workspace)


def explain_index_top_k(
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
    kernel: str | None = None,
) -> Plan:
    """The plan of `index_top_k` with these arguments. It reads no tensor's data, and nothing runs."""
    tensors = q, weights, cache, block_table, query_starts, kv_lens, scales
    inputs = launch.indexer_inputs(*tensors, positions, kernel, [])
    return public(inputs.explain(integer("top_k", top_k)))
