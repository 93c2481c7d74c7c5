"""The clock of these benchmarks."""

import time
from collections.abc import Callable

import torch


def timed(run: Callable[[], object]) -> float:
    """One thread is timed by its own clock, which other processes disturb far less."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    run()
    return clock() - start
