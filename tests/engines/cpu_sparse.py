"""PyTorch in place of the Triton kernels and the streams around vLLM's sparse MLA, for the CPU platform."""

import torch


def _requests_of_tokens(query_starts, out, mapped, tokens):
    out[:tokens] = 0
    out[:mapped] = torch.repeat_interleave(query_starts.diff())
    return out[:tokens]


def _rows(requests, table, positions, *, BLOCK_SIZE, BLOCK_STRIDE_ROWS, **_):
    pages = table[requests].gather(1, positions.clamp(min=0).long() // BLOCK_SIZE)
    rows = (pages * BLOCK_STRIDE_ROWS + positions % BLOCK_SIZE).where(positions >= 0, -1)
    return rows, (rows >= 0).sum(1)


def _rows_of_group(self, layer, positions, requests, table, block, *, block_stride_rows, **_):
    return _rows(requests, table, positions, BLOCK_SIZE=block, BLOCK_STRIDE_ROWS=block_stride_rows)


def install():
    from vllm.model_executor.layers.attention import sparse_mla_attention
    from vllm.v1.attention.backends.mla.index_group import SparseMLAIndexGroup
    from vllm.v1.attention.ops import metadata

    metadata.compute_token_to_req_indices = _requests_of_tokens
    sparse_mla_attention.triton_convert_req_index_to_global_index = _rows
    SparseMLAIndexGroup._convert_once = _rows_of_group
    SparseMLAIndexGroup.set_logical_topk_ready = lambda self, layer: None
