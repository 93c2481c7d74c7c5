"""All of MLA between a layer's projections, in three launches, for the few tokens of a decode step."""

from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from turnout import _native


def try_short_mla(
    q: tuple[Tensor, Tensor],
    new_row: tuple[Tensor, Tensor],
    cache: Tensor,
    slots: Tensor,
    batch: tuple[Tensor, Tensor, Tensor],
    key_up: Tensor,
    value_up: Tensor,
    **options: Any,
) -> Tensor | None:
    """Returns [T, heads, value]; or None, having done nothing, where the separate calls are to be made.

    Those are `rope_write_mla`, the product with `key_up`, `mla`, and the product with `value_up`.

    Args:
        q: [T, heads, nope] and [T, heads, rope].
        new_row: the latent and the key's rope part.
        key_up, value_up: [heads, nope, latent] and [heads, value, latent], ready as under `weight_ready`.
        options: `scale`, and `rope_write_mla`'s `cos_sin`, `positions`, `interleaved`, `norm` and `epsilon`.
    """
    if not (cache.is_cuda and cache.dtype == key_up.dtype and key_up.stride(2) == value_up.stride(2) == 1):
        return None
    out = _native.try_absorbed_mla(*q, *new_row, cache, slots, key_up, value_up, *batch, **options)
    if out is not None:
        increment_version(cache)
    return out
