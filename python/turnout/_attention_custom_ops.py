"""Attention, the indexer and the cache writes as torch operators, for torch.compile only."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from turnout import _attention_launch as launch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _operator(name: str, fake: Callable[..., Any], *mutated: str) -> Callable[[_Function], _Function]:
    def define(function: _Function) -> _Function:
        operator = torch.library.custom_op(f"turnout::{name}", function, mutates_args=mutated)
        operator.register_fake(fake)
        return cast(_Function, operator)

    return define


def detached(*arguments: Any) -> tuple[Any, ...]:
    """The operators have no gradient, and autograd would ask for one."""
    return tuple(each.detach() if isinstance(each, Tensor) else each for each in arguments)


def _rows_and_lse(q: Tensor, value_dim: int) -> launch.Partial:
    return q.new_empty((*q.shape[:2], value_dim)), q.new_empty(q.shape[:2], dtype=torch.float32)


def _attend(inputs: launch.Inputs, q: Tensor) -> launch.Partial:
    return cast(launch.Partial, launch.attend(inputs, q, None, None, None, return_lse=True))


@_operator("attention", lambda q, k_cache, v_cache, *_: _rows_and_lse(q, v_cache.shape[-1]))
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    page_starts: Tensor | None,
    kernel: str | None,
) -> tuple[Tensor, Tensor]:
    copies: list[Tensor] = []
    tensors = q, k_cache, v_cache, block_table, query_starts, kv_lens
    arguments = *tensors, scale, window, sinks, softcap, k_scale, v_scale, page_starts, kernel
    return _attend(launch.paged_inputs(*arguments, copies), q)


@_operator("mla", lambda q, cache, table, starts, lens, scale, latent, *_: _rows_and_lse(q, latent))
def mla(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    scale: float,
    latent: int,
    sinks: Tensor | None,
    cache_scale: Tensor | None,
    page_starts: Tensor | None,
    kernel: str | None,
) -> tuple[Tensor, Tensor]:
    copies: list[Tensor] = []
    tensors = q, cache, block_table, query_starts, kv_lens
    arguments = *tensors, scale, latent, sinks, cache_scale, page_starts, kernel
    return _attend(launch.mla_inputs(*arguments, copies), q)


@_operator("sparse_mla", lambda q, cache, indices, scale, latent, *_: _rows_and_lse(q, latent))
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    scale: float,
    latent: int,
    sinks: Tensor | None,
    cache_scale: Tensor | None,
    kernel: str | None,
) -> tuple[Tensor, Tensor]:
    copies: list[Tensor] = []
    options = scale, latent, sinks, cache_scale, kernel
    return _attend(launch.sparse_mla_inputs(q, cache, indices, *options, copies), q)


@_operator("merge_attention", lambda values, *_: _rows_and_lse(values, values.shape[-1]))
def merge_attention(
    first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor
) -> tuple[Tensor, Tensor]:
    return launch.merge((first, first_lse), (second, second_lse), None)


def _scores_like(q: Tensor, weights: Tensor, cache: Tensor, block_table: Tensor, *rest: Any) -> Tensor:
    columns = block_table.shape[1] * cache.shape[1] if rest[-1] is None else rest[-1]
    return q.new_empty((q.shape[0], columns), dtype=torch.float32)


@_operator("index_scores", _scores_like)
def index_scores(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    scales: Tensor | None,
    kernel: str | None,
    columns: int | None,
) -> Tensor:
    copies: list[Tensor] = []
    tensors = q, weights, cache, block_table, query_starts, kv_lens
    out = None if columns is None else q.new_empty((len(q), columns), dtype=torch.float32)
    return launch.index_scores(launch.indexer_inputs(*tensors, scales, False, kernel, copies), q, out)


@_operator("index_top_k", lambda q, *rest: q.new_empty((q.shape[0], rest[-1]), dtype=torch.int32))
def index_top_k(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    scales: Tensor | None,
    positions: bool,
    kernel: str | None,
    top_k: int,
) -> Tensor:
    copies: list[Tensor] = []
    tensors = q, weights, cache, block_table, query_starts, kv_lens
    inputs = launch.indexer_inputs(*tensors, scales, positions, kernel, copies)
    return launch.index_top_k(inputs, q, top_k, None, None)


def _nothing(*_: object) -> None:
    return None


write_kv_cache = _operator("write_kv_cache", _nothing, "k_cache", "v_cache")(launch.write_kv_cache)
write_mla_cache = _operator("write_mla_cache", _nothing, "cache")(launch.write_mla_cache)
write_index_cache = _operator("write_index_cache", _nothing, "cache", "scales")(launch.write_index_cache)
