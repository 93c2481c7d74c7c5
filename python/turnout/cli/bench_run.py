"""One run of `turnout bench`. A peer may compile for minutes, so each result is kept as it comes."""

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


class Run:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        kernels: Sequence[str | None],
        peers: Sequence[str],
        json: Path | None,
    ) -> None:
        self._device, self._dtype, self._kernels, self._peers, self._json = (
            device,
            dtype,
            kernels,
            peers,
            json,
        )
        self._console = options.plain_console()
        self.machine = machine.describe(device)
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
            bench = Bench(make(), self.machine, self._dtype, batch_invariant, self._peers)
        results: list[Result] = []
        try:
            for routing, tokens in options.progress(cells, "Timing"):
                results += bench.measure(tokens, routing, self._kernels)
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
        bench = AttentionBench(name, WORKS[name], self.machine, self._device, self._dtype)
        self.attention += bench.measure(self._kernels, self._peers)
        if self.attention:
            self._save(self.layers)
        return bench.notes

    def _save(self, layers: list[report.LayerReport]) -> None:
        if self._json is not None:
            report.write_json(self._json, self.machine, layers, self.attention)
