"""A device's peak rates, which set the floor: the shortest time that a call's bytes and FLOPs allow."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path

import torch

from turnout import _devices
from turnout.bench import timing

# Read bandwidth, and the rates of large bf16 and FP8 GEMMs, as measured on that card.
_STATED = {"NVIDIA H100 80GB HBM3": (3196e9, 837e12, 1486e12)}


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    cache_bytes: int
    """The last level: a GPU's L2, a CPU's L3."""
    ceilings: str
    """For a known card "stated", else "measured" in this run."""
    bytes_per_second: float
    flops_per_second: float
    fp8_flops_per_second: float

    def floor_seconds(self, weight_bytes: float, flops: float, input_precision: str) -> float:
        peak = self.fp8_flops_per_second if input_precision == "fp8" else self.flops_per_second
        return max(weight_bytes / self.bytes_per_second, flops / peak)


def describe(device: torch.device) -> Machine:
    if device.type == "cpu":
        cache = _cpu_cache_bytes()
        bandwidth = _read_rate(device, max(8 * cache, 2**28))
        peak = max(_gemm_rate(device, 1024, dtype) for dtype in (torch.float32, torch.bfloat16))
        name = f"{_devices.model_name(device)}, {torch.get_num_threads()} threads"
        return Machine(name, cache, "measured", bandwidth, peak, peak)
    facts = torch.cuda.get_device_properties(device)
    if facts.name in _STATED:
        return Machine(facts.name, facts.L2_cache_size, "stated", *_STATED[facts.name])
    peak = _gemm_rate(device, 8192, torch.bfloat16)
    has_fp8 = (facts.major, facts.minor) >= (8, 9)
    fp8_peak = _gemm_rate(device, 8192, torch.float8_e4m3fn) if has_fp8 else peak
    return Machine(facts.name, facts.L2_cache_size, "measured", _read_rate(device, 2**31), peak, fp8_peak)


def _best_seconds(device: torch.device, work: Callable[[], torch.Tensor]) -> float:
    return min(timing.time_steps(lambda _: work(), 4, device, replays=7).seconds)


def _read_rate(device: torch.device, size: int) -> float:
    values = torch.ones(size // 4 // 4096, 4096, dtype=torch.float32, device=device)
    flat, row = values.view(-1), values[0].clone()
    readers = (values.sum, lambda: flat.dot(flat), lambda: values @ row)
    return size / min(_best_seconds(device, read) for read in readers)


def _gemm_rate(device: torch.device, size: int, dtype: torch.dtype) -> float:
    left, right = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
    multiply = functools.partial(torch.mm, left, right.T)
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=device)
        multiply = functools.partial(torch._scaled_mm, left, right.T, one, one, out_dtype=torch.bfloat16)
    return 2 * size**3 / _best_seconds(device, multiply)


def _cpu_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(size.read_text().strip().removesuffix("K")) for size in sizes), default=2**16)


def free_bytes(device: torch.device) -> float:
    """A GPU refuses too large a tensor. The host kills the process instead, so it is asked first."""
    if device.type != "cpu":
        return math.inf
    found = re.search(r"^MemAvailable: *(\d+) kB$", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else math.inf


def check_memory(name: str, size: int, device: torch.device) -> None:
    if size > (free := free_bytes(device)):
        raise ValueError(f"{name} needs {size / 1e9:.1f} GB more memory, and {free / 1e9:.1f} GB is free.")
