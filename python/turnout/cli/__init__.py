"""The `turnout` command. Its modules import torch only once a command runs, so that --help is quick."""

import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Annotated

import typer

import turnout
from turnout.cli.bench import bench
from turnout.cli.bench_engine import HELP, bench_engine
from turnout.cli.check import check
from turnout.cli.compare import compare
from turnout.cli.explain import explain
from turnout.cli.generate import generate
from turnout.cli.quantize import quantize
from turnout.cli.serve import serve
from turnout.cli.tune import tune

app = typer.Typer(
    help="Run the mixture-of-experts and attention layers of language models from their checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (generate, serve, bench):
    app.command()(_command)
for _engine in ("vLLM", "SGLang"):
    app.command(f"bench-{_engine.lower()}", help=HELP.format(_engine))(bench_engine)
for _other in (check, explain, quantize, compare, tune):
    app.command()(_other)

_BAD_INPUT = 2


def _print_version(asked: bool) -> None:
    if asked:
        print(f"turnout {turnout.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _stop(number: int, frame: FrameType | None) -> None:
    """By an exception, so that work in progress cleans up after itself."""
    # PyTorch's import swallows an exception or aborts on it, so the signal comes again until that is over.
    running = (
        (each.f_globals.get("__name__"), each.f_code.co_name) for each, _ in traceback.walk_stack(frame)
    )
    if ("torch", "<module>") in running:
        again = threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), number))
        again.daemon = True
        again.start()
    else:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    try:
        app(prog_name="turnout")
    except Exception as error:
        # transformers and the Hub's client refuse bad input with exception classes of their own.
        kind = "" if isinstance(error, ValueError | TypeError | OSError) else f"{type(error).__name__}: "
        print(f"error: {kind}{' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
