"""Packed matrices of one input, stacked along their rows, so that one launch multiplies them all."""

from collections.abc import Sequence

import torch

from turnout._weights.weight import Weight

MAX_ROWS = 1 << 18


def can_join(weights: Sequence[Weight]) -> bool:
    """No block of scales may straddle two. Global scales can differ only between the halves of the rows."""
    first, rows = weights[0], [weight.shape[1] for weight in weights]
    return (
        all(_kind(weight) == _kind(first) for weight in weights)
        and all(count % first.block[0] == 0 for count in rows[:-1])
        and (first.global_scale is None or (first.global_scale.dim() == 1 and rows == rows[:1] * 2))
        and sum(rows) <= MAX_ROWS
    )


def _kind(weight: Weight) -> tuple[object, ...]:
    tensors = [(name, held.dtype, held.shape[2:]) for name, held in weight._parts().items()]
    return weight.format, weight.block, weight.device, tensors


def join(weights: Sequence[Weight], device: torch.device | None) -> tuple[Weight, tuple[Weight, ...]]:
    """A copy of them all as one Weight, and each as a view of that."""
    wholes, views = {}, {}
    for name in weights[0]._parts():
        parts = [weight._parts()[name] for weight in weights]
        first, is_global = parts[0], parts[0].dim() == 1
        rows = [1 if is_global else part.shape[1] for part in parts]
        wholes[name] = first.new_empty((1, sum(rows), *first.shape[2:]), device=device)
        pairs = zip(wholes[name].split(rows, 1), parts, strict=True)
        views[name] = [(view[:, 0] if is_global else view).copy_(part) for view, part in pairs]
    return weights[0]._with(wholes), tuple(
        weight._with({name: each[place] for name, each in views.items()})
        for place, weight in enumerate(weights)
    )
