"""`turnout tune`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from turnout.cli import options

if TYPE_CHECKING:
    from turnout.bench.measure import Result
    from turnout.bench.tunable import Deployment, Maker

_DEFAULT_TOKENS = {"cuda": [2**power for power in range(14)], "cpu": [1, 4, 16, 64, 256]}


def tune(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="A folder, a Hub id, a shape that `turnout bench` names, "
            "or experts, top-k, hidden and intermediate as in 64x8x2048x1024.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The file to write.")],
    tokens: Annotated[
        list[str] | None,
        typer.Option(
            "--tokens", "-t", help="Batch sizes, such as 1,8,32.", show_default="1 to 8192; to 256 on the CPU"
        ),
    ] = None,
    tp: options.Tp = 1,
    ep: options.Ep = 1,
    routing: Annotated[
        Literal["uniform", "zipf"], typer.Option(help="How tokens choose experts.")
    ] = "uniform",
    format: options.Format = None,
    input_precision: options.ShapeInputPrecision = None,
    device: options.Device = None,
    dtype: options.DType = "bf16",
    revision: options.Revision = None,
) -> None:
    """Time every kernel on a model's layers, for calls to choose by. Exits with 1 if an output is wrong."""
    sizes = sorted(options.batch_sizes(tokens or []))
    options.check_writable("--output", output)
    chosen = options.real_device(device)

    from turnout._arguments import dtype_name
    from turnout._tuning.file import Environment, LayerTimes, Tuning
    from turnout.bench import machine, tables
    from turnout.bench.files import write_whole
    from turnout.bench.measure import Bench
    from turnout.bench.tunable import Deployment

    deployment = Deployment(chosen, options.torch_dtype(dtype), tp, ep)
    makers = [
        maker
        for name in dict.fromkeys(models)
        for maker in _makers(name, deployment, format, input_precision, revision)
    ]
    console, environment, facts = options.plain_console(), Environment.of(chosen), machine.describe(chosen)
    tables.print_machine(console, facts)
    layers = []
    for make in makers:
        bench = Bench(make(), facts, deployment.dtype, batch_invariant=False, peers=())
        layer, results = bench.layer, {}
        for size in options.progress(sizes or _DEFAULT_TOKENS[chosen.type], "Timing"):
            results[size] = bench.measure(size, routing, environment.kernels)
            _refuse_wrong(layer.name, results[size])
        times = {
            size: {each.kernel: round(each.microseconds, 2) for each in results[size]} for size in results
        }
        layers.append(LayerTimes(layer.experts._shape(), layer.top_k, dtype_name(bench.dtype), times))
        tables.print_tuning(
            console, layer.name, layers[-1], {size: bench.plan(size).kernel for size in times}
        )
        del bench, layer
    write_whole(output, Tuning(str(output), environment, layers).to_json())
    console.print(f"\nWrote {output}.")


def _makers(
    name: str, deployment: Deployment, format: str | None, input_precision: str | None, revision: str | None
) -> list[Maker]:
    from turnout.bench.shapes import SHAPES
    from turnout.bench.tunable import parse_shape

    if shape := SHAPES.get(name) or parse_shape(name):
        options.refuse_for_shape(name, revision=revision)
        return deployment.of_shape(name, shape.but(format, input_precision))
    if "/" not in name and not Path(name).exists():
        raise ValueError(
            f"MODEL is {name!r}; expected a folder, a Hub id, sizes such as 64x8x2048x1024, "
            f"or one of {', '.join(SHAPES)}."
        )
    options.refuse_for_checkpoint(name, input_precision, format=format)
    return deployment.of_checkpoint(name, revision, input_precision or "native")


def _refuse_wrong(name: str, results: list[Result]) -> None:
    for result in results:
        if not result.accurate:
            typer.echo(
                f"FAILED: on {name} at {result.tokens} tokens, {result.kernel} has an error of "
                f"{result.error:.1e}; expected at most {result.tolerance:.1e}. No file was written.",
                err=True,
            )
            raise typer.Exit(1)
