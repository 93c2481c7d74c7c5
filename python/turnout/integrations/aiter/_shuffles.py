"""The weight shuffles. Turnout reads weights as checkpoints store them, so each is the identity."""

import weakref

from torch import Tensor, UntypedStorage

# Engines set `is_shuffled` themselves on whatever a shuffle returns. This tells such a mark from AITER's.
_seen: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def check_unshuffled(name: str, weight: Tensor) -> None:
    if getattr(weight, "is_shuffled", False) and weight.untyped_storage() not in _seen:
        raise ValueError(
            f"{name} is marked is_shuffled, but not by Turnout's shuffle; expected the checkpoint's layout. "
            "Call turnout.integrations.aiter.install() before the weights load."
        )


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> Tensor:
    check_unshuffled("x", x)
    _seen.add(x.untyped_storage())
    return x


def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    return shuffle_weight(src)


def shuffle_scale(
    src: Tensor, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor:
    return src


def shuffle_scale_a16w4(src: Tensor, experts_cnt: int, gate_up: bool) -> Tensor:
    return src


def e8m0_shuffle(scale: Tensor) -> Tensor:
    return scale
