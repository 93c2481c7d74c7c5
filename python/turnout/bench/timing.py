"""The clock: replays of one CUDA graph on a GPU, single calls on the CPU."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

REPLAYS = 15
# Idling keeps a GPU from its power limit, which would make a time depend on what ran before it.
_IDLE_PER_BUSY = 2
# How long the "sustained" method keeps a GPU busy before it times it.
_HEATING_SECONDS = 1.0
# Calls that take seconds vary little, so on the CPU a slow one is timed fewer times.
_CPU_TIME_LIMIT_SECONDS = 10.0
# A graph holds about this much work, so that the cost of launching it is negligible.
_GRAPH_SECONDS = 5e-3
_MIN_GRAPH_CALLS, _MAX_GRAPH_CALLS = 8, 128
MAX_COPIES = 64
# A peer's variant that is this much slower than its best, after so many replays, is not replayed further.
_GIVE_UP_RATIO, _TRIAL_REPLAYS = 1.1, 2
_UNWRITTEN_INDEX = -2
# Too few to fill the queue of launches, which would make the host wait for the GPU.
_HOST_CALLS = 24

Step = Callable[[int], Tensor]
"""Makes the call of this number, and returns its output."""


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: list[float]
    """The time of one call, for each replay."""
    steps: range
    """The numbers of the steps that were timed."""
    first_output: Tensor
    """What the first of them wrote while it was timed."""
    all_finite: bool
    """For all timed outputs. They start poisoned, so this also finds a row that nothing wrote."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def copies_needed(call_bytes: float, cache_bytes: int, most: int = MAX_COPIES) -> int:
    """Enough that twice the cache is read between two calls on the same copy."""
    return min(1 + math.ceil(2 * cache_bytes / call_bytes), most)


def steps_needed(floor_seconds: float, copies: int, device: torch.device) -> int:
    if device.type == "cpu":
        return REPLAYS + 1
    calls = round(_GRAPH_SECONDS / floor_seconds)
    return round_up(min(max(calls, _MIN_GRAPH_CALLS), _MAX_GRAPH_CALLS), copies)


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def poison(output: Tensor) -> Tensor:
    return output.fill_(torch.nan if output.is_floating_point() else _UNWRITTEN_INDEX)


def time_steps(
    step: Step,
    steps: int,
    device: torch.device,
    replays: int = REPLAYS,
    give_up_above: float = math.inf,
    method: str = "burst",
) -> Timing:
    """A GPU's replay is steps 0 to `steps` - 1. The CPU's is one step, another each time.

    On a GPU, `method` may be "separated" or "flushed", which put a kernel after each step and subtract its
    time, or "sustained", which never lets the GPU idle.
    """
    if device.type == "cpu":
        return _time_calls(step, replays)
    with torch.cuda.device(device):
        return _time_graph(step, steps, replays, give_up_above, method)


def host_seconds(launch: Callable[[], Tensor]) -> float:
    """The median time in which `launch` returns, while the GPU is left to catch up."""
    seconds = []
    for _ in range(_HOST_CALLS):
        start = time.perf_counter()
        out = launch()
        seconds.append(time.perf_counter() - start)
    torch.cuda.synchronize(out.device)
    return statistics.median(seconds)


def _time_calls(step: Step, replays: int) -> Timing:
    seconds: list[float] = []
    outputs = []
    while len(seconds) <= replays and sum(seconds) < _CPU_TIME_LIMIT_SECONDS:
        start = time.perf_counter()
        outputs.append(step(len(seconds)))
        seconds.append(time.perf_counter() - start)
    # Step 0 only warms up, unless it took so long that there was no other.
    first = min(1, len(seconds) - 1)
    return Timing(seconds[first:], range(first, len(seconds)), outputs[first], _finite(outputs[first:]))


def _spacer(method: str) -> Callable[[], Tensor] | None:
    """A plain kernel: it starts once the one before it has ended, and lets none start before its own end."""
    if method == "separated":
        return functools.partial(torch.zeros(1, device="cuda").add_, 1)
    if method == "flushed":
        # Writing would leave dirty lines, which the next step would have to write back.
        cache_bytes = torch.cuda.get_device_properties("cuda").L2_cache_size
        return torch.ones(2 * cache_bytes // 4, device="cuda").sum
    return None


def _time_graph(step: Step, steps: int, replays: int, give_up_above: float, method: str) -> Timing:
    spacer = _spacer(method)
    overhead = _time_graph(lambda _: spacer(), steps, REPLAYS, math.inf, "burst").median if spacer else 0
    step(-1)
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for number in range(steps):
            outputs.append(step(number))
            if spacer:
                spacer()
    heating, idling = (_HEATING_SECONDS, 0) if method == "sustained" else (0, _IDLE_PER_BUSY)
    busy = _replay_seconds(graph)
    while busy < heating:
        busy += _replay_seconds(graph)
    for output in outputs:
        poison(output)
    torch.cuda.synchronize()
    seconds = []
    for _ in range(replays):
        busy = _replay_seconds(graph)
        seconds.append(busy / steps - overhead)
        time.sleep(idling * busy)
        if len(seconds) >= _TRIAL_REPLAYS and min(seconds) > _GIVE_UP_RATIO * give_up_above:
            break
    return Timing(seconds, range(steps), outputs[0].clone(), _finite(outputs))


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _finite(outputs: list[Tensor]) -> bool:
    return all(
        (each.isfinite() if each.is_floating_point() else each != _UNWRITTEN_INDEX).all() for each in outputs
    )
