"""`turnout explain`."""

from typing import Annotated

import typer

from turnout.cli import options


def explain(
    model: options.Model,
    tokens: Annotated[int, typer.Option("--tokens", "-t", min=0, help="The batch size.")] = 1,
    layer: Annotated[int | None, typer.Option(help="Its index.", show_default="the first MoE layer")] = None,
    tp: options.Tp = 1,
    ep: options.Ep = 1,
    device: Annotated[
        str | None,
        typer.Option(
            help="cpu, cuda, cuda:N, or h100 for one that is not here.",
            show_default="the GPU if there is one",
        ),
    ] = None,
    dtype: options.DType = "bf16",
    input_precision: options.InputPrecision = "native",
    kernel: Annotated[str | None, typer.Option(help="Force this kernel.")] = None,
    revision: options.Revision = None,
) -> None:
    """Say which kernels a layer will run, and why. Reads the checkpoint's headers, and no weights."""
    chosen = None if device == "h100" else options.real_device(device)

    import torch

    from turnout.checkpoint.loader import Checkpoint

    source = Checkpoint(model, headers_only=True, revision=revision)
    architecture = source.architecture
    index = next(iter(architecture.moe_layers), 0) if layer is None else layer
    loaded = source.layer(
        index, torch.device("meta"), tp=(0, tp), ep=(0, ep), input_precision=input_precision
    )
    if chosen is not None:
        # A plan depends on the tensors' device and shapes, and on none of their values.
        loaded._map(lambda held: torch.empty_like(held, device=chosen))
    plan = loaded.explain(tokens, dtype=options.torch_dtype(dtype), kernel=kernel)
    rank = f", rank 0 of TP {tp} x EP {ep}" if tp * ep > 1 else ""
    print(
        f"{model}: {architecture.model_type}, layer {index}{rank}; {loaded.nbytes / 1e6:,.1f} MB of experts"
    )
    print(plan)
