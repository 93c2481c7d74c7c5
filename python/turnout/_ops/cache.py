"""Writes of new tokens into paged caches, rounded to the cache's format on the way.

In each, the new values are bf16 or fp16, and `slots` is int32 or int64 [T] of page * page_size + offset, all
different. A slot outside the cache is skipped.
"""

from torch import Tensor
from torch.compiler import is_compiling

from turnout import _attention_custom_ops as custom_ops
from turnout import _attention_launch as launch


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores `k` and `v`, [T, kv_heads, dim], in the caches of `attention`.

    An e4m3 cache gets value / scale, saturating at 448.
    """
    if is_compiling():
        k, v, k_scale, v_scale = custom_ops.detached(k, v, k_scale, v_scale)
        custom_ops.write_kv_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    else:
        launch.write_kv_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale)


def write_mla_cache(
    latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, *, cache_scale: Tensor | None = None
) -> None:
    """Stores `latent` [T, latent] and `rope` [T, rope], which may have no columns, in the cache of `mla`."""
    if is_compiling():
        latent, rope, cache_scale = custom_ops.detached(latent, rope, cache_scale)
        custom_ops.write_mla_cache(latent, rope, cache, slots, cache_scale)
    else:
        launch.write_mla_cache(latent, rope, cache, slots, cache_scale)


def write_index_cache(
    keys: Tensor, cache: Tensor, slots: Tensor, *, scales: Tensor | None = None, round_scales: bool = False
) -> None:
    """Stores `keys` [T, dim] in the indexer's cache.

    An e4m3 key gets a scale of its own in `scales`: max(its largest magnitude, 1e-4) / 448, raised to a
    power of two if `round_scales`.
    """
    if is_compiling():
        custom_ops.write_index_cache(keys.detach(), cache, slots, scales, round_scales)
    else:
        launch.write_index_cache(keys, cache, slots, scales, round_scales)
