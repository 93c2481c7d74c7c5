"""One call of attention or the indexer: Turnout's time, the floor, each peer's time, and everyone's error."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from turnout._arguments import dtype_name
from turnout._ops.plan import refusal
from turnout.bench.attention_workload import Arguments, Work
from turnout.bench.machine import Machine, check_memory
from turnout.bench.peers import attention as attention_peers
from turnout.bench.peers.comparison import PeerResult, fastest, is_installed, version_of
from turnout.bench.timing import MAX_COPIES, Timing, copies_needed, poison, steps_needed, time_steps


@dataclasses.dataclass(frozen=True)
class AttentionResult:
    name: str
    work: Work
    dtype: str
    kernel: str
    microseconds: float
    """The median of `replays`."""
    replays: list[float]
    calls_per_replay: int
    copies: int
    floor_microseconds: float
    cache_bytes: int
    flops: int
    error: float
    tolerance: float
    peers: list[PeerResult]
    notes: list[str]

    @property
    def accurate(self) -> bool:
        return self.error <= self.tolerance


class AttentionBench:
    """Calls rotate through copies of the inputs, each with its own queries, caches and tables."""

    def __init__(
        self, name: str, work: Work, machine: Machine, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.name, self.work, self.device, self.dtype = name, work, device, dtype
        self.notes: list[str] = []
        held = work.requests * work.keys * work.key_bytes + 2 * work.tokens * work.heads * work.key_dim
        check_memory(name, 2 * held, device)
        self.copies = [work.random_call(device, dtype, 0)]
        self.cache_bytes = work.cache_bytes(self.copies[0])
        count = copies_needed(self.cache_bytes, machine.cache_bytes)
        if count == MAX_COPIES:
            self.notes.append(f"{name} is so small that the cache may serve its keys.")
        self.floor = machine.floor_seconds(
            self.cache_bytes, work.flops, "fp8" if work.is_indexer else "native"
        )
        self.steps = steps_needed(self.floor, count, device)
        check_memory(name, (count - 1) * held + self.steps * work.new_output(self.copies[0]).nbytes, device)
        self.copies += [work.random_call(device, dtype, seed) for seed in range(1, count)]

    def measure(self, kernels: Sequence[str | None], peers: Collection[str]) -> list[AttentionResult]:
        """A result for each kernel that applies, all on the same inputs."""
        kernels = [kernel for kernel in kernels if self._applies(kernel)]
        peer_results = self._measure_peers(peers) if kernels else []
        return [self._measure_kernel(kernel, peer_results) for kernel in kernels]

    def _applies(self, kernel: str | None) -> bool:
        # One run may time attention and the indexer, and only attention has a kernel such as "decode".
        attention = dataclasses.replace(self.work, operation="attention").kernel_names(self.device)
        reason: str | None = f'there is no kernel "{kernel}".'
        if kernel in self.work.kernel_names(self.device) or kernel not in attention:
            reason = refusal(functools.partial(self.work.plan, self.copies[0]), kernel)
        if reason:
            self.notes.append(f"For {self.name}, {reason}")
        return reason is None

    def _call(self, number: int) -> Arguments:
        return self.copies[number % len(self.copies)]

    def _error(self, timing: Timing) -> float:
        if not timing.all_finite:
            return math.inf
        return self.work.error(self._call(timing.steps[0]), timing.first_output)

    def _measure_kernel(self, kernel: str | None, peers: list[PeerResult]) -> AttentionResult:
        work, function = self.work, self.work.function
        plan = work.plan(self.copies[0], kernel)
        workspace = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device=self.device)
        outs = [poison(work.new_output(self.copies[0])) for _ in range(self.steps)]

        def step(number: int) -> Tensor:
            return function(**self._call(number), out=outs[number], workspace=workspace, kernel=kernel)

        timing = time_steps(step, self.steps, self.device)
        return AttentionResult(
            name=self.name,
            work=work,
            dtype=dtype_name(self.dtype),
            kernel=plan.kernel,
            microseconds=timing.median * 1e6,
            replays=[seconds * 1e6 for seconds in timing.seconds],
            calls_per_replay=1 if self.device.type == "cpu" else self.steps,
            copies=len(self.copies),
            floor_microseconds=self.floor * 1e6,
            cache_bytes=self.cache_bytes,
            flops=work.flops,
            error=self._error(timing),
            tolerance=work.tolerance(self.dtype),
            peers=peers,
            notes=self.notes,
        )

    def _measure_peers(self, names: Collection[str]) -> list[PeerResult]:
        results = []
        for peer in attention_peers.PEERS:
            if peer.name not in names or not peer.applies(self.work, self.device, self.dtype):
                continue
            if not is_installed(peer.module):
                self.notes.append(f"{peer.name} was not timed: {peer.module} is not installed.")
                continue
            variants = peer.variants(self.work, self.copies)
            if best := fastest(
                peer.name, variants, self.steps, self.device, self._error, f"For {self.name}", self.notes
            ):
                results.append(PeerResult(peer.name, version_of(peer.module), *best, self.cache_bytes))
        return results
