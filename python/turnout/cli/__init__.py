"""The `turnout` command. Its modules import torch only once a command runs, so that --help is quick."""

import signal
import sys

import typer

from turnout.cli.bench import bench
from turnout.cli.check import check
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
for _command in (generate, serve, bench, check, explain, quantize, tune):
    app.command()(_command)

_BAD_INPUT = 2


def main() -> None:
    # As an exception, so that work in progress cleans up after itself.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="turnout")
    except Exception as error:
        # transformers and the Hub's client refuse bad input with exception classes of their own.
        kind = "" if isinstance(error, ValueError | TypeError | OSError) else f"{type(error).__name__}: "
        print(f"error: {kind}{' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
