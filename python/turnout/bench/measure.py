"""One layer at one batch size: Turnout's time, the floor, each peer's time, and everyone's error."""

import dataclasses
import functools
import statistics
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from turnout import _reference
from turnout._ops.moe import explain, moe, moe_from_logits
from turnout._ops.plan import Plan, refusal
from turnout.bench.machine import Machine
from turnout.bench.peers import moe as gpu_peers
from turnout.bench.peers.comparison import PeerResult, Prepared, fastest, is_installed, outcome_of, version_of
from turnout.bench.peers.transformers import TransformersComparison, TransformersPeer
from turnout.bench.timing import (
    MAX_COPIES,
    copies_needed,
    host_seconds,
    steps_needed,
    time_steps,
)
from turnout.bench.workload import Call, Layer, random_calls, timed_error


@dataclasses.dataclass(frozen=True)
class Result:
    tokens: int
    routing: str
    kernel: str
    microseconds: float
    """The median of `replays`."""
    replays: list[float]
    calls_per_replay: int
    floor_microseconds: float
    experts_touched: float
    error: float
    tolerance: float
    peers: list[PeerResult]
    host_microseconds: float | None
    """What an eager `moe` on a GPU costs the host, launches included, given `out` and `workspace`."""
    allocating_host_microseconds: float | None
    """The same, given neither."""

    @property
    def accurate(self) -> bool:
        return self.error <= self.tolerance


class Bench:
    """A layer and its peers, set up once for all batch sizes. Calls rotate through copies of its weights."""

    def __init__(
        self,
        layer: Layer,
        machine: Machine,
        dtype: torch.dtype,
        batch_invariant: bool,
        peers: Collection[str],
        method: str = "burst",
    ) -> None:
        self.layer, self.machine, self.dtype, self.batch_invariant = layer, machine, dtype, batch_invariant
        self.device, self.method = layer.experts.device, method
        self.notes: list[str] = []
        count = copies_needed(layer.slots_held(1) * layer.expert_bytes, machine.cache_bytes)
        self.copies = [layer.experts, *(layer.experts._map(torch.clone) for _ in range(count - 1))]
        if count == MAX_COPIES:
            self.notes.append("The layer is so small that the cache may serve its weights.")
        self.transformers = None
        if TransformersPeer.name in peers:
            self.transformers = TransformersComparison(layer, machine, dtype, self.notes)
        self.gpu_peers = self._prepare_gpu_peers(peers)

    def _prepare_gpu_peers(self, names: Collection[str]) -> dict[gpu_peers.Peer, Prepared]:
        prepared: dict[gpu_peers.Peer, Prepared] = {}
        for peer in gpu_peers.applicable(self.layer, self.dtype):
            if peer.name not in names:
                continue
            if missing := [module for module in peer.modules if not is_installed(module)]:
                self.notes.append(f"{peer.name} was not timed: {missing[0]} is not installed.")
                continue
            try:
                prepared[peer] = peer.prepare(self.copies, self.layer.top_k)
            except Exception as failure:
                self.notes.append(f"{peer.name} {outcome_of(failure)}")
        return prepared

    def measure(self, tokens: int, routing: str, kernels: Sequence[str | None]) -> list[Result]:
        """A result for each kernel that applies, all on the same inputs."""
        kernels = [kernel for kernel in kernels if self._applies(tokens, kernel)]
        if not kernels:
            return []
        calls = random_calls(self.layer, tokens, self._call_count(tokens), self.dtype, routing)
        touched = [len(_reference.touched(self.layer.experts, call.choices[0])) for call in calls]
        peers = self.transformers.measure(calls, self.method) if self.transformers else []
        peers += self._measure_gpu_peers(calls)
        return [self._measure_kernel(kernel, calls, routing, touched, peers) for kernel in kernels]

    def _applies(self, tokens: int, kernel: str | None) -> bool:
        if reason := refusal(functools.partial(self.plan, tokens), kernel):
            self.notes.append(f"At {tokens} tokens, {reason}")
        return reason is None

    def plan(self, tokens: int, kernel: str | None = None) -> Plan:
        layer = self.layer
        return explain(
            layer.experts,
            tokens,
            layer.top_k,
            dtype=self.dtype,
            batch_invariant=self.batch_invariant,
            kernel=kernel,
        )

    def _floor(self, tokens: int, experts_touched: float) -> float:
        layer = self.layer
        weight_bytes = experts_touched * layer.expert_bytes
        return self.machine.floor_seconds(weight_bytes, layer.flops(tokens), layer.experts.input_precision)

    def _call_count(self, tokens: int) -> int:
        floor = self._floor(tokens, min(self.layer.slots_held(tokens), self.layer.experts.count))
        return steps_needed(floor, len(self.copies), self.device)

    def _measure_kernel(
        self, kernel: str | None, calls: list[Call], routing: str, touched: list[int], peers: list[PeerResult]
    ) -> Result:
        layer, tokens = self.layer, len(calls[0].x)
        plan = self.plan(tokens, kernel)
        workspace = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device=self.device)
        outs = [torch.full_like(call.x, torch.nan) for call in calls]

        def step(number: int) -> Tensor:
            return moe_from_logits(
                calls[number].x,
                self.copies[number % len(self.copies)],
                calls[number].logits,
                layer.top_k,
                out=outs[number],
                workspace=workspace,
                batch_invariant=self.batch_invariant,
                kernel=kernel,
                **layer.routing,
            )

        timing = time_steps(step, len(calls), self.device, method=self.method)
        timed = [touched[number] for number in timing.steps]
        return Result(
            tokens=tokens,
            routing=routing,
            kernel=plan.kernel,
            microseconds=timing.median * 1e6,
            replays=[seconds * 1e6 for seconds in timing.seconds],
            calls_per_replay=1 if self.device.type == "cpu" else len(calls),
            floor_microseconds=statistics.mean(self._floor(tokens, count) for count in timed) * 1e6,
            experts_touched=statistics.fmean(timed),
            error=timed_error(calls, timing, layer.experts.input_precision),
            tolerance=_reference.tolerance(layer.experts, self.dtype),
            peers=peers,
            host_microseconds=self._host_microseconds(
                calls[0], kernel=kernel, out=outs[0], workspace=workspace
            ),
            allocating_host_microseconds=self._host_microseconds(calls[0], kernel=kernel),
        )

    def _host_microseconds(self, call: Call, **options: Any) -> float | None:
        if self.device.type == "cpu":
            return None
        arguments = call.x, self.layer.experts, *call.choices
        return 1e6 * host_seconds(
            functools.partial(moe, *arguments, batch_invariant=self.batch_invariant, **options)
        )

    def _measure_gpu_peers(self, calls: list[Call]) -> list[PeerResult]:
        error_of = functools.partial(timed_error, calls)
        where, size, results = f"At {len(calls[0].x)} tokens", self.layer.experts.nbytes, []
        for peer, variants in self.gpu_peers.items():
            if best := fastest(
                peer.name, variants(calls), len(calls), self.device, error_of, where, self.notes, self.method
            ):
                results.append(PeerResult(peer.name, version_of(peer.modules[0]), *best, size, peer.routes))
        return results
