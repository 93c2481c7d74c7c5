"""Results as a picture."""

import io
from pathlib import Path
from typing import Any

from turnout.bench.attention_measure import AttentionResult
from turnout.bench.files import write_whole
from turnout.bench.linear_measure import LinearResult
from turnout.bench.machine import Machine
from turnout.bench.report import LayerReport


def check_plot(path: Path) -> None:
    """Runs before the timing, so that a bad path loses no results."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install 'turnout[plot]'") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot is {str(path)!r}; expected a name that ends in .png, .svg or .pdf.")


def write_plot(
    path: Path,
    machine: Machine,
    layers: list[LayerReport],
    attention: list[AttentionResult],
    linear: list[LinearResult],
    by_kernel: bool,
) -> None:
    """A panel for each layer, for `linear` and for attention. `by_kernel` draws forced kernels apart."""
    from matplotlib.figure import Figure

    count = len(layers) + bool(linear) + bool(attention)
    figure = Figure(figsize=(5.5 * count, 4.5), layout="constrained")
    figure.suptitle(machine.name)
    panels = figure.subplots(1, count, squeeze=False)[0]
    if linear:
        _plot_linear(panels[len(layers)], linear, by_kernel)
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


def _plot_linear(axes: Any, results: list[LinearResult], by_kernel: bool) -> None:
    lines: dict[str, dict[int, float]] = {}
    for result in results:
        name = f"{result.name}, {result.kernel}" if by_kernel else result.name
        lines.setdefault(name, {})[result.tokens] = 100 * result.floor_microseconds / result.microseconds
    for name, points in lines.items():
        axes.semilogx(*zip(*sorted(points.items()), strict=True), "o-", label=name, base=2)
    axes.set(xlabel="tokens", ylabel="share of the floor, %", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="x-small")


def _plot_attention(axes: Any, results: list[AttentionResult], by_kernel: bool) -> None:
    percentages: dict[str, dict[str, float]] = {}
    for result in results:
        times = {f"Turnout {result.kernel}" if by_kernel else "Turnout": result.microseconds}
        for name, time in (times | {peer.name: peer.microseconds for peer in result.peers}).items():
            percentages.setdefault(name, {})[result.name] = 100 * result.floor_microseconds / time
    for name, points in percentages.items():
        axes.plot(list(points.values()), list(points), "o" if name.startswith("Turnout") else "x", label=name)
    axes.set(xlabel="share of the floor, %", xlim=(0, None))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
