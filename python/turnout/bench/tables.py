"""Results as text. A console must have markup off, since a checkpoint's name is the user's text."""

import itertools
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from turnout._tuning.file import LayerTimes
from turnout.bench.attention_measure import AttentionResult
from turnout.bench.linear_measure import LinearResult
from turnout.bench.machine import Machine
from turnout.bench.measure import Result
from turnout.bench.peers.comparison import PeerResult
from turnout.bench.report import LayerReport

_FAILED = " FAILED"
_TEXT_COLUMNS = ("routing", "kernel", "work", "matrix", "format", "peer", "untuned", "tuned", "configuration")


def print_machine(console: Console, machine: Machine) -> None:
    rates = f"{machine.bytes_per_second / 1e9:,.0f} GB/s, {machine.flops_per_second / 1e12:.3g} TFLOP/s"
    if machine.fp8_flops_per_second != machine.flops_per_second:
        rates += f", {machine.fp8_flops_per_second / 1e12:.4g} TFLOP/s in FP8"
    console.print(f"{machine.name}. Ceilings, {machine.ceilings}: {rates}.")


def print_layer(console: Console, layer: LayerReport) -> None:
    inputs = layer.dtype if layer.input_precision == "native" else f"{layer.dtype} as {layer.input_precision}"
    method = "" if layer.method == "burst" else f"; {layer.method} timing"
    console.print(
        f"\n{layer.name}: top-{layer.top_k} of {layer.experts}, hidden {layer.hidden}, intermediate "
        f"{layer.intermediate}; {inputs} inputs{'; batch invariant' * layer.batch_invariant}{method}\n"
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
    if (smallest := min(layer.results, key=lambda result: result.tokens)).host_microseconds is not None:
        console.print(
            f"An eager moe of {smallest.tokens} tokens costs the host {smallest.host_microseconds:.1f} us, "
            f"or {smallest.allocating_host_microseconds:.1f} us if it allocates."
        )
    if any(result.microseconds < result.floor_microseconds for result in layer.results):
        console.print("A share above 100% means that the ceilings are too low, as on a busy machine.")
    for note in layer.notes:
        console.print(note)


def print_attention(console: Console, results: list[AttentionResult], notes: list[str]) -> None:
    invariant = ", batch invariant" * results[0].work.batch_invariant
    console.print(f"\nAttention in {results[0].dtype}{invariant}, over random caches")
    rows = []
    for result in results:
        rates = result.cache_bytes / result.microseconds / 1e3, result.flops / result.microseconds / 1e6
        best = min(result.peers, key=lambda peer: peer.microseconds, default=None)
        peer_cells = ["", "", ""] if best is None else [best.name, *_peer_cells(result, [best.name])]
        rows.append([result.name, *_cells(result), *(f"{rate:.4g}" for rate in rates), *peer_cells])
    columns = ["work", "kernel", "us", "floor", "share", "error", "GB/s", "TFLOP/s", "peer", "us", "ratio"]
    print_table(console, columns, rows)
    _print_peers_and_notes(console, [peer for result in results for peer in result.peers], notes)


def print_linear(console: Console, results: list[LinearResult], notes: list[str]) -> None:
    invariant = ", batch invariant" * results[0].batch_invariant
    console.print(f"\nlinear in {results[0].dtype}{invariant}, over random weights")
    peers = [peer for result in results for peer in result.peers]
    names = list(dict.fromkeys(peer.name for peer in peers))
    rows = []
    for result in results:
        matrix = result.matrix
        sizes = f"{matrix.rows}x{matrix.columns}", matrix.format, str(result.tokens)
        rows.append(
            [result.name.removeprefix("linear-"), *sizes, *_cells(result), *_peer_cells(result, names)]
        )
    columns = ["matrix", "NxK", "format", "tokens", "kernel", "us", "floor", "share", "error"]
    print_table(console, [*columns, *itertools.chain.from_iterable((name, "ratio") for name in names)], rows)
    _print_peers_and_notes(console, peers, notes)


def _print_peers_and_notes(console: Console, peers: list[PeerResult], notes: list[str]) -> None:
    for name in dict.fromkeys(peer.name for peer in peers):
        own = [peer for peer in peers if peer.name == name]
        variants = " or ".join(dict.fromkeys(each.variant for each in own))
        console.print(
            f"{name} {own[0].version} ({variants}): error up to {max(each.error for each in own):.1e}"
        )
    for note in dict.fromkeys(notes):
        console.print(note)


def print_tuning(console: Console, name: str, layer: LayerTimes, untuned: dict[int, str]) -> None:
    console.print(f"\n{name}: top-{layer.top_k} in {layer.dtype}; {layer.shape}; microseconds")
    kernels = list(dict.fromkeys(itertools.chain(*layer.microseconds.values())))
    rows = []
    for tokens, times in layer.microseconds.items():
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
    # At its own width: a number that is wrapped or truncated would be misread.
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table)


def _cells(result: Result | AttentionResult | LinearResult) -> list[str]:
    cells = [result.kernel]
    cells += map(_microseconds, (result.microseconds, result.floor_microseconds))
    cells.append(f"{result.floor_microseconds / result.microseconds:.0%}")
    cells.append(f"{result.error:.1e}" + ("" if result.accurate else _FAILED))
    return cells


def _peer_cells(result: Result | AttentionResult | LinearResult, names: Iterable[str]) -> list[str]:
    times = {peer.name: peer.microseconds for peer in result.peers}
    cells: list[str] = []
    for time in map(times.get, names):
        cells += ("", "") if time is None else (_microseconds(time), f"{time / result.microseconds:.2f}x")
    return cells


def _microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 1000 else f"{value:.0f}"
