"""What a configuration's process does in any engine: it starts, checks and times that, and saves the run."""

import dataclasses
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from turnout import _native
from turnout.bench.engine import launch
from turnout.bench.engine.method import Generate, Method
from turnout.bench.engine.models import Config
from turnout.bench.engine.results import Figure, Layers, Run, Workload
from turnout.bench.files import write_whole

# The second fetches `witness.report` from the process that holds the model.
Started = tuple[Generate, Callable[[], dict[str, Any]]]
Start = Callable[[Config, list[str]], Started]


def _measure(folder: Path, job: dict[str, Any], run: Run, start: Start) -> None:
    config = json.loads((folder / launch.MODEL / "config.json").read_bytes())
    began = time.perf_counter()
    generate, ask_what_ran = start(config, job["arguments"])
    start_up = Figure("Start-up", "s", time.perf_counter() - began)

    method = Method(generate, config["vocab_size"], Workload(**job["workload"]), run)
    method.check()
    report = ask_what_ran()
    run.device, run.card, run.calls = report["device"], report["card"], report["calls"]
    run.layers = [Layers(*each) for each in report["layers"]]
    run.check_dispatch()
    run.figures.append(start_up)
    _save(folder, run)
    for figure in method.figures():
        run.figures.insert(-1, figure)
        _save(folder, run)


def _save(folder: Path, run: Run) -> None:
    write_whole(folder / launch.RESULT, json.dumps(dataclasses.asdict(run)).encode())


def carry_out(folder: Path, version: dict[str, str], start: Start) -> NoReturn:
    """`version` is the engine's, under its name."""
    job = json.loads((folder / launch.JOB).read_bytes())
    run = Run.of(job["run"])
    run.versions = version | {"torch": torch.__version__, "turnout": _native.__version__}
    try:
        _measure(folder, job, run, start)
        run.error = None
    except Exception as error:
        traceback.print_exc()
        run.error = f"{type(error).__name__}: {error}".splitlines()[0]
    _save(folder, run)
    sys.stdout.flush()
    sys.stderr.flush()
    # The engine's teardown is slow, and can hang after an error.
    os._exit(run.error is not None)
