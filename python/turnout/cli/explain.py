"""`turnout explain`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from turnout.cli import options

if TYPE_CHECKING:
    import torch

    from turnout._layers.moe import MoeLayer


def explain(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A folder, a Hub id, or a shape that `turnout bench` names."),
    ],
    tokens: Annotated[int, typer.Option("--tokens", "-t", min=0, help="The batch size.")] = 1,
    layer: Annotated[int | None, typer.Option(help="Its index.", show_default="the first MoE layer")] = None,
    tp: options.Tp = 1,
    ep: options.Ep = 1,
    device: Annotated[
        str | None,
        typer.Option(
            help="cpu, cuda, cuda:N, or h100 for one that is not here.",
            show_default="a usable GPU, else the CPU",
        ),
    ] = None,
    dtype: options.DType = "bf16",
    input_precision: Annotated[
        Literal["native", "fp8", "int8"] | None,
        typer.Option(
            help="What the experts' GEMMs read.", show_default="the shape's; native for a checkpoint"
        ),
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="Force this kernel.")] = None,
    revision: options.Revision = None,
    tuning: options.Tuning = None,
) -> None:
    """Say which kernels a layer will run, and why. Reads the checkpoint's headers, and no weights."""
    if device == "h100" and tuning is not None:
        raise ValueError("--tuning was given with --device h100; expected a device that is here.")
    chosen = None if device == "h100" else options.real_device(device)

    import torch

    from turnout.bench.shapes import SHAPES
    from turnout.checkpoint.loader import Checkpoint

    if model in SHAPES:
        if layer is not None or revision is not None:
            raise ValueError(f"{model} is a named shape; expected a checkpoint with --layer or --revision.")
        loaded, what = _layer_of(model, options.torch_dtype(dtype), tp, ep, input_precision), "a named shape"
    else:
        source = Checkpoint(model, headers_only=True, revision=revision)
        index = next(iter(source.architecture.moe_layers), 0) if layer is None else layer
        loaded = source.layer(
            index, torch.device("meta"), tp=(0, tp), ep=(0, ep), input_precision=input_precision or "native"
        )
        what = f"{source.architecture.model_type}, layer {index}"
    if chosen is not None:
        # A plan depends on the tensors' device and shapes, and on none of their values.
        loaded._map(lambda held: torch.empty_like(held, device=chosen))
    if tuning is not None:
        loaded.experts = loaded.experts.tuned(tuning)
    plan = loaded.explain(tokens, dtype=options.torch_dtype(dtype), kernel=kernel)
    rank = f", rank 0 of TP {tp} x EP {ep}" if tp * ep > 1 else ""
    print(f"{model}: {what}{rank}; {loaded.nbytes / 1e6:,.1f} MB of experts")
    print(plan)


def _layer_of(name: str, dtype: torch.dtype, tp: int, ep: int, input_precision: str | None) -> MoeLayer:
    """What `turnout bench` would time, on meta."""
    import torch

    from turnout._layers.moe import MoeLayer, Router
    from turnout.bench.shapes import SHAPES

    shape = SHAPES[name].but(input_precision=input_precision)
    layer = shape.layer(name, torch.device("meta"), dtype)
    weight = torch.empty(shape.experts, shape.hidden, dtype=dtype, device="meta")
    return MoeLayer(
        Router(weight, None, layer.top_k, layer.routing), layer.experts.shard(tp=(0, tp), ep=(0, ep))
    )
