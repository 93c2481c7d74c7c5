"""The tables and the plot of the stored runs of `turnout bench-vllm` and `bench-sglang`, for tables.py."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from headline import INK, OURS, PANELS_ACROSS, STYLE
from matplotlib import rc_context
from matplotlib.figure import Figure

from turnout.bench.engine.results import ENGINES

Json = dict[str, Any]
Table = tuple[list[str], list[Sequence[str]]]

START_UP = "Start-up"


def check(path: Path, document: Json) -> None:
    """Another back end may have failed, and is then left out. Stock and Turnout may not."""
    for comparison in document.get("engines", []):
        runs = {run["name"]: run for run in finished(comparison)}
        if "stock" not in runs or not any(run["turnout"] for run in runs.values()):
            raise SystemExit(f"{path} lacks a finished run of {comparison['model']} on stock or on Turnout.")
        if not all(run["agrees"] for run in runs.values()):
            raise SystemExit(f"{path} holds a wrong output, so its times count for nothing.")
        if len({run["card"] for run in runs.values()}) > 1:
            raise SystemExit(f"{path} compares {comparison['model']} across cards; expected one card.")


def finished(comparison: Json) -> list[Json]:
    runs = (run for run in comparison["runs"] if run["error"] is None)
    return sorted(runs, key=lambda run: (run["turnout"], run["name"]))


def comparisons_in(documents: list[Json]) -> list[Json]:
    return [comparison for document in documents for comparison in document["engines"]]


def turnout_run(comparison: Json) -> Json:
    """The one with no arguments of its own, unless the model needs some."""
    return next(run for run in finished(comparison) if run["turnout"])


def label(comparison: Json, quote: str = "`") -> str:
    """With whatever sets it apart from the whole model under the default workload."""
    workload = comparison["workload"]
    lengths = workload["input_len"], workload["output_len"]
    parts = [quote + comparison["model"] + quote]
    parts += [f"{comparison['model_layers']} layers"] * (not comparison["all_layers"])
    parts += ["{} in and {} out".format(*lengths)] * (lengths != (1024, 1024))
    return ", ".join(parts)


def units(documents: list[Json]) -> dict[str, str]:
    figures = [figure for each in comparisons_in(documents) for figure in turnout_run(each)["figures"]]
    figures.sort(key=lambda figure: (figure["name"] == START_UP, figure["unit"] == "ms"))
    return {figure["name"]: figure["unit"] for figure in figures}


def setting(documents: list[Json]) -> str:
    runs = [turnout_run(each) for each in comparisons_in(documents)]
    engines = (
        f"{name} {run['versions'][key]}"
        for run in runs
        for key, name in ENGINES.items()
        if key in run["versions"]
    )
    devices = (run["device"] for run in runs)
    return f"{' and '.join(dict.fromkeys(engines))} on an {' or '.join(dict.fromkeys(devices))}"


def ratios(documents: list[Json]) -> Table:
    names = [name for name in units(documents) if name != START_UP]

    def row(comparison: Json) -> Sequence[str]:
        speeds = turnout_run(comparison)["speed_over_stock"]
        return [label(comparison), *(f"**{speeds[name]:.2f}x**" if name in speeds else "" for name in names)]

    return ["Model", *names], list(map(row, comparisons_in(documents)))


def figures(documents: list[Json]) -> Table:
    columns = units(documents)

    def cell(run: Json, figure: Json) -> str:
        speed = run["speed_over_stock"].get(figure["name"])
        return f"{figure['value']:.0f}" + ("" if speed is None else f" ({speed:.2f}x)")

    def rows(comparison: Json) -> Iterator[Sequence[str]]:
        for place, run in enumerate(finished(comparison)):
            cells = {figure["name"]: cell(run, figure) for figure in run["figures"]}
            same = f"{run['agreement']['same_tokens']:.0%}" if run["agreement"] else ""
            model = "" if place else label(comparison)
            yield [model, f"`{run['name']}`", *(cells.get(name, "") for name in columns), same]

    header = ["Model", "Configuration", *(f"{name}, {unit}" for name, unit in columns.items()), "Same tokens"]
    return header, [row for comparison in comparisons_in(documents) for row in rows(comparison)]


def options(documents: list[Json]) -> Table:
    def experts(run: Json) -> str:
        return ", ".join(each["backend"] for each in run["layers"] if each["kind"] == "moe")

    def row(comparison: Json) -> Sequence[str]:
        stock = next(run for run in comparison["runs"] if run["name"] == "stock")
        return [label(comparison), experts(stock), comparison["arguments"] and f"`{comparison['arguments']}`"]

    return ["Model", "Stock's experts", "`--engine-args`"], list(map(row, comparisons_in(documents)))


def draw(path: Path, documents: list[Json]) -> None:
    comparisons = comparisons_in(documents)
    names = [name for name in units(documents) if name != START_UP]
    rows = math.ceil(len(names) / (PANELS_ACROSS + 1))
    columns = math.ceil(len(names) / rows)
    with rc_context(STYLE):
        size = 2.4 + 2 * columns, 0.4 + rows * (0.7 + 0.35 * len(comparisons))
        figure = Figure(figsize=size, layout="constrained")
        figure.supxlabel(f"Turnout's speed over stock {setting(documents)}", fontsize=11)
        panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()
        for axes, name in zip(panels, names, strict=False):
            speeds = [turnout_run(each)["speed_over_stock"].get(name, 0) for each in comparisons]
            bars = axes.barh(range(len(speeds)), speeds, height=0.6, color=OURS)
            axes.bar_label(bars, [f"{speed:.2f}x" if speed else "" for speed in speeds], padding=3)
            axes.axvline(1, color=INK, linestyle=":")
            axes.set_yticks(range(len(speeds)), [label(each, quote="") for each in comparisons])
            axes.set(title=name, ylim=(len(speeds) - 0.5, -0.5), xmargin=0.35)
        for axes in panels[len(names) :]:
            axes.axis("off")
        figure.savefig(path, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)
