"""The clock of these benchmarks."""

import time
from collections.abc import Callable

import torch


def timed(run: Callable[[], object], device: str = "cpu") -> float:
    """One CPU thread is timed by its own clock, which other processes disturb far less."""
    clock = time.thread_time if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    backend = torch.get_device_module(device)
    backend.synchronize()
    start = clock()
    run()
    backend.synchronize()
    return clock() - start
