"""`turnout bench-vllm` and `turnout bench-sglang`."""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.bench.engine import models
from turnout.cli import options

if TYPE_CHECKING:
    from turnout.bench.engine.results import Comparison, Run

_LOG_LINES = 40
_MAX_BATCH, _MAX_LENGTH = 8192, 2**20
HELP = "Time whole models in {}, with and without Turnout. Exits with 1 if a configuration fails."


def bench_engine(
    context: typer.Context,
    names: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help=f"With random weights: {', '.join(models.MODELS)}."),
    ],
    batch: Annotated[str, typer.Option(help="Numbers of requests at once, or none.")] = "1,32",
    prefill: Annotated[str, typer.Option(help="Lengths of prompts to time alone, or none.")] = "8192,32768",
    input_len: Annotated[int, typer.Option(min=1, max=_MAX_LENGTH, help="A batch's prompts' length.")] = 1024,
    output_len: Annotated[int, typer.Option(min=8, max=_MAX_LENGTH, help="Its answers' length.")] = 1024,
    layers: Annotated[
        int | None, typer.Option(min=2, max=1024, help="The number of layers.", show_default="the model's")
    ] = None,
    engine_args: Annotated[
        str, typer.Option(help="The engine's options for every configuration, quoted.")
    ] = "",
    stock: Annotated[
        list[str] | None, typer.Option(help="Also time the stock engine with these options; may be repeated.")
    ] = None,
    turnout: Annotated[
        list[str] | None, typer.Option(help="Also time Turnout with these options; may be repeated.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run only this configuration, such as turnout; may be repeated.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write every figure to this file.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep what --json holds, and run the rest or what --only names.")
    ] = False,
    logs: Annotated[Path | None, typer.Option(file_okay=False, help="Keep the engine's logs here.")] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds allowed for each configuration.")] = 1800,
) -> None:
    from turnout.bench.engine import launch, report, results

    engine = str(context.info_name).removeprefix("bench-")
    batches, prefills = _sizes("--batch", batch, _MAX_BATCH), _sizes("--prefill", prefill, _MAX_LENGTH)
    workload = results.Workload(batches, prefills, input_len, output_len)
    configs = {name: models.config_of(name, layers, launch.context_in(engine, workload)) for name in names}
    launch.split("--engine-args", engine_args)
    runs = _configurations(turnout or [], stock or [], only or [])
    options.check_writable("--json", json)
    if resume and json is None:
        raise ValueError("--resume was given without --json; expected the file to resume from.")
    comparisons = results.read_json(json) if resume and json is not None and json.exists() else []
    launch.check_installed(engine)
    if logs is not None:
        logs.mkdir(parents=True, exist_ok=True)

    passed = True
    for name, config in configs.items():
        depth = config["num_hidden_layers"], models.has_all_layers(name, config)
        comparison = results.Comparison(name, *depth, workload, engine_args.strip(), engine=engine)
        if comparison not in comparisons:
            comparisons.append(comparison)
        comparison = comparisons[comparisons.index(comparison)]
        finished = [] if only else [run.name for run in comparison.runs if run.error is None]
        try:
            for run in (run for run in runs if run.name not in finished):
                try:
                    _measure(comparison, config, run, logs, timeout)
                finally:
                    if json is not None:
                        results.write_json(json, comparisons)
        finally:
            report.print_comparison(options.plain_console(), comparison)
        passed &= all(run.error is None and comparison.agrees(run) for run in comparison.runs)
    if not passed:
        raise typer.Exit(1)


def _sizes(option: str, text: str, most: int) -> list[int]:
    words = [] if text == "none" else [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and 1 <= int(word) <= most for word in words):
        raise ValueError(f"{option} is {text!r}; expected numbers from 1 to {most} with commas, or none.")
    return list(dict.fromkeys(map(int, words)))


def _configurations(turnout: list[str], stock: list[str], only: list[str]) -> list[Run]:
    from turnout.bench.engine import launch
    from turnout.bench.engine.results import Run

    # Turnout goes first, so that a cold file cache counts against its start-up and not against stock's.
    runs = [Run(turnout=True), Run(turnout=False)]
    for option, texts in (("--stock", stock), ("--turnout", turnout)):
        for text in texts:
            launch.split(option, text)
            runs.append(Run(option == "--turnout", text.strip()))
    named = {run.name: run for run in runs}
    for name in only:
        if name not in named:
            raise ValueError(f"--only is {name!r}; expected one of {', '.join(map(repr, named))}.")
    return [run for name, run in named.items() if not only or name in only]


def _measure(
    comparison: Comparison, config: models.Config, run: Run, logs: Path | None, timeout: int
) -> None:
    from turnout.bench.engine import launch

    title = f"{comparison.model}, {run.name}"
    print(f"Timing {title}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(logs or scratch, re.sub(r"\W+", "-", title, flags=re.ASCII)[:200].strip("-") + ".log")
        launch.measure(comparison, config, run, log, timeout)
        done = comparison.runs[-1]
        if done.error is not None:
            end = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            print(f"{title} failed. {done.error} Its log ends:", *end, sep="\n  ", file=sys.stderr)
        else:
            figures = (f"{each.name} {each.value:.1f} {each.unit}" for each in done.figures)
            print(f"  {', '.join(figures)}", file=sys.stderr)
