"""A comparison as text."""

from rich.console import Console

from turnout.bench import tables
from turnout.bench.engine.results import ENGINES, Comparison, Run


def print_comparison(console: Console, comparison: Comparison) -> None:
    workload, engine = comparison.workload, comparison.engine
    runs = sorted(comparison.runs, key=lambda run: (run.turnout, bool(run.arguments)))
    places = dict.fromkeys(
        f"{ENGINES[engine]} {run.versions[engine]} on {run.device}" for run in runs if run.device
    )
    facts = [f"{comparison.model_layers} layers", f"{workload.input_len} in and {workload.output_len} out"]
    console.print(f"\n{comparison.model}: {'; '.join(filter(None, [*facts, *places, comparison.arguments]))}")
    fullest_first = sorted(runs, key=lambda run: -len(run.figures))
    units = {figure.name: figure.unit for run in fullest_first for figure in run.figures}
    rows = []
    for run in runs:
        speeds = comparison.speeds(run)
        cells = {
            each.name: f"{each.value:.{0 if each.value >= 1000 else 1}f}"
            + (f" ({speeds[each.name]:.2f}x)" if each.name in speeds else "")
            for each in run.figures
        }
        failed = run.error is not None or not comparison.agrees(run)
        rows.append([run.name + " FAILED" * failed, *(cells.get(name, "") for name in units)])
    tables.print_table(console, ["configuration", *(f"{name}, {unit}" for name, unit in units.items())], rows)
    for run in runs:
        console.print(f"{run.name}: {' '.join(_notes(comparison, run))}")
    if len({run.card for run in runs if run.card}) > 1:
        console.print("These ran on different cards, so their ratios include the cards' difference.")


def _notes(comparison: Comparison, run: Run) -> list[str]:
    notes = [
        f"{len(each.names)} {each.kind} layers on {'Turnout' if each.turnout else each.backend}."
        for each in run.layers
    ]
    if run.calls:
        notes.append(f"It called {', '.join(sorted(run.calls))}.")
    if (agreement := comparison.agreement(run)) is not None:
        notes.append(f"{agreement.same_tokens:.1%} of {agreement.positions} greedy tokens are stock's.")
        if agreement.mean_difference is not None:
            notes.append(f"Their log-probabilities differ by {agreement.mean_difference:.4f} on average.")
    return notes + ([run.error] if run.error else [])
