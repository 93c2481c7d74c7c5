"""Linear layers of one input, laid end to end so that one product runs them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def join_parameters(parameters: Sequence[Any], device: torch.device) -> None:
    """Makes them views of one tensor, unless one is None."""
    if all(each is not None for each in parameters):
        first, rows = parameters[0], [len(each) for each in parameters]
        with torch.inference_mode(False):
            whole = torch.empty(sum(rows), *first.shape[1:], dtype=first.dtype, device=device)
            for parameter, view in zip(parameters, whole.split(rows), strict=True):
                parameter.data = view.copy_(parameter.detach())


def as_one_tensor(parts: Sequence[Tensor]) -> Tensor | None:
    """None unless they lie end to end in one storage."""
    first, rows = parts[0], 0
    end = first.data_ptr()
    for part in parts:
        if part.data_ptr() != end or part.dtype != first.dtype or not part.is_contiguous():
            return None
        end, rows = end + part.nbytes, rows + part.shape[0]
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():
        return None
    return first.as_strided((rows, *first.shape[1:]), first.stride())


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of it may do more than its class's forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)
