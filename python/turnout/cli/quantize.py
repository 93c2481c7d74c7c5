"""`turnout quantize`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from turnout.cli import options


def quantize(
    model: options.Model,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="A new or empty folder.")],
    format: Annotated[Literal["mxfp4", "fp8"], typer.Option(help="The experts' new format.")] = "mxfp4",
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Write a copy of a checkpoint with its experts quantised to MXFP4 or FP8, one layer at a time."""
    chosen = options.real_device(device)

    from turnout.checkpoint.loader import Checkpoint
    from turnout.checkpoint.writer import write_quantized

    source = Checkpoint(model, revision=revision)
    with options.warnings_as_notes():
        written = write_quantized(
            source, output, format, chosen, lambda parts: options.progress(parts, "Writing")
        )
    print(f"Wrote {output}: {written.nbytes / 1e6:,.1f} MB, with the experts in {format}.")
    worst = f", and {written.worst_error:.2%} at worst, in {written.worst_matrix}" * bool(written.error)
    print(f"The quantised weights' relative error is {written.error:.2%} overall{worst}.")
    pinned = [] if revision is None else ["--revision", revision]
    command = shlex.join(["turnout", "compare", model, str(output), "TEXT_FILE", *pinned])
    print(f"To see what that does to the model's predictions, run: {command}")
    if not source.architecture.family.transformers_reads_written:
        print(
            "note: load it with Turnout or vLLM. transformers cannot read quantised "
            f"{source.architecture.model_type} experts, and will refuse it.",
            file=sys.stderr,
        )
