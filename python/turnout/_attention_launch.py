"""The eager calls of attention, the indexer and the cache writes.

A view keeps no tensor alive, so each function that may copy an argument leaves the copy in its caller's
`copies`, which outlives the launch.
"""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from turnout import _native
from turnout._arguments import flag, integer, kernel_name, real
from turnout._views import aligned_view, dense_view, mark_written, optional_view, view

_Number = TypeVar("_Number", int, float)
_LEAST_FLOAT = torch.finfo(torch.float32).tiny

Partial = tuple[Tensor, Tensor]
Inputs = _native.PagedInputs | _native.MlaInputs | _native.SparseMlaInputs


def _batch(
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    page_starts: Tensor | None,
    copies: list[Tensor],
) -> _native.PagedBatch:
    return _native.PagedBatch(
        dense_view("block_table", block_table, copies),
        dense_view("query_starts", query_starts, copies),
        dense_view("kv_lens", kv_lens, copies),
        None if page_starts is None else dense_view("page_starts", page_starts, copies),
    )


def _not_zero(name: str, value: _Number) -> _Number:
    """C++ spells None as 0, which a caller must not reach by accident or by underflow."""
    if abs(value) < _LEAST_FLOAT:
        raise ValueError(f"{name} is {value}; expected a positive number, or None.")
    return value


def paged_inputs(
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
    copies: list[Tensor],
) -> _native.PagedInputs:
    return _native.PagedInputs(
        aligned_view("q", q, copies),
        view("k_cache", k_cache),
        view("v_cache", v_cache),
        _batch(block_table, query_starts, kv_lens, page_starts, copies),
        _native.AttentionOptions(
            real("scale", scale),
            0 if window is None else _not_zero("window", integer("window", window)),
            0.0 if softcap is None else _not_zero("softcap", real("softcap", softcap)),
            optional_view("sinks", sinks),
            optional_view("k_scale", k_scale),
            optional_view("v_scale", v_scale),
            kernel_name(kernel),
        ),
    )


def _mla_options(
    scale: float, latent: int, sinks: Tensor | None, cache_scale: Tensor | None, kernel: str | None
) -> _native.MlaOptions:
    return _native.MlaOptions(
        real("scale", scale),
        integer("latent", latent),
        optional_view("sinks", sinks),
        optional_view("cache_scale", cache_scale),
        kernel_name(kernel),
    )


def mla_inputs(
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
    copies: list[Tensor],
) -> _native.MlaInputs:
    return _native.MlaInputs(
        aligned_view("q", q, copies),
        view("cache", cache),
        _batch(block_table, query_starts, kv_lens, page_starts, copies),
        _mla_options(scale, latent, sinks, cache_scale, kernel),
    )


def sparse_mla_inputs(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    scale: float,
    latent: int,
    sinks: Tensor | None,
    cache_scale: Tensor | None,
    kernel: str | None,
    copies: list[Tensor],
) -> _native.SparseMlaInputs:
    return _native.SparseMlaInputs(
        aligned_view("q", q, copies),
        view("cache", cache),
        dense_view("indices", indices, copies),
        _mla_options(scale, latent, sinks, cache_scale, kernel),
    )


def _output_views(
    function: str, out: Tensor, lse: Tensor | None, copies: list[Tensor]
) -> tuple[_native.View, _native.View | None]:
    out_view, lse_view = aligned_view("out", out, copies), optional_view("lse", lse)
    if copies and lse_view is not None:  # C++ sees only the copy
        _native.check_apart(function, "out", view("out", out), "lse", lse_view)
    return out_view, lse_view


def attend(
    inputs: Inputs,
    q: Tensor,
    out: Tensor | None,
    lse: Tensor | None,
    workspace: Tensor | None,
    return_lse: bool,
) -> Tensor | Partial:
    if out is None:
        out = q.new_empty((*q.shape[:2], inputs.value_dim()))
    if lse is None and return_lse:
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    copies: list[Tensor] = []
    inputs.run(*_output_views("attention", out, lse, copies), workspace)
    if copies:
        out.copy_(copies[0])
    mark_written(out, lse, workspace)
    return out if lse is None else (out, lse)


def merge(first: Partial, second: Partial, out: Partial | None) -> Partial:
    copies: list[Tensor] = []
    first_views = aligned_view("first[0]", first[0], copies), view("first[1]", first[1])
    second_views = aligned_view("second[0]", second[0], copies), view("second[1]", second[1])
    values, lse = out or (each.new_empty(each.shape) for each in first)
    result: list[Tensor] = []
    out_view, _ = _output_views("merge_attention", values, lse, result)
    _native.merge_attention(*first_views, *second_views, out_view, view("lse", lse))
    if result:
        values.copy_(result[0])
    mark_written(values, lse)
    return values, lse


def indexer_inputs(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    scales: Tensor | None,
    positions: bool,
    kernel: str | None,
    copies: list[Tensor],
) -> _native.IndexerInputs:
    return _native.IndexerInputs(
        aligned_view("q", q, copies),
        view("weights", weights),
        view("cache", cache),
        optional_view("scales", scales),
        _batch(block_table, query_starts, kv_lens, None, copies),
        flag("positions", positions),
        kernel_name(kernel),
    )


def index_scores(inputs: _native.IndexerInputs, q: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        out = q.new_empty((*q.shape[:1], inputs.max_keys()), dtype=torch.float32)
    copies: list[Tensor] = []
    inputs.scores(dense_view("out", out, copies))
    mark_written(out)
    return out.copy_(copies[0]) if copies else out


def index_top_k(
    inputs: _native.IndexerInputs, q: Tensor, top_k: int, out: Tensor | None, workspace: Tensor | None
) -> Tensor:
    top_k = integer("top_k", top_k)
    if not 1 <= top_k <= _native.max_positions:
        raise ValueError(f"index_top_k: top_k is {top_k}; expected 1 to {_native.max_positions}.")
    if out is None:
        out = q.new_empty((*q.shape[:1], top_k), dtype=torch.int32)
    copies: list[Tensor] = []
    out_view = dense_view("out", out, copies)
    if out.shape[-1:] != (top_k,):
        raise ValueError(f"index_top_k: out has shape {list(out.shape)}, but top_k is {top_k}.")
    inputs.top_k(out_view, workspace)
    mark_written(out, workspace)
    return out.copy_(copies[0]) if copies else out


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    copies: list[Tensor] = []
    _native.write_kv_cache(
        aligned_view("k", k, copies),
        aligned_view("v", v, copies),
        view("k_cache", k_cache),
        view("v_cache", v_cache),
        view("slots", slots),
        optional_view("k_scale", k_scale),
        optional_view("v_scale", v_scale),
    )
    increment_version((k_cache, v_cache))


def write_mla_cache(
    latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, cache_scale: Tensor | None
) -> None:
    copies: list[Tensor] = []
    _native.write_mla_cache(
        aligned_view("latent", latent, copies),
        aligned_view("rope", rope, copies),
        view("cache", cache),
        view("slots", slots),
        optional_view("cache_scale", cache_scale),
    )
    increment_version(cache)


def write_index_cache(
    keys: Tensor, cache: Tensor, slots: Tensor, scales: Tensor | None, round_scales: bool
) -> None:
    copies: list[Tensor] = []
    _native.write_index_cache(
        aligned_view("keys", keys, copies),
        view("cache", cache),
        optional_view("scales", scales),
        view("slots", slots),
        flag("round_scales", round_scales),
    )
    increment_version(cache if scales is None else (cache, scales))
