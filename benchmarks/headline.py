"""The README's plot and headline ratios, from the JSON of `turnout bench`. Needs matplotlib.

cd benchmarks/h100/separated
python ../../headline.py gpt-oss-{120b,20b,120b-tp8}.json qwen3-30b.json deepseek-v3-tp8.json \\
    --plot ../../../docs/reference/h100.svg
"""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The plot is transparent, so each has a contrast of at least 4 to 1 with white and with GitHub's dark page.
OURS, THEIRS, INK = "#2b7de0", "#c8600f", "#757b83"
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "font.size": 11,
    "svg.hashsalt": "",
}
PANELS_ACROSS = 3
OPTIONS = ("weights", "format", "dtype", "input_precision", "batch_invariant")


@dataclasses.dataclass(frozen=True)
class Cell:
    """Microseconds, all from one run."""

    group: str
    name: str
    tokens: int | None
    ours: float
    floor: float
    peer: float | None
    peer_name: str | None

    @property
    def ratio(self) -> float:
        return (self.peer or math.inf) / self.ours

    def __str__(self) -> str:
        return self.name if self.tokens is None else f"{self.name} at T = {self.tokens}"


def cell_of(group: str, name: str, result: dict[str, Any]) -> Cell:
    if result["error"] is None or result["error"] > result["tolerance"]:
        raise SystemExit(f"{name} gave a wrong output, so its time counts for nothing.")
    best = min(result["peers"], key=lambda peer: peer["microseconds"], default={})
    times = result["microseconds"], result["floor_microseconds"], best.get("microseconds")
    return Cell(group, name, result.get("tokens"), *times, best.get("name"))


def cells_in(run: dict[str, Any]) -> Iterator[Cell]:
    for layer in run["layers"]:
        for result in layer["results"]:
            yield cell_of(f"MoE, {result['routing']} routing", layer["name"], result)
    for result in run.get("attention", []):
        yield cell_of(result["work"]["operation"], result["name"], result)


def worst_runs(cells: Iterable[Cell]) -> list[Cell]:
    """Of the runs of each cell, the one in which a peer did best; without peers, the slowest."""
    runs: dict[tuple[str, str, int | None], list[Cell]] = {}
    for cell in cells:
        runs.setdefault((cell.group, cell.name, cell.tokens), []).append(cell)
    return [min(same, key=lambda cell: (cell.ratio, -cell.ours)) for same in runs.values()]


def check_alike(runs: list[dict[str, Any]]) -> None:
    if len(machines := {run["machine"]["name"] for run in runs}) > 1:
        raise SystemExit(f"The runs are from {' and '.join(sorted(machines))}; expected one device.")
    if len(methods := {layer.get("method", "burst") for run in runs for layer in run["layers"]}) > 1:
        raise SystemExit(f"The runs were timed as {' and '.join(sorted(methods))}; expected one method.")
    first: dict[str, dict[str, Any]] = {}
    for layer in (layer for run in runs for layer in run["layers"]):
        for option in OPTIONS:
            if first.setdefault(layer["name"], layer)[option] != layer[option]:
                raise SystemExit(f"The runs of {layer['name']} differ in {option}; expected one layer.")


def summary(group: str, cells: list[Cell]) -> str:
    share = statistics.geometric_mean(cell.floor / cell.ours for cell in cells)
    text = f"{group}: {share:.0%} of the floor over {len(cells)} cells"
    if compared := [cell for cell in cells if cell.peer]:
        worst, best = (choose(compared, key=lambda cell: cell.ratio) for choose in (min, max))
        mean = statistics.geometric_mean(cell.ratio for cell in compared)
        text += (
            f"\n  {mean:.2f} times as fast as the best peer over the {len(compared)} that have one; "
            f"behind in {sum(cell.ratio < 1 for cell in compared)}"
            f"\n  from {worst.ratio:.2f} ({worst}, {worst.peer_name}) "
            f"to {best.ratio:.2f} ({best}, {best.peer_name})"
        )
    return text


def draw_panel(axes: Axes, cells: list[Cell]) -> None:
    tokens = [cell.tokens or 0 for cell in cells]
    ours = [100 * cell.floor / cell.ours for cell in cells]
    theirs = [100 * cell.floor / (cell.peer or math.nan) for cell in cells]
    axes.plot(tokens, ours, "o-", color=OURS, linewidth=2, zorder=3, label="Turnout")
    axes.plot(tokens, theirs, "s--", color=THEIRS, markersize=5, label="the best peer in the same run")
    axes.axhline(100, color=INK, linestyle=":", label="the hardware's floor")
    for place, cell in zip(tokens, cells, strict=True):
        for height, time, color in ((-8, cell.ours, OURS), (-19, cell.peer, THEIRS)):
            axes.text(place, height, f"{time:.0f}" if time else "", color=color, fontsize=9, ha="center")
    top = max([108, *(share + 4 for share in ours + theirs if share > 100)])
    axes.set(xscale="log", ylim=(-23, top), yticks=range(0, 101, 25), xlabel="tokens", title=cells[0].name)
    axes.set_xticks(tokens, map(str, tokens), fontsize=9)
    axes.minorticks_off()
    axes.margins(x=0.08)


def draw(path: Path, machine: str, cells: list[Cell]) -> None:
    names = list(dict.fromkeys(cell.name for cell in cells))
    places = len(names) + 1  # The last holds the legend.
    rows, columns = math.ceil(places / PANELS_ACROSS), min(places, PANELS_ACROSS)
    with rc_context(STYLE):
        figure = Figure(figsize=(3.4 * columns, 2.9 * rows), layout="constrained")
        figure.supylabel("floor / time, %", fontsize=11)
        panels = figure.subplots(rows, columns, squeeze=False).flatten()
        for axes, name in zip(panels, names, strict=False):
            draw_panel(
                axes, sorted((cell for cell in cells if cell.name == name), key=lambda c: c.tokens or 0)
            )
        for axes in panels[len(names) :]:
            axes.axis("off")
        title = f"One MoE layer, random weights\n{machine}\nHigher is faster; figures in microseconds"
        panels[len(names)].legend(
            *panels[0].get_legend_handles_labels(), loc="center", frameon=False, title=title
        )
        figure.savefig(
            path, transparent=True, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--plot", type=Path, help="where to draw uniform routing: .svg or .png")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_bytes()) for path in arguments.runs]
    for path, run in zip(arguments.runs, runs, strict=True):
        if run.get("format_version") != 1 or "machine" not in run:
            raise SystemExit(f"{path} is not version 1 of `turnout bench`'s JSON.")
    check_alike(runs)
    cells = worst_runs(cell for run in runs for cell in cells_in(run))
    print("Geometric means")
    for group in dict.fromkeys(cell.group for cell in cells):
        print(summary(group, [cell for cell in cells if cell.group == group]))
    if arguments.plot:
        draw(arguments.plot, runs[0]["machine"]["name"], [cell for cell in cells if "uniform" in cell.group])


if __name__ == "__main__":
    main()
