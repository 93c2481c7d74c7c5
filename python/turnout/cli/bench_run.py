"""One run of `turnout bench`. A peer may compile for minutes, so each result is kept as it comes."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from rich.console import Console

from turnout.bench import machine, report, tables
from turnout.bench.attention_measure import AttentionBench, AttentionResult
from turnout.bench.attention_workload import WORKS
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
        tables.print_machine(self._console, self.machine)

    @property
    def accurate(self) -> bool:
        layers = all(result.accurate for layer in self.layers for result in layer.results)
        return layers and all(result.accurate for result in self.attention)

    def time_layer(
        self, make: Callable[[], Layer], cells: Sequence[tuple[str, int]], batch_invariant: bool
    ) -> None:
        """Each cell is a routing and a batch size."""
        with Console(stderr=True).status("Preparing weights"):
            bench = Bench(make(), self.machine, self.dtype, batch_invariant, self.peers)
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

    def time_attention(self, names: Sequence[str]) -> None:
        notes = [note for name in options.progress(names, "Timing") for note in self._time_work(name)]
        if self.attention:
            tables.print_attention(self._console, self.attention, notes)
        elif notes:
            raise ValueError(notes[-1])

    def _time_work(self, name: str) -> list[str]:
        bench = AttentionBench(name, WORKS[name], self.machine, self.device, self.dtype)
        self.attention += bench.measure(self.kernels, self.peers)
        if self.attention:
            self._save(self.layers)
        return bench.notes

    def _save(self, layers: list[report.LayerReport]) -> None:
        if self.json is not None:
            report.write_json(self.json, self.machine, layers, self.attention)
