"""Copies between the host and the device that wait for nothing, so that the host can stay a step ahead."""

from typing import Any

import torch
from torch import Tensor


def staged(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Still on the host. PyTorch keeps pinned memory from reuse until the copies from it are over."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


class Download:
    """The values that some tensors have at this point of the stream."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def is_ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def lists(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.tolist() for copy in self._copies]
