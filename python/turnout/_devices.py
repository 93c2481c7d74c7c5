"""A `device` argument, and whether this build of Turnout can run there."""

import ctypes
import functools
import mmap
import platform
import re
import warnings
from pathlib import Path

import torch
from torch.types import Device

from turnout import _native

# A smaller tensor may not hold a whole huge page of 2 MiB.
_MIN_HUGE_BYTES = 4 << 20


def named(device: Device) -> torch.device:
    """The CPU, meta, or a CUDA device that is present, with its index."""
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "")
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'.")
    if chosen.type != "cuda":
        return torch.device(chosen.type)
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device!r}, but PyTorch finds {count} CUDA devices here.")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def usable(device: Device) -> torch.device:
    """Refuses a GPU before anything is loaded onto it. None is the GPU if Turnout can use it, or the CPU."""
    if device is None and not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = named("cuda" if device is None else device)
    obstacle = gpu_obstacle(chosen.index) if chosen.type == "cuda" else None
    if obstacle is None:
        return chosen
    if device is not None:
        raise ValueError(f"device is {device!r}, where Turnout cannot run: {obstacle}")
    warnings.warn(f"Using the CPU, since Turnout cannot run on {chosen}: {obstacle}", stacklevel=2)
    return torch.device("cpu")


def model_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    found = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def kernel_names(device: torch.device) -> list[str]:
    """The rows of its back end's MoE table, which depend on no other fact."""
    return _native.kernel_names(_native.DeviceFacts(device.type != "cpu", 0, 0, 0))


@functools.cache
def is_hopper(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


def gpu_obstacle(ordinal: int) -> str | None:
    """Why no kernel runs on this GPU: the build, the driver or the card."""
    try:
        _native.facts_of(ordinal)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def empty_weights(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On the host it asks for huge pages, from which two Zen 3 cores read 10% faster. Linux may decline."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu" and tensor.nbytes >= _MIN_HUGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor
