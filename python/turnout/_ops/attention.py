"""Attention over paged caches: grouped-query, latent (MLA) and sparse latent."""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, cast, overload

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from turnout import _native
from turnout._ops.operators import Mutated, TensorPair, is_tracing, operator, trace
from turnout._ops.plan import Plan, explainer

_Parameters = ParamSpec("_Parameters")


class _Attention(Protocol[_Parameters]):
    @overload
    def __call__(  # type: ignore[overload-overlap]  # The second case is meant for every other call.
        self, *args: Any, return_lse: Literal[True], **kwargs: Any
    ) -> TensorPair: ...
    @overload
    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Tensor: ...


def _typed_by_return_lse(function: Callable[_Parameters, Tensor | TensorPair]) -> _Attention[_Parameters]:
    """Tells type checkers which calls return a pair, without a copy of the signature for each case."""
    return cast(_Attention[_Parameters], function)


def _explainer(operation: _Attention[_Parameters]) -> Callable[_Parameters, Plan]:
    """Type checkers would otherwise take the parameters of the first overload, which accepts anything."""
    return explainer(operation)


def _results(q: Tensor, value_dim: int, return_lse: bool) -> Tensor | TensorPair:
    values = q.new_empty((*q.shape[:2], value_dim))
    return (values, q.new_empty(q.shape[:2], dtype=torch.float32)) if return_lse else values


@_typed_by_return_lse
@operator(lambda q, v_cache, return_lse, **_: _results(q, v_cache.shape[-1], return_lse))
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    causal: bool = True,
    out: Tensor | TensorPair | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Tensor | TensorPair:
    """Attention over a paged cache, for any mix of prefill and decode: [T, heads, value_dim].

    Args:
        q: bf16 or fp16 [T, heads, key_dim].
        k_cache, v_cache: q's dtype or e4m3 [pages, page_size, kv_heads, key_dim or value_dim].
        block_table: int32 [B, pages of the longest request]. A page id outside the cache is skipped.
        query_starts: int32 [B + 1], ascending. A token outside every request gives zeros.
        kv_lens: int32 [B], the new tokens included.
        scale: multiplies q . k.
        window: a query sees this many keys, its own the last.
        sinks: floating [heads], one more logit in each head's denominator.
        softcap: a scaled score s becomes softcap * tanh(s / softcap).
        k_scale, v_scale: fp32, one value or [kv_heads], which multiply an e4m3 cache's codes.
        page_starts: int32 [B]. `block_table` is then one flat list, where each request's pages begin here.
        causal: if False, each query sees all its request's keys, however few. It takes no `window`.
        out: where to write; with `return_lse` it may be a pair (out, lse).
        workspace: uint8, at least `explain_attention(...).workspace_bytes` long, holding anything.
        return_lse: also returns fp32 [T, heads], the natural logarithm of each softmax's denominator.
        batch_invariant: a token's bits are the same in any batch, in prefill and in decode, however its
            prompt was chunked.
        kernel: forces the kernel of this name. One that does not apply is refused.
    """
    inputs = q, k_cache, v_cache, block_table, query_starts, kv_lens, scale, window, sinks, softcap
    options = k_scale, v_scale, page_starts, causal
    arguments = *inputs, *options, out, workspace, return_lse, batch_invariant, kernel
    return trace(attention, *arguments) if is_tracing() else _native.attention(*arguments)


@_typed_by_return_lse
@operator(lambda q, v_cache, return_lse, **_: _results(q, v_cache.shape[-1], return_lse))
def rope_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Mutated,
    v_cache: Mutated,
    slots: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    cos_sin: Tensor,
    *,
    scale: float,
    positions: Tensor | None = None,
    interleaved: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    epsilon: float = 1e-6,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out: Tensor | TensorPair | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Tensor | TensorPair:
    """The heads' norms, RoPE, `write_kv_cache` and `attention`, in as few launches as the plan can.

    It leaves `q` and `k` as they are. The other arguments are those of the two functions.

    Args:
        cos_sin: floating [positions, rotary_dim], each position's cosines and then its sines. A head's first
            `rotary_dim` channels, a multiple of 16, are rotated.
        positions: int32 or int64 [T], each token's row of `cos_sin`. One outside it gives NaN. Without it,
            token t has row t.
        interleaved: channel 2i pairs with 2i + 1, and not channel i with i + rotary_dim / 2.
        q_norm, k_norm: q's dtype [key_dim], the weights of an RMSNorm of each head before the rotation.
    """
    inputs = q, k, v, k_cache, v_cache, slots, block_table, query_starts, kv_lens, cos_sin, scale
    options = positions, interleaved, q_norm, k_norm, epsilon, window, sinks, softcap, k_scale, v_scale
    arguments = *inputs, *options, out, workspace, return_lse, batch_invariant, kernel
    if is_tracing():
        return trace(rope_attention, *arguments)
    result = _native.rope_attention(*arguments)
    increment_version((k_cache, v_cache))
    return result


@_typed_by_return_lse
@operator(lambda q, latent, return_lse, **_: _results(q, latent, return_lse))
def mla(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    q_rope: Tensor | None = None,
    out: Tensor | TensorPair | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Tensor | TensorPair:
    """Absorbed latent attention: [T, heads, latent]. The other arguments are those of `attention`.

    Args:
        q: bf16 or fp16 [T, heads, latent + rope].
        cache: q's dtype or e4m3 [pages, page_size, latent + rope]; or uint8 rows of 512 e4m3 codes, four
            fp32 scales and the rope values in bf16; or DeepSeek-V4's uint8 [pages, page_size, 584], for a
            latent of 512 and no rope.
        latent: a row's first `latent` values are its value. The whole row is its key.
        cache_scale: fp32, one value, which multiplies an e4m3 cache's codes.
        q_rope: q's dtype [T, heads, rope]. With it, q is only [T, heads, latent], and nothing need join them.
    """
    inputs = q, cache, block_table, query_starts, kv_lens, scale, latent, sinks, cache_scale
    arguments = *inputs, page_starts, q_rope, out, workspace, return_lse, batch_invariant, kernel
    return trace(mla, *arguments) if is_tracing() else _native.mla(*arguments)


@_typed_by_return_lse
@operator(lambda q, latent, return_lse, **_: _results(q, latent, return_lse))
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    q_rope: Tensor | None = None,
    lengths: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
    out: Tensor | TensorPair | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> Tensor | TensorPair:
    """`mla` over chosen keys.

    Args:
        indices: int32 [T, top_k] of page * page_size + offset. One outside the cache is skipped, and a
            repeated one counts each time.
        lengths: int32 [T], how many of each token's indices count. The rest cost no time.
        extra_cache, extra_indices, extra_lengths: a second cache, with the first one's rows and scale and
            pages of any size, and each token's keys in it. One softmax covers the keys of both.
    """
    inputs = q, cache, indices, scale, latent, sinks, cache_scale, q_rope, lengths
    extra = extra_cache, extra_indices, extra_lengths
    arguments = *inputs, *extra, out, workspace, return_lse, batch_invariant, kernel
    return trace(sparse_mla, *arguments) if is_tracing() else _native.sparse_mla(*arguments)


explain_attention = _explainer(attention)
explain_rope_attention = _explainer(rope_attention)
explain_mla = _explainer(mla)
explain_sparse_mla = _explainer(sparse_mla)


@operator(lambda first, **_: _results(first[0], first[0].shape[-1], return_lse=True))
def merge_attention(first: TensorPair, second: TensorPair, *, out: TensorPair | None = None) -> TensorPair:
    """Merges two results (out, lse) of attention over disjoint keys into the result over all of them.

    `out` may be either part. The values of a part whose lse is minus infinity are ignored.
    """
    arguments = first, second, out
    return trace(merge_attention, *arguments) if is_tracing() else _native.merge_attention(*arguments)
