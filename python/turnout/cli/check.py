"""`turnout check`."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from turnout.cli import options

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from turnout._layers.moe import MoeLayer

# One batch for the decode kernels and one for the prefill kernels.
_DEFAULT_TOKENS = (1, 256)
# The float64 reference is slow, so it follows this many rows of a batch, evenly spread.
_CHECKED_ROWS = 8


def check(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A checkpoint: a folder or a Hub id.", show_default=False),
    ] = None,
    layer: Annotated[
        list[int] | None, typer.Option(help="A layer to check; may be repeated.", show_default="all")
    ] = None,
    tokens: Annotated[
        list[str] | None,
        typer.Option("--tokens", "-t", help="Batch sizes, such as 1,8,32.", show_default="1,256"),
    ] = None,
    tp: options.Tp = 1,
    ep: options.Ep = 1,
    device: options.Device = None,
    dtype: options.DType = "bf16",
    input_precision: options.InputPrecision = "native",
    revision: options.Revision = None,
) -> None:
    """Compare each MoE layer with float64, on random activations. Exits with 1 if one is out of tolerance.

    With --tp or --ep, each rank is loaded and run in turn on the one device, and their sum is compared.

    Without MODEL, test every kernel of --device on small random problems instead.
    """
    if model is None:
        if layer or tokens or revision or (tp, ep, dtype, input_precision) != (1, 1, "bf16", "native"):
            raise ValueError("MODEL is missing; expected one, since the self-test takes only --device.")
        from turnout.cli import self_test

        raise typer.Exit(0 if self_test.run(options.real_device(device)) else 1)
    sizes = options.batch_sizes(tokens or []) or _DEFAULT_TOKENS
    chosen = options.real_device(device)

    import torch

    from turnout import _reference
    from turnout.checkpoint.loader import Checkpoint

    source = Checkpoint(model, revision=revision)
    layers = list(dict.fromkeys(layer or source.architecture.moe_layers))
    if not layers:
        raise ValueError(f"{model} has no MoE layer to check.")
    for index in layers:
        source.block(index)
    ranks = [((t, tp), (e, ep)) for t, e in itertools.product(range(tp), range(ep))]
    # With FP8 inputs a rank's scales are its own, so the reference is the sum of the ranks' references.
    whole_reference = input_precision == "native" or len(ranks) == 1

    table = Table(
        "layer", "weights", *(f"error, T={size}" for size in sizes), "tolerance", "", box=box.SIMPLE
    )
    failures = 0
    for index in options.progress(layers, "Checking"):
        generator = torch.Generator().manual_seed(index)
        batches = [
            torch.randn(size, source.architecture.hidden, generator=generator).to(
                chosen, options.torch_dtype(dtype)
            )
            for size in sizes
        ]
        whole = source.layer(index, chosen, input_precision=input_precision)
        calls = [(x, _for_router(whole, x, generator)) for x in batches]
        tolerance = _reference.tolerance(whole.experts, batches[0].dtype)
        actual = expected = torch.zeros((), dtype=torch.float64)
        if whole_reference:
            expected = _expected(whole, calls)
        for tp_place, ep_place in ranks:
            part = whole
            if len(ranks) > 1:
                part = source.layer(index, chosen, tp=tp_place, ep=ep_place, input_precision=input_precision)
            actual = actual + torch.cat([part(x, **more)[_rows(x)] for x, more in calls]).cpu().double()
            if not whole_reference:
                expected = expected + _expected(part, calls)
        counts = [len(_rows(x)) for x in batches]
        errors = list(map(_reference.row_error, actual.split(counts), expected.split(counts)))
        passed = max(errors) <= tolerance
        failures += not passed
        cells = (f"{error:.1e}" for error in (*errors, tolerance))
        table.add_row(str(index), whole.experts.gate_up.format, *cells, "ok" if passed else "[red]FAILED")
        del whole, part

    console = Console(highlight=False)
    console.print(table)
    how = f"{dtype} on {chosen}" + (f", summed over TP {tp} x EP {ep}" if len(ranks) > 1 else "")
    console.print(f"{len(layers) - failures} of {len(layers)} layers are within tolerance ({how}).")
    if failures:
        raise typer.Exit(1)


def _rows(x: Tensor) -> list[int]:
    from turnout.bench.workload import checked_rows

    return checked_rows(len(x), _CHECKED_ROWS)


def _for_router(layer: MoeLayer, x: Tensor, generator: Generator) -> dict[str, Tensor]:
    """Random values of what the layer needs besides x."""
    import torch

    from turnout._layers.router import HashRouter, ScaledRouter

    if isinstance(layer.router, HashRouter):
        token_ids = torch.randint(layer.router.vocabulary, (len(x),), generator=generator)
        return {"token_ids": token_ids.to(x.device)}
    if isinstance(layer.router, ScaledRouter):
        return {"router_input": torch.randn(x.shape, generator=generator).to(x)}
    return {}


def _expected(layer: MoeLayer, calls: list[tuple[Tensor, dict[str, Tensor]]]) -> Tensor:
    """Routed as the layer routes that batch: at a near tie, another rounding would pick other experts."""
    import torch

    from turnout import _reference

    results = []
    for x, for_router in calls:
        rows, inputs = _rows(x), (layer._experts_input(x), x)
        parts = [
            _reference.moe(given[rows], experts, ids[rows], gates[rows])
            for given, (experts, ids, gates) in zip(inputs, layer._calls(x, **for_router), strict=False)
        ]
        if layer._latent:
            parts[0] = parts[0] @ layer._latent[1].cpu().double().T
        results.append(torch.stack(parts).sum(0))
    return torch.cat(results)
