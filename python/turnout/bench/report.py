"""Results as a table, as JSON and as a plot."""

import dataclasses
import io
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from turnout import _native
from turnout._tuning import Ladder
from turnout.bench.attention_measure import AttentionResult
from turnout.bench.files import write_whole
from turnout.bench.machine import Machine
from turnout.bench.measure import Bench, Result, dtype_name

FORMAT_VERSION = 1
_FAILED = " FAILED"
_TEXT_COLUMNS = ("routing", "kernel", "work", "peer", "untuned", "tuned")


@dataclasses.dataclass(frozen=True)
class LayerReport:
    name: str
    weights: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: str
    dtype: str
    input_precision: str
    batch_invariant: bool
    weight_bytes: int
    copies: int
    notes: list[str]
    results: list[Result]

    @classmethod
    def of(cls, bench: Bench, results: list[Result]) -> "LayerReport":
        layer, experts = bench.layer, bench.layer.experts
        return cls(
            name=layer.name,
            weights=layer.weights,
            experts=experts.count,
            top_k=layer.top_k,
            hidden=experts.hidden,
            intermediate=experts.intermediate,
            format=experts.gate_up.format,
            dtype=dtype_name(bench.dtype),
            input_precision=experts.input_precision + ("-static" if experts.input_scales else ""),
            batch_invariant=bench.batch_invariant,
            weight_bytes=experts.nbytes,
            copies=len(bench.copies),
            notes=list(dict.fromkeys(bench.notes)),
            results=results,
        )


def print_machine(console: Console, machine: Machine) -> None:
    rates = f"{machine.bytes_per_second / 1e9:,.0f} GB/s, {machine.flops_per_second / 1e12:.3g} TFLOP/s"
    if machine.fp8_flops_per_second != machine.flops_per_second:
        rates += f", {machine.fp8_flops_per_second / 1e12:.4g} TFLOP/s in FP8"
    console.print(f"{machine.name}. Ceilings, {machine.ceilings}: {rates}.")


def print_layer(console: Console, layer: LayerReport) -> None:
    """`console` must have markup off, since a checkpoint's name is the user's text."""
    inputs = layer.dtype if layer.input_precision == "native" else f"{layer.dtype} as {layer.input_precision}"
    console.print(
        f"\n{layer.name}: top-{layer.top_k} of {layer.experts}, hidden {layer.hidden}, intermediate "
        f"{layer.intermediate}; {inputs} inputs{'; batch invariant' * layer.batch_invariant}\n"
        f"weights: {layer.format}, {layer.weight_bytes / 1e6:,.0f} MB; {layer.weights}"
    )
    peers = {peer.name: peer for result in layer.results for peer in result.peers}
    columns = ["tokens", "routing", "kernel", "us", "floor", "share", "error"]
    columns += itertools.chain.from_iterable((name, "ratio") for name in peers)
    rows = [
        [str(each.tokens), each.routing, *_cells(each), *_peer_cells(each, peers)] for each in layer.results
    ]
    print_table(console, columns, rows)
    for name, peer in peers.items():
        own = [each for result in layer.results for each in result.peers if each.name == name]
        variants = " or ".join(dict.fromkeys(each.variant for each in own))
        console.print(
            f"{name} {peer.version} ({variants}; routing {'timed' if peer.routes else 'not timed'}): "
            f"{peer.weight_bytes / 1e6:,.0f} MB of weights, error up to {max(each.error for each in own):.1e}"
        )
    if (least := min(layer.results, key=lambda result: result.tokens)).host_microseconds is not None:
        console.print(
            f"An eager moe of {least.tokens} tokens costs the host {least.host_microseconds:.1f} us, "
            f"or {least.allocating_host_microseconds:.1f} us if it allocates."
        )
    if any(result.microseconds < result.floor_microseconds for result in layer.results):
        console.print("A share above 100% means that the ceilings are too low, as on a busy machine.")
    for note in layer.notes:
        console.print(note)


def print_attention(console: Console, results: list[AttentionResult], notes: list[str]) -> None:
    console.print(f"\nAttention in {results[0].dtype}, over random caches")
    rows = []
    for result in results:
        rates = result.cache_bytes / result.microseconds / 1e3, result.flops / result.microseconds / 1e6
        best = min(result.peers, key=lambda peer: peer.microseconds, default=None)
        rival = ["", "", ""] if best is None else [best.name, *_peer_cells(result, [best.name])]
        rows.append([result.name, *_cells(result), *(f"{rate:.4g}" for rate in rates), *rival])
    columns = ["work", "kernel", "us", "floor", "share", "error", "GB/s", "TFLOP/s", "peer", "us", "ratio"]
    print_table(console, columns, rows)
    peers = [peer for result in results for peer in result.peers]
    for name in dict.fromkeys(peer.name for peer in peers):
        own = [peer for peer in peers if peer.name == name]
        variants = " or ".join(dict.fromkeys(each.variant for each in own))
        console.print(
            f"{name} {own[0].version} ({variants}): error up to {max(each.error for each in own):.1e}"
        )
    for note in dict.fromkeys(notes):
        console.print(note)


def print_ladder(console: Console, name: str, ladder: Ladder, untuned: dict[int, str]) -> None:
    console.print(f"\n{name}: top-{ladder.top_k} in {ladder.dtype}; {ladder.shape}; microseconds")
    kernels = list(dict.fromkeys(itertools.chain(*ladder.microseconds.values())))
    rows = []
    for tokens, times in ladder.microseconds.items():
        fastest = min(times, key=times.__getitem__)
        cells = (_microseconds(times[kernel]) if kernel in times else "" for kernel in kernels)
        gain = times[untuned[tokens]] / times[fastest]
        rows.append([str(tokens), *cells, untuned[tokens], fastest, f"{gain:.2f}x"])
    print_table(console, ["tokens", *kernels, "untuned", "tuned", "gain"], rows)


def print_table(console: Console, columns: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for column in columns:
        table.add_column(column, justify="left" if column in _TEXT_COLUMNS else "right")
    for row in rows:
        table.add_row(*row, style="red" if any(cell.endswith(_FAILED) for cell in row) else None)
    # At its own width: a number that is folded or cut would be misread.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table)


def _cells(result: Result | AttentionResult) -> list[str]:
    cells = [result.kernel]
    cells += map(_microseconds, (result.microseconds, result.floor_microseconds))
    cells.append(f"{result.floor_microseconds / result.microseconds:.0%}")
    cells.append(f"{result.error:.1e}" + ("" if result.accurate else _FAILED))
    return cells


def _peer_cells(result: Result | AttentionResult, names: Iterable[str]) -> list[str]:
    times = {peer.name: peer.microseconds for peer in result.peers}
    cells: list[str] = []
    for time in map(times.get, names):
        cells += ("", "") if time is None else (_microseconds(time), f"{time / result.microseconds:.2f}x")
    return cells


def _microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def write_json(
    path: Path,
    machine: Machine,
    layers: list[LayerReport],
    attention: list[AttentionResult],
    models: Sequence[Any] = (),
) -> None:
    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in fields}

    document = {
        "format_version": FORMAT_VERSION,
        "turnout": _native.__version__,
        "torch": torch.__version__,
        "machine": dataclasses.asdict(machine),
        "layers": [dataclasses.asdict(layer, dict_factory=finite) for layer in layers],
        "attention": [dataclasses.asdict(result, dict_factory=finite) for result in attention],
        "models": [dataclasses.asdict(model, dict_factory=finite) for model in models],
    }
    write_whole(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def check_plot(path: Path) -> None:
    """Before the work, so that none is lost."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install 'turnout[plot]'") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot is {str(path)!r}; expected a name that ends in .png, .svg or .pdf.")


def write_plot(
    path: Path, machine: Machine, layers: list[LayerReport], attention: list[AttentionResult], by_kernel: bool
) -> None:
    """A panel for each layer, and one for attention. With `by_kernel`, each forced kernel is drawn apart."""
    from matplotlib.figure import Figure

    count = len(layers) + bool(attention)
    figure = Figure(figsize=(5.5 * count, 4.5), layout="constrained")
    figure.suptitle(machine.name)
    panels = figure.subplots(1, count, squeeze=False)[0]
    if attention:
        _plot_attention(panels[-1], attention, by_kernel)
    for axes, layer in zip(panels, layers, strict=False):
        lines: dict[tuple[str, str], dict[int, float]] = {}
        for result in layer.results:
            times = {f"Turnout {result.kernel}" if by_kernel else "Turnout": result.microseconds}
            times |= {peer.name: peer.microseconds for peer in result.peers}
            for name, value in (times | {"floor": result.floor_microseconds}).items():
                lines.setdefault((name, result.routing), {})[result.tokens] = value
        for (name, routing), points in lines.items():
            style = ":" if name == "floor" else "o-"
            axes.loglog(*zip(*sorted(points.items()), strict=True), style, label=f"{name}, {routing} routing")
        ticks = sorted({result.tokens for result in layer.results})
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.set_title(f"{layer.name} ({layer.format}; {layer.weights})", parse_math=False, fontsize="medium")
        axes.set(xlabel="tokens", ylabel="microseconds per call")
        axes.grid(alpha=0.3)
        axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    write_whole(path, image.getvalue())


def _plot_attention(axes: Any, results: list[AttentionResult], by_kernel: bool) -> None:
    shares: dict[str, dict[str, float]] = {}
    for result in results:
        times = {f"Turnout {result.kernel}" if by_kernel else "Turnout": result.microseconds}
        for name, time in (times | {peer.name: peer.microseconds for peer in result.peers}).items():
            shares.setdefault(name, {})[result.name] = 100 * result.floor_microseconds / time
    for name, points in shares.items():
        axes.plot(list(points.values()), list(points), "o" if name.startswith("Turnout") else "x", label=name)
    axes.set(xlabel="share of the floor, %", xlim=(0, None))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
