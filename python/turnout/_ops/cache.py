"""Writes of new tokens into paged caches, converted to the cache's format on the way.

In each, the new values are bf16 or fp16, and `slots` is int32 or int64 [T] of page * page_size + offset, all
different. A slot outside the cache is skipped. A write moves the cache's version counter, but leaves its
autograd history, which the other slots still have.
"""

from torch import Tensor
from torch.autograd.graph import increment_version

from turnout import _native
from turnout._ops.operators import Mutated, is_tracing, operator, trace


@operator(lambda **_: None)
def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Mutated,
    v_cache: Mutated,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores `k` and `v`, [T, kv_heads, dim], in the caches of `attention`.

    An e4m3 cache gets value / scale, saturating at 448, or at 240 in e4m3fnuz.
    """
    arguments = k, v, k_cache, v_cache, slots, k_scale, v_scale
    if is_tracing():
        return trace(write_kv_cache, *arguments)
    _native.write_kv_cache(*arguments)
    increment_version((k_cache, v_cache))


@operator(lambda **_: None)
def write_mla_cache(
    latent: Tensor, rope: Tensor, cache: Mutated, slots: Tensor, *, cache_scale: Tensor | None = None
) -> None:
    """Stores `latent` [T, latent] and `rope` [T, rope], which may have no columns, in the cache of `mla`."""
    arguments = latent, rope, cache, slots, cache_scale
    if is_tracing():
        return trace(write_mla_cache, *arguments)
    _native.write_mla_cache(*arguments)
    increment_version(cache)


@operator(lambda q_rope, **_: q_rope.new_empty(q_rope.shape))
def rope_write_mla(
    q_rope: Tensor,
    latent: Tensor,
    rope: Tensor,
    cache: Mutated,
    slots: Tensor,
    cos_sin: Tensor,
    *,
    positions: Tensor | None = None,
    interleaved: bool = False,
    norm: Tensor | None = None,
    epsilon: float = 1e-6,
    cache_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`write_mla_cache` of the normalised `latent` and the rotated `rope`. Returns `q_rope` rotated.

    Args:
        q_rope: [T, heads, rope].
        cos_sin, positions, interleaved: as for `rope_attention`.
        norm: latent's dtype [latent], the weights of its RMSNorm.
    """
    inputs = q_rope, latent, rope, cache, slots, cos_sin
    arguments = *inputs, positions, interleaved, norm, epsilon, cache_scale, out
    if is_tracing():
        return trace(rope_write_mla, *arguments)
    result = _native.rope_write_mla(*arguments)
    increment_version(cache)
    return result


@operator(lambda **_: None)
def write_index_cache(
    keys: Tensor, cache: Mutated, slots: Tensor, *, scales: Mutated | None = None, round_scales: bool = False
) -> None:
    """Stores `keys` [T, dim] in the indexer's cache.

    An e4m3 key gets a scale of its own in `scales`: max(its largest magnitude, 1e-4) / 448, or / 224 in
    e4m3fnuz, raised to a power of two if `round_scales`.
    """
    arguments = keys, cache, slots, scales, round_scales
    if is_tracing():
        return trace(write_index_cache, *arguments)
    _native.write_index_cache(*arguments)
    increment_version(cache if scales is None else (cache, scales))
