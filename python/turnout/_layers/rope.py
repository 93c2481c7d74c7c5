"""Rotary position embedding."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, in_pairs: bool = False) -> Tensor:
    """RoPE on x's last dimension, by halves or by neighbours. The first half of `signed_sin` is negated."""
    return _rotated(x, cos, signed_sin, in_pairs).to(x.dtype)


def rotate_in_place(x: Tensor, cos: Tensor, signed_sin: Tensor, in_pairs: bool = False) -> None:
    x.copy_(_rotated(x, cos, signed_sin, in_pairs))


def _rotated(x: Tensor, cos: Tensor, signed_sin: Tensor, in_pairs: bool) -> Tensor:
    if in_pairs:
        pairs = x.unflatten(-1, (-1, 2))
        cos, signed_sin = (each.unflatten(-1, (2, -1)).mT for each in (cos, signed_sin))
        return torch.addcmul(pairs * cos, pairs.flip(-1), signed_sin).flatten(-2)
    swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, swapped, signed_sin)


def rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From [..., pairs] to the [..., 1, 2 * pairs] that `rotate` takes for any number of heads."""
    return torch.cat((cos, cos), -1).unsqueeze(-2), torch.cat((-sin, sin), -1).unsqueeze(-2)
