"""One matrix at one batch size: the time of `linear`, the floor, PyTorch's time, and both errors."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

import turnout
from turnout import _reference
from turnout._arguments import dtype_name
from turnout._ops.plan import refusal
from turnout.bench.linear_workload import Matrix
from turnout.bench.machine import Machine, check_memory
from turnout.bench.peers.comparison import PeerResult, version_of
from turnout.bench.shapes import random_matrix
from turnout.bench.timing import Timing, copies_needed, poison, steps_needed, time_steps
from turnout.bench.workload import checked_rows

PEER = "torch.mm"
# A graph holds up to hundreds of equal calls, so its replays differ little.
_REPLAYS = 7
# Enough for a router's matrix.
_MAX_COPIES = 256
_CHECKED_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class LinearResult:
    name: str
    matrix: Matrix
    tokens: int
    dtype: str
    batch_invariant: bool
    kernel: str
    microseconds: float
    """The median of `replays`."""
    replays: list[float]
    calls_per_replay: int
    copies: int
    floor_microseconds: float
    weight_bytes: int
    error: float
    tolerance: float
    peers: list[PeerResult]

    @property
    def accurate(self) -> bool:
        return self.error <= self.tolerance


class LinearBench:
    """Calls rotate through copies of the weight. The peer's copies hold its values in 16 bits."""

    def __init__(
        self,
        name: str,
        matrix: Matrix,
        machine: Machine,
        device: torch.device,
        dtype: torch.dtype,
        batch_invariant: bool,
        peers: Collection[str],
    ) -> None:
        self.name, self.matrix, self.machine, self.device, self.dtype = name, matrix, machine, device, dtype
        self.batch_invariant = batch_invariant
        self.notes: list[str] = []
        is_dense, dense_bytes = matrix.format == "dense", 2 * matrix.rows * matrix.columns
        check_memory(name, (2 if is_dense else 8) * dense_bytes + 4 * machine.cache_bytes, device)
        weight = random_matrix(matrix.format, matrix.rows, matrix.columns, dtype, device)
        self.values = (weight.values if is_dense else weight.dequantize())[0]
        self.copies = [weight, *(weight._map(torch.clone) for _ in range(1, self._count(weight.nbytes)))]
        if len(self.copies) == _MAX_COPIES:
            self.notes.append(f"{name} is so small that the cache may serve its weights.")
        self.peer_copies: list[Tensor] = []
        if PEER in peers and is_dense:
            self.peer_copies = [each.values[0].T for each in self.copies]
        elif PEER in peers:
            self.peer_copies = [self.values.to(dtype).T for _ in range(self._count(dense_bytes))]
        # Each goes on from where the last batch size left it, since the CPU times only a few calls of each.
        self._weights, self._peer_weights = itertools.cycle(self.copies), itertools.cycle(self.peer_copies)

    def _count(self, size: int) -> int:
        return copies_needed(size, self.machine.cache_bytes, _MAX_COPIES)

    def _floor(self, tokens: int, weight_bytes: int) -> float:
        return self.machine.floor_seconds(weight_bytes, 2 * tokens * self.values.numel(), "native")

    def measure(self, tokens: int, kernels: Sequence[str | None]) -> list[LinearResult]:
        """A result for each kernel that applies, all on the same inputs."""
        generator = torch.Generator(self.device).manual_seed(tokens)
        x = self.values.new_empty(tokens, self.matrix.columns, dtype=self.dtype).normal_(generator=generator)
        kernels = [kernel for kernel in kernels if self._applies(x, kernel)]
        if not kernels:
            return []
        rows = checked_rows(tokens, _CHECKED_TOKENS)
        expected = _reference.product(x[rows], self.values)

        def error_of(timing: Timing) -> float:
            return (
                _reference.row_error(timing.first_output[rows], expected) if timing.all_finite else math.inf
            )

        peers = [self._measure_peer(x, error_of)] if self.peer_copies else []
        return [self._measure_kernel(x, kernel, error_of, peers) for kernel in kernels]

    def _plan(self, x: Tensor, kernel: str | None) -> turnout.Plan:
        return turnout.explain_linear(x, self.copies[0], batch_invariant=self.batch_invariant, kernel=kernel)

    def _applies(self, x: Tensor, kernel: str | None) -> bool:
        if reason := refusal(functools.partial(self._plan, x), kernel):
            self.notes.append(f"For {self.name}, {reason}")
        return reason is None

    def _time(self, x: Tensor, product: Callable[..., Tensor], weight_bytes: int, copies: int) -> Timing:
        steps = steps_needed(self._floor(len(x), weight_bytes), copies, self.device)
        check_memory(self.name, 2 * steps * len(x) * self.matrix.rows, self.device)
        outs = poison(x.new_empty(steps, len(x), self.matrix.rows)).unbind()
        return time_steps(lambda number: product(outs[number]), steps, self.device, _REPLAYS)

    def _measure_peer(self, x: Tensor, error_of: Callable[[Timing], float]) -> PeerResult:
        size = self.peer_copies[0].nbytes
        timing = self._time(
            x, lambda out: torch.mm(x, next(self._peer_weights), out=out), size, len(self.peer_copies)
        )
        variant = f"{dtype_name(self.dtype)} weights"
        return PeerResult(PEER, version_of("torch"), variant, timing.median * 1e6, error_of(timing), size)

    def _measure_kernel(
        self, x: Tensor, kernel: str | None, error_of: Callable[[Timing], float], peers: list[PeerResult]
    ) -> LinearResult:
        plan, size = self._plan(x, kernel), self.copies[0].nbytes
        workspace = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device=self.device)
        call = functools.partial(
            turnout.linear, workspace=workspace, batch_invariant=self.batch_invariant, kernel=kernel
        )
        timing = self._time(x, lambda out: call(x, next(self._weights), out=out), size, len(self.copies))
        return LinearResult(
            name=self.name,
            matrix=self.matrix,
            tokens=len(x),
            dtype=dtype_name(self.dtype),
            batch_invariant=self.batch_invariant,
            kernel=plan.kernel,
            microseconds=timing.median * 1e6,
            replays=[seconds * 1e6 for seconds in timing.seconds],
            calls_per_replay=1 if self.device.type == "cpu" else len(timing.steps),
            copies=len(self.copies),
            floor_microseconds=self._floor(len(x), size) * 1e6,
            weight_bytes=size,
            error=error_of(timing),
            tolerance=_reference.linear_tolerance(self.dtype, self.matrix.rows, self.matrix.columns),
            peers=peers,
        )
