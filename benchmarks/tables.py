"""Rewrites the measured tables of the README and docs/reference/benchmarks.md from the stored runs.

    python benchmarks/tables.py

Each table replaces what stands between `<!-- generated: NAME -->` and `<!-- end -->`. A table whose runs
are not stored is left out. It also draws the plot of the runs in engines/.
"""

import json
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import engine_runs
import headline

FOLDER = Path(__file__).parent
PAGES = (FOLDER.parent / "README.md", FOLDER.parent / "docs/reference/benchmarks.md")
ENGINE_PLOT = "docs/reference/vllm.svg"
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

Json = dict[str, Any]
Row = Sequence[str]

# Those that only release 0.1.0's runs have for the five layers.
OTHER_PEERS = ("Marlin", "FlashInfer", "SonicMoE", "DeepGEMM", "transformers")
HEADLINE_GROUPS = {
    "MoE, uniform routing": "MoE layers, as plotted",
    "mla": "MLA decode",
    "sparse_mla": "Sparse MLA",
    "attention": "Paged attention",
}


def table(header: Row, rows: Iterable[Row], text_columns: int = 1) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def time(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def of_floor(result: Json) -> str:
    return f"{result['floor_microseconds'] / result['microseconds']:.0%}"


def largest_error(results: Iterable[Json]) -> str:
    return f"{max(result['error'] for result in results):.1e}".replace("e-0", "e-")


def ratio(result: Json, peer_name: str) -> float | None:
    peers = (peer for peer in result["peers"] if peer["name"] == peer_name)
    return next((peer["microseconds"] / result["microseconds"] for peer in peers), None)


def ratio_text(result: Json, peer_name: str) -> str:
    return f"{value:.2f}" if (value := ratio(result, peer_name)) else ""


def peer_names(results: Iterable[Json]) -> list[str]:
    return list(dict.fromkeys(peer["name"] for result in results for peer in result["peers"]))


def layers_in(runs: list[Json]) -> list[Json]:
    return [layer for run in runs for layer in run["layers"]]


def results_in(runs: list[Json]) -> list[Json]:
    moe = [result for layer in layers_in(runs) for result in layer["results"]]
    return moe + [result for run in runs for result in (*run["attention"], *run.get("linear", []))]


def caption(runs: list[Json]) -> str:
    def package(peer: Json) -> str:
        """A peer's version is "from PACKAGE VERSION", or just a number if it is a package itself."""
        version: str = peer["version"]
        return version.removeprefix("from ") if " " in version else f"{peer['name']} {version}"

    machines = dict.fromkeys(run["machine"]["name"] for run in runs)
    packages = [f"torch {run['torch']}" for run in runs]
    packages += (package(peer) for result in results_in(runs) for peer in result["peers"])
    stocks = (result["stock"] for run in runs for model in run["models"] for result in model["results"])
    packages += (f"transformers {stock['version']}" for stock in stocks if stock)
    return f"Hardware: {'; '.join(machines)}. Software: {', '.join(dict.fromkeys(packages))}."


def token_header(layer: Json) -> list[str]:
    return [f"T = {result['tokens']}" for result in layer["results"]]


def layer_rows(layers: list[Json], unit: str, microseconds_each: int) -> Iterator[Row]:
    """One layer's times from the first of its runs, then its peers from them all, the fastest first."""
    first = layers[0]["results"]
    name = f"`{layers[0]['name']}`" + (", int8 inputs" if layers[0]["input_precision"] == "int8" else "")
    yield [name, f"Turnout, {unit}", *(f"**{time(r['microseconds'] / microseconds_each)}**" for r in first)]
    yield ["", "% of floor", *map(of_floor, first)]
    peers = {peer: layer["results"] for layer in layers for peer in peer_names(layer["results"])}

    def mean_ratio(peer: str) -> float:
        return statistics.geometric_mean(filter(None, (ratio(result, peer) for result in peers[peer])))

    for peer in sorted(peers, key=mean_ratio):
        yield ["", peer, *(ratio_text(result, peer) for result in peers[peer])]


def layer_table(runs: list[Json], unit: str = "us", microseconds_each: int = 1) -> str:
    alike: dict[tuple[str, str], list[Json]] = {}
    for layer in layers_in(runs):
        alike.setdefault((layer["name"], layer["input_precision"]), []).append(layer)
    rows = [row for layers in alike.values() for row in layer_rows(layers, unit, microseconds_each)]
    return table(["Shape", "", *token_header(layers_in(runs)[0])], rows, text_columns=2)


def layer_notes(runs: list[Json]) -> str:
    results = results_in(runs)

    def worst_error(input_precision: str) -> str:
        layers = (layer for layer in layers_in(runs) if layer["input_precision"] == input_precision)
        return largest_error(result for layer in layers for result in layer["results"])

    def span(key: str) -> str:
        return f"{min(r[key] for r in results):.0f} to {max(r[key] for r in results):.0f} us"

    return (
        f"The largest row error was {worst_error('native')} with bf16 inputs, and {worst_error('fp8')} with "
        f"FP8 inputs.\nOver these runs, an eager `moe` from Python cost the host {span('host_microseconds')} "
        f"given `out` and `workspace`,\nand {span('allocating_host_microseconds')} without them."
    )


def peer_summary(runs: list[Json]) -> str:
    cells = [cell for run in runs for cell in headline.cells_in(run) if cell.peer]
    behind = [f"{cell} ({cell.ratio:.3f}, {cell.peer_name})" for cell in cells if cell.ratio < 1]
    return (
        f"Over these {len(cells)} cells, Turnout is {statistics.geometric_mean(c.ratio for c in cells):.2f} "
        f"times as fast as each one's fastest peer, as a geometric mean.\n"
        f"It is behind in {len(behind) or 'none'}{': ' * bool(behind)}{'; '.join(behind)}."
    )


def table_each(runs: list[Json]) -> str:
    """For runs at different batch sizes."""
    return "\n\n".join(layer_table([run]) for run in runs)


def other_peers_table(runs: list[Json]) -> str:
    """Ratios alone, since later runs have Turnout's times."""
    layers = layers_in(runs)
    rows = (
        [peer, f"`{layer['name']}`", *(ratio_text(result, peer) for result in layer["results"])]
        for peer in OTHER_PEERS
        for layer in layers
        if peer in peer_names(layer["results"])
    )
    return table(["Peer", "Shape", *token_header(layers[0])], rows, text_columns=2)


def timed_by(method: str, runs: list[Json]) -> dict[str, dict[int, Json]]:
    """Each layer's results by batch size. A later run of a layer replaces an earlier one."""
    layers = (layer for layer in layers_in(runs) if layer.get("method", "burst") == method)
    return {layer["name"]: {result["tokens"]: result for result in layer["results"]} for layer in layers}


def change(result: Json, base: Json) -> str:
    return f"{result['microseconds'] / base['microseconds'] - 1:+.1%}"


def flushed_table(runs: list[Json]) -> str:
    """Both methods put a kernel after each call, so they differ only in what L2 holds."""
    separated, flushed = timed_by("separated", runs), timed_by("flushed", runs)
    counts = sorted({tokens for results in flushed.values() for tokens in results})

    def cell(name: str, tokens: int) -> str:
        result, base = flushed[name].get(tokens), separated.get(name, {}).get(tokens)
        return f"{time(result['microseconds'])} ({change(result, base)})" if result and base else ""

    rows = ([f"`{name}`", *(cell(name, tokens) for tokens in counts)] for name in flushed)
    return table(["Flushed, us (over separated)", *(f"T = {tokens}" for tokens in counts)], rows)


def sustained_table(runs: list[Json]) -> str:
    burst, rows = timed_by("burst", runs), []
    for name, results in timed_by("sustained", runs).items():
        for tokens, result in results.items():
            base = burst[name][tokens]
            times = time(base["microseconds"]), f"**{time(result['microseconds'])}**", change(result, base)
            peers = (f"{peer} {ratio_text(result, peer)}" for peer in peer_names([result]))
            rows.append([f"`{name}`", str(tokens), *times, ", ".join(peers)])
    return table(["Shape", "T", "Burst, us", "Sustained, us", "Change", "Peers, sustained"], rows)


def attention_table(runs: list[Json]) -> str:
    def rate(result: Json) -> str:
        """In the unit of the ceiling that sets its floor."""
        bandwidth = runs[0]["machine"]["bytes_per_second"]
        if result["cache_bytes"] / bandwidth * 1e6 > 0.999 * result["floor_microseconds"]:
            return f"{result['cache_bytes'] / result['microseconds'] / 1e3:.0f} GB/s"
        return f"{result['flops'] / result['microseconds'] / 1e6:.0f} TFLOP/s"

    results = [result for run in runs for result in run["attention"]]
    peers = peer_names(results)
    rows = (
        [f"`{result['name']}`", f"**{time(result['microseconds'])}**", of_floor(result), rate(result)]
        + [ratio_text(result, peer) for peer in peers]
        for result in results
    )
    header = ["Workload", "Turnout, us", "% of floor", "Rate", *peers]
    return f"{table(header, rows)}\n\nThe largest row error was {largest_error(results)}."


def linear_table(runs: list[Json]) -> str:
    results = [result for run in runs for result in run["linear"]]
    counts = sorted({result["tokens"] for result in results})
    by_matrix: dict[tuple[str, str], dict[int, Json]] = {}
    for result in results:
        label = "{rows} x {columns}, {format}".format(**result["matrix"])
        by_matrix.setdefault((f"`{result['name']}`", label), {})[result["tokens"]] = result

    def cell(result: Json) -> str:
        speeds = (f"{ratio_text(result, peer)}x" for peer in peer_names([result]))
        return f"**{time(result['microseconds'])}** ({', '.join((of_floor(result), *speeds))})"

    rows = (
        [*names, *(cell(own[tokens]) if tokens in own else "" for tokens in counts)]
        for names, own in by_matrix.items()
    )
    return (
        "Each cell has the time in us, then the share of the floor and the speed over `torch.mm`.\n\n"
        f"{table(['Matrix', 'N x K', *(f'T = {tokens}' for tokens in counts)], rows, 2)}\n\n"
        f"The largest row error was {largest_error(results)}."
    )


def option_table(runs: list[Json]) -> str:
    def option(layer: Json) -> str:
        flags = {
            "--scales wide": "wide" in layer["weights"],
            "--batch-invariant": layer["batch_invariant"],
            "--dtype fp16": layer["dtype"] == "float16",
            f"--format {layer['format']}{'-g32' * ('groups of 32' in layer['weights'])}": layer["format"]
            != "mxfp4",
            f"--input-precision {layer['input_precision']}": layer["input_precision"] != "native",
        }
        return ", ".join(f"`{flag}`" for flag, given in flags.items() if given) or "None"

    layers = layers_in(runs)
    rows = ([option(layer), *(time(r["microseconds"]) for r in layer["results"])] for layer in layers)
    return table(["Option (times in us)", *token_header(layers[0])], rows)


def model_tables(runs: list[Json]) -> str:
    def step_cells(result: Json) -> Row:
        ours, peer = result["microseconds"], result["stock"]
        stock = f"{peer['microseconds'] / ours:.2f}x" if peer else "not run"
        rate = f"{result['tokens_per_second']:.0f}"
        return str(result["batch"]), f"**{time(ours / 1e3)}**", rate, of_floor(result), stock

    models = [model for run in runs for model in run["models"]]
    steps = ([model["name"], *step_cells(result)] for model in models for result in model["results"])
    sizes = (
        [model["name"], *(f"{model[key] / 1e9:.2f} GB" for key in ("checkpoint_bytes", "peak_load_bytes"))]
        for model in models
    )
    header = ["Model", "Batch", "Turnout, ms", "Tokens/s", "% of floor", "Speed over transformers"]
    return f"{table(header, steps)}\n\n{table(['Model', 'Checkpoint', 'Peak memory while loading'], sizes)}"


def serving_table(runs: list[Json]) -> str:
    def row(result: Json) -> Row:
        cells = str(result["streams"]), f"{result['temperature']:g}", f"**{result['tokens_per_second']:.0f}**"
        return f"`turnout {result['command']}`", *cells, str(result.get("distinct_tokens", ""))

    (run,) = runs
    header = ["Command", "Streams", "Temperature", "Tokens/s", "Distinct tokens"]
    software = f"torch {run['torch']}, transformers {run['transformers']}"
    return f"Hardware: {run['device']}. Software: {software}.\n\n{table(header, map(row, run['serving']))}"


def headline_table(runs: list[Json]) -> str:
    headline.check_alike(runs)
    cells = [cell for run in runs for cell in headline.cells_in(run)]
    peers: dict[str, list[Json]] = {}
    for cell, result in zip(cells, (result for run in runs for result in results_in([run])), strict=True):
        peers.setdefault(cell.group, []).append(result)
    rows = []
    for group, label in HEADLINE_GROUPS.items():
        own = [cell for cell in headline.worst_runs(cells) if cell.group == group]
        ratios = [cell.ratio for cell in own if cell.peer]
        floor = statistics.geometric_mean(cell.floor / cell.ours for cell in own)
        speed = f"**{statistics.geometric_mean(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([label, ", ".join(peer_names(peers[group])), f"{floor:.0%}", speed])
    header = ["Work", "Peers", "% of floor", "Speed over the fastest peer"]
    machine = runs[0]["machine"]["name"]
    return f"On an {machine}, as geometric means with the range in brackets:\n\n{table(header, rows, 2)}"


def engine_headline(runs: list[Json]) -> str:
    return (
        f"Whole models with random weights, in {engine_runs.setting(runs)}. Each figure is the speed with\n"
        "Turnout over that of stock vLLM, on the same card; "
        "[benchmarks](docs/reference/benchmarks.md#in-vllm) has the method and the times.\n\n"
        f"![Turnout's speed over stock vLLM, in decode and in prefill]({ENGINE_PLOT})\n\n"
        + table(*engine_runs.ratios(runs))
    )


def engine_table(runs: list[Json]) -> str:
    figures, options = table(*engine_runs.figures(runs), 2), table(*engine_runs.options(runs), 3)
    return f"In {engine_runs.setting(runs)}:\n\n{figures}\n\n{options}"


def stored(folder: str, *names: str) -> list[Path]:
    return [FOLDER / folder / f"{name}.json" for name in names]


RELEASED = stored("h100/0.1.0", "gpt-oss", "qwen-deepseek", "flashinfer", "sonic")
FIVE_LAYERS = ("gpt-oss-120b", "gpt-oss-20b", "gpt-oss-120b-tp8", "qwen3-30b", "deepseek-v3-tp8")
BURST, SEPARATED = stored("h100", "burst"), stored("h100/separated", *FIVE_LAYERS)
FP8_INPUTS = stored("h100/separated", "gpt-oss-120b-fp8", "deepseek-v3-32e", "qwen3.5-35b-fp8")
SUSTAINED = stored("h100/sustained", "no-peers", "gpt-oss-120b", "qwen3-30b", "deepseek-v3-tp8")
OPTIONS = stored(
    "h100/options", "scales", "batch-invariant", "fp16", "nvfp4", "int4", "int4-g32", "fp8-inputs"
)
ENGINES = stored("engines", "h100")

# For each block of a page: its runs, and the paragraphs that are made of them.
BLOCKS: dict[str, tuple[list[Path], list[Callable[[list[Json]], str]]]] = {
    "engine_headline": (ENGINES, [engine_headline]),
    "engines": (ENGINES, [engine_table]),
    "engine_invariant": (stored("engines", "invariant-h100"), [engine_table]),
    "engine_rank": (stored("engines", "h200"), [engine_table]),
    "engine_v4": (stored("engines", "deepseek-v4-h100"), [engine_table]),
    "sglang": (stored("engines", "sglang-h200"), [engine_table]),
    "headline": (SEPARATED + stored("h100", "attention"), [headline_table]),
    "burst": (BURST, [caption, layer_table, layer_notes]),
    "separated": (SEPARATED, [caption, layer_table, peer_summary]),
    "fp8_inputs": (FP8_INPUTS, [caption, table_each, peer_summary]),
    "flushed": (SEPARATED + stored("h100/flushed", "no-peers"), [flushed_table]),
    "sustained": (BURST + SUSTAINED, [sustained_table]),
    "other_peers": (RELEASED, [caption, other_peers_table]),
    "newer_layers": (stored("h100/more", "qwen3.5", "deepseek-v4"), [caption, layer_table]),
    "skewed": (stored("h100/0.1.0", "zipf"), [caption, layer_table]),
    "attention": (stored("h100", "attention"), [caption, attention_table]),
    "v4_attention": (stored("h100/more", "v4-attention"), [caption, attention_table]),
    "linear": (stored("h100/more", "linear"), [caption, linear_table]),
    "options": (OPTIONS, [caption, option_table]),
    "shapes": (stored("h100/more", "shapes"), [caption, layer_table]),
    "portable": (stored("h100/more", "portable"), [caption, layer_table, attention_table]),
    "models": (stored("h100/more", "models"), [caption, model_tables]),
    "serving": (stored("h200", "serving"), [serving_table]),
    "cpu": (stored("cpu", "layers", "int8"), [caption, lambda runs: layer_table(runs, "ms", 1000)]),
}


def read(path: Path) -> Json:
    run: Json = json.loads(path.read_bytes())
    if "serving" in run:
        return run
    wrong = [r["error"] is None or r["error"] > r["tolerance"] for r in results_in([run])]
    wrong += [not result["accurate"] for model in run["models"] for result in model["results"]]
    if any(wrong):
        raise SystemExit(f"{path} holds a wrong output, so its times count for nothing.")
    engine_runs.check(path, run)
    return run


def block(name: str) -> str:
    paths, paragraphs = BLOCKS[name]
    runs = [read(path) for path in paths if path.exists()]
    return "".join(f"\n{make(runs)}\n" for make in paragraphs) + "\n" if runs else ""


def rewritten(page: str) -> str:
    return BLOCK.sub(lambda match: match[1] + block(match[2]) + match[3], page)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page.read_text()))
    engine_runs.draw(FOLDER.parent / ENGINE_PLOT, list(map(read, ENGINES)))
