"""The weight shuffles. Turnout reads weights as checkpoints store them, so each is the identity."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from turnout.integrations.aiter._layouts import keep_plain


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """With `pad_k_to`, a copy whose rows are filled with zeros to a multiple of that many elements."""
    if pad_k_to < 0:
        raise ValueError(f"shuffle_weight: pad_k_to is {pad_k_to}; expected at least 0.")
    keep_plain("x", x, "weight")
    if not pad_k_to or not (missing := -x.shape[-1] % pad_k_to):
        return x
    padded = pad(x.contiguous().view(torch.uint8), (0, missing * x.itemsize))
    return keep_plain("x", padded.view(x.dtype), "weight")


def moe_shuffle_weight(
    src: Tensor,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    layout: tuple[int, int] = (16, 16),
) -> Tensor:
    return keep_plain("src", src, "weight")


def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    return keep_plain("src", src, "weight")


def shuffle_scale(
    src: Tensor, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor:
    return keep_plain("src", src, "scale")


def moe_shuffle_scale(
    src: Tensor, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor:
    return keep_plain("src", src, "scale")


def shuffle_scale_a16w4(src: Tensor, experts_cnt: int, gate_up: bool) -> Tensor:
    return keep_plain("src", src, "scale")


def e8m0_shuffle(scale: Tensor) -> Tensor:
    return keep_plain("scale", scale, "scale")
