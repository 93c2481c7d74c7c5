"""`turnout explain`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.cli import options

if TYPE_CHECKING:
    from turnout.bench.shapes import Shape
    from turnout.layer import MoeLayer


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
    input_precision: options.InputPrecision = "native",
    kernel: Annotated[str | None, typer.Option(help="Force this kernel.")] = None,
    revision: options.Revision = None,
) -> None:
    """Say which kernels a layer will run, and why. Reads the checkpoint's headers, and no weights."""
    chosen = None if device == "h100" else options.real_device(device)

    import torch

    from turnout.bench.shapes import SHAPES
    from turnout.checkpoint.loader import Checkpoint

    if model in SHAPES and not os.path.isdir(model):
        if layer is not None or revision is not None:
            raise ValueError(f"{model} is a named shape; expected a checkpoint with --layer or --revision.")
        loaded, what = _layer_of(SHAPES[model], tp, ep, input_precision), "a named shape"
    else:
        source = Checkpoint(model, headers_only=True, revision=revision)
        index = next(iter(source.architecture.moe_layers), 0) if layer is None else layer
        loaded = source.layer(
            index, torch.device("meta"), tp=(0, tp), ep=(0, ep), input_precision=input_precision
        )
        what = f"{source.architecture.model_type}, layer {index}"
    if chosen is not None:
        # A plan depends on the tensors' device and shapes, and on none of their values.
        loaded._map(lambda held: torch.empty_like(held, device=chosen))
    plan = loaded.explain(tokens, dtype=options.torch_dtype(dtype), kernel=kernel)
    rank = f", rank 0 of TP {tp} x EP {ep}" if tp * ep > 1 else ""
    print(f"{model}: {what}{rank}; {loaded.nbytes / 1e6:,.1f} MB of experts")
    print(plan)


def _layer_of(shape: Shape, tp: int, ep: int, input_precision: str) -> MoeLayer:
    """On meta. A shape that has FP8 inputs keeps them."""
    import torch

    import turnout
    from turnout.layer import MoeLayer, Router

    def empty(*size: int) -> torch.Tensor:
        return torch.empty(shape.experts, *size, dtype=torch.bfloat16, device="meta")

    gate_up, down = (
        turnout.Weight.dense(values) if shape.format == "dense" else turnout.quantize(values, shape.format)
        for values in (empty(2 * shape.intermediate, shape.hidden), empty(shape.hidden, shape.intermediate))
    )
    experts = turnout.Experts(
        gate_up,
        down,
        activation="swiglu_oai" if shape.gpt_oss else "silu",
        gate_layout="interleaved" if shape.gpt_oss else "separated",
        gate_up_bias=empty(2 * shape.intermediate) if shape.gpt_oss else None,
        down_bias=empty(shape.hidden) if shape.gpt_oss else None,
        input_precision=input_precision if shape.input_precision == "native" else "fp8",
    )
    router = Router(empty(shape.hidden), None, shape.top_k, shape.routing)
    return MoeLayer(router, experts.shard(tp=(0, tp), ep=(0, ep)))
