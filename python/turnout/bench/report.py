"""Results as a table, as JSON and as a plot."""

import dataclasses
import io
import itertools
import json
import math
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from turnout import _native
from turnout.bench.machine import Machine
from turnout.bench.measure import Bench, Result, dtype_name

FORMAT_VERSION = 1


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
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for column in columns:
        table.add_column(
            column, justify="left" if column in ("routing", "kernel") else "right", overflow="fold"
        )
    for result in layer.results:
        table.add_row(*_cells(result), style=None if result.accurate else "red")
    console.print(table)
    for name, peer in peers.items():
        own = [each for result in layer.results for each in result.peers if each.name == name]
        variants = " or ".join(dict.fromkeys(each.variant for each in own))
        console.print(
            f"{name} {peer.version} ({variants}; routing not timed): {peer.weight_bytes / 1e6:,.0f} MB of "
            f"weights in {layer.dtype}, error up to {max(each.error for each in own):.1e}"
        )
    if any(result.microseconds < result.floor_microseconds for result in layer.results):
        console.print("A share above 100% means that the ceilings are too low, as on a busy machine.")
    for note in layer.notes:
        console.print(note)


def _cells(result: Result) -> list[str]:
    cells = [str(result.tokens), result.routing, result.kernel]
    cells += map(_microseconds, (result.microseconds, result.floor_microseconds))
    cells.append(f"{result.floor_microseconds / result.microseconds:.0%}")
    cells.append(f"{result.error:.1e}" + ("" if result.accurate else " FAILED"))
    for peer in result.peers:
        cells += (_microseconds(peer.microseconds), f"{peer.microseconds / result.microseconds:.2f}x")
    return cells


def _microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def write_json(path: Path, machine: Machine, layers: list[LayerReport]) -> None:
    def finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in fields}

    document = {
        "format_version": FORMAT_VERSION,
        "turnout": _native.__version__,
        "torch": torch.__version__,
        "machine": dataclasses.asdict(machine),
        "layers": [dataclasses.asdict(layer, dict_factory=finite) for layer in layers],
    }
    _replace(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def check_plot(path: Path) -> None:
    """Before the work, so that none is lost."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install 'turnout[plot]'") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot is {str(path)!r}; expected a name that ends in .png, .svg or .pdf.")


def write_plot(path: Path, machine: Machine, layers: list[LayerReport], by_kernel: bool) -> None:
    """A panel for each layer. With `by_kernel`, each forced kernel has a line of its own."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(layers), 4.5), layout="constrained")
    figure.suptitle(machine.name)
    for axes, layer in zip(figure.subplots(1, len(layers), squeeze=False)[0], layers, strict=True):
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
    _replace(path, image.getvalue())


def _replace(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a terminal
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
