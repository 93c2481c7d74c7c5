"""One run of `turnout bench`. A peer may compile for minutes, so each result is kept as it comes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from rich.console import Console

from turnout.bench import machine, report, tables
from turnout.bench.attention_measure import AttentionBench, AttentionResult
from turnout.bench.attention_workload import WORKS, Work
from turnout.bench.linear_measure import LinearBench, LinearResult
from turnout.bench.linear_workload import Matrix
from turnout.bench.measure import Bench, Result
from turnout.bench.workload import Layer
from turnout.cli import options


@dataclasses.dataclass
class Run:
    device: torch.device
    dtype: torch.dtype
    kernels: Sequence[str | None]
    peers: Sequence[str]
    json: Path | None

    def __post_init__(self) -> None:
        self._console = options.plain_console()
        self.machine = machine.describe(self.device)
        self.layers: list[report.LayerReport] = []
        self.attention: list[AttentionResult] = []
        self.linear: list[LinearResult] = []
        tables.print_machine(self._console, self.machine)

    @property
    def accurate(self) -> bool:
        layers = all(result.accurate for layer in self.layers for result in layer.results)
        attention = all(result.accurate for result in self.attention)
        return layers and attention and all(result.accurate for result in self.linear)

    def time_layer(
        self, make: Callable[[], Layer], cells: Sequence[tuple[str, int]], batch_invariant: bool, method: str
    ) -> None:
        """Each cell is a routing and a batch size."""
        with Console(stderr=True).status("Preparing weights"):
            bench = Bench(make(), self.machine, self.dtype, batch_invariant, self.peers, method)
        results: list[Result] = []
        try:
            for routing, tokens in options.progress(cells, "Timing"):
                results += bench.measure(tokens, routing, self.kernels)
                if results:
                    self._save([*self.layers, report.LayerReport.of(bench, results)])
        finally:
            if results:
                self.layers.append(report.LayerReport.of(bench, results))
                tables.print_layer(self._console, self.layers[-1])
        if not results:
            raise ValueError(bench.notes[-1])

    def time_linear(
        self, matrices: Mapping[str, Matrix], sizes: Sequence[int], batch_invariant: bool
    ) -> None:
        notes: list[str] = []
        try:
            for name in options.progress(list(matrices), "Timing"):
                notes += self._time_matrix(name, matrices[name], sizes, batch_invariant)
        finally:
            if self.linear:
                tables.print_linear(self._console, self.linear, notes)
        if not self.linear:
            raise ValueError(notes[-1])

    def _time_matrix(
        self, name: str, matrix: Matrix, sizes: Sequence[int], batch_invariant: bool
    ) -> list[str]:
        bench = LinearBench(name, matrix, self.machine, self.device, self.dtype, batch_invariant, self.peers)
        for tokens in sizes:
            self.linear += bench.measure(tokens, self.kernels)
        if self.linear:
            self._save(self.layers)
        return bench.notes

    def time_attention(self, names: Sequence[str], batch_invariant: bool) -> None:
        notes: list[str] = []
        for name in options.progress(names, "Timing"):
            notes += self._time_work(name, dataclasses.replace(WORKS[name], batch_invariant=batch_invariant))
        if self.attention:
            tables.print_attention(self._console, self.attention, notes)
        elif notes:
            raise ValueError(notes[-1])

    def _time_work(self, name: str, work: Work) -> list[str]:
        if work.is_indexer and work.batch_invariant:
            return [f"{name} was not timed: the indexer has no batch_invariant."]
        bench = AttentionBench(name, work, self.machine, self.device, self.dtype)
        self.attention += bench.measure(self.kernels, self.peers)
        if self.attention:
            self._save(self.layers)
        return bench.notes

    def _save(self, layers: list[report.LayerReport]) -> None:
        if self.json is not None:
            report.write_json(self.json, self.machine, layers, self.attention, linear=self.linear)
