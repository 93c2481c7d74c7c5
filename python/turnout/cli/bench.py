"""`turnout bench`."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from turnout.cli import options

if TYPE_CHECKING:
    import torch

    from turnout.bench.workload import Layer

_DEFAULT_LAYERS = {"cuda": ["gpt-oss-120b", "qwen3-30b"], "cpu": ["gpt-oss-20b"]}
_DEFAULT_TOKENS = {"cuda": [1, 8, 32, 128, 512, 2048, 8192], "cpu": [1, 8, 32, 128, 512]}
_DEFAULT_LINEAR_TOKENS = [1, 4, 8, 16, 32, 64]
_DEFAULT_BATCHES = [1, 32]


class Routing(enum.StrEnum):
    uniform = "uniform"
    zipf = "zipf"


class Scales(enum.StrEnum):
    narrow = "narrow"
    wide = "wide"


class Method(enum.StrEnum):
    burst = "burst"
    separated = "separated"
    flushed = "flushed"
    sustained = "sustained"


def bench(
    layers: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LAYER]...",
            help="A checkpoint (a folder or a Hub id), or a shape with random weights: gpt-oss-120b, "
            "gpt-oss-20b, gpt-oss-120b-tp8, qwen3-30b, qwen3.5-35b, deepseek-v4-flash, deepseek-v3-tp8, "
            "deepseek-v3-32e, glm-5-tp8, kimi-k2-ep8, mixtral-8x7b, olmoe-1b-7b, granite-1b. Or attention: "
            "all of it, or the rows whose names begin mla, sparse, paged or indexer. Or linear: all its "
            "matrices, those whose names begin with words such as linear-gpt-oss or linear-20mb, or "
            "linear-NxK.",
            show_default="gpt-oss-120b and qwen3-30b on a GPU, gpt-oss-20b on the CPU",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="Time a whole model's decode instead: gpt-oss-120b or gpt-oss-20b; may be repeated."
        ),
    ] = None,
    tokens: Annotated[
        list[str] | None,
        typer.Option(
            "--tokens",
            "-t",
            help="Batch sizes, such as 1,8,32.",
            show_default="1 to 8192; to 512 on the CPU; to 64 for linear",
        ),
    ] = None,
    kernel: Annotated[list[str] | None, typer.Option(help="Force this kernel; may be repeated.")] = None,
    routing: Annotated[
        list[Routing] | None, typer.Option(help="May be repeated.", show_default="uniform")
    ] = None,
    scales: Annotated[
        list[Scales] | None,
        typer.Option(help="The spread of random MXFP4 scales; may be repeated.", show_default="narrow"),
    ] = None,
    method: Annotated[
        list[Method] | None,
        typer.Option(
            help="How a GPU runs a MoE layer's calls: back to back, with a plain kernel or an L2 flush after "
            "each, or with no time to cool; may be repeated.",
            show_default="burst",
        ),
    ] = None,
    format: options.Format = None,
    input_precision: options.ShapeInputPrecision = None,
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="Time that option.")] = False,
    layer: Annotated[
        int | None, typer.Option(help="A checkpoint's layer.", show_default="the first MoE layer")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Time installed peers on the same inputs.")] = True,
    peer: Annotated[
        list[str] | None,
        typer.Option(help="Time only this peer; may be repeated.", show_default="all but FlashInfer"),
    ] = None,
    device: options.Device = None,
    dtype: options.DType = "bf16",
    revision: options.Revision = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write every figure to this file.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw the times: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Time MoE layers, linear and attention, beside their floors. Exits with 1 if an output is wrong."""
    sizes = options.batch_sizes(tokens or [])
    options.check_writable("--json", json)
    options.check_writable("--plot", plot)
    chosen = options.real_device(device)
    if method and chosen.type == "cpu":
        raise ValueError("--method was given for the CPU; expected a GPU as --device.")
    if model:
        others: dict[str, object] = {
            "LAYER": layers,
            "--kernel": kernel,
            "--peer": peer,
            "--routing": routing,
            "--scales": scales,
            "--method": method,
            "--plot": plot,
        }
        others |= {"--format": format, "--input-precision": input_precision, "--revision": revision}
        flags = {
            "--layer": layer is not None,
            "--batch-invariant": batch_invariant,
            "--dtype": dtype != "bf16",
        }
        if unused := [name for name, value in (*others.items(), *flags.items()) if value]:
            raise ValueError(
                f"{unused[0]} was given with --model; expected only --tokens, --no-peers and --json."
            )
        return _bench_models(model, sizes or _DEFAULT_BATCHES, chosen, peers, json)

    from turnout.bench.attention_workload import works_named
    from turnout.bench.linear_workload import matrices_named
    from turnout.bench.plot import check_plot, write_plot
    from turnout.cli.bench_run import Run

    if plot is not None:
        check_plot(plot)
    given = _LayerFlags(chosen, options.torch_dtype(dtype), format, input_precision, layer, revision, scales)
    names = layers or _DEFAULT_LAYERS[chosen.type]
    # A checkpoint comes before rows of the same name.
    rows = [name for name in names if not Path(name, "config.json").exists()]
    works = {name: found for name in rows if (found := works_named(name))}
    groups = {name: group for name in rows if (group := matrices_named(name))}
    matrices = {
        name: dataclasses.replace(matrix, format=format or matrix.format)
        for group in groups.values()
        for name, matrix in group.items()
    }
    makers = [maker for name in names if name not in {*works, *groups} for maker in given.makers(name)]
    if not makers:
        _refuse_unused(
            "MoE layers",
            routing=routing,
            scales=scales,
            method=method,
            input_precision=input_precision,
            layer=layer,
            revision=revision,
        )
    if not makers and not matrices:
        _refuse_unused("MoE layers and linear", tokens=tokens, format=format)
    routings = dict.fromkeys(each.value for each in routing or [Routing.uniform])
    cells = list(itertools.product(routings, sizes or _DEFAULT_TOKENS[chosen.type]))
    kernels: list[str | None] = [*dict.fromkeys(kernel)] if kernel else [None]

    run = Run(chosen, given.dtype, kernels, _peer_names(peers, peer), json)
    for make, each in itertools.product(makers, dict.fromkeys(method or [Method.burst])):
        run.time_layer(make, cells, batch_invariant, each.value)
    if matrices:
        run.time_linear(matrices, sizes or _DEFAULT_LINEAR_TOKENS, batch_invariant)
    run.time_attention(list(dict.fromkeys(itertools.chain(*works.values()))), batch_invariant)
    if plot is not None:
        write_plot(plot, run.machine, run.layers, run.attention, run.linear, by_kernel=bool(kernel))
    if not run.accurate:
        raise typer.Exit(1)


def _bench_models(
    names: list[str], batches: list[int], device: torch.device, peers: bool, json: Path | None
) -> None:
    from turnout.bench import machine, model_decode, model_report, random_model, report, tables

    for name in names:
        if name not in random_model.MODELS:
            raise ValueError(f"--model is {name!r}; expected one of {', '.join(random_model.MODELS)}.")
    console = options.plain_console()
    facts = machine.describe(device)
    tables.print_machine(console, facts)
    models = []
    for name in dict.fromkeys(names):
        models.append(model_decode.measure(name, batches, facts, device, peers))
        model_report.print_model(console, models[-1])
        if json is not None:
            report.write_json(json, facts, [], [], models)
    if not all(result.accurate for each in models for result in each.results):
        raise typer.Exit(1)


def _peer_names(wanted: bool, named: list[str] | None) -> list[str]:
    from turnout.bench import linear_measure
    from turnout.bench.peers import attention, moe
    from turnout.bench.peers.transformers import TransformersPeer

    names = (each.name for peers in (moe.PEERS, attention.PEERS) for each in peers)
    known = [TransformersPeer.name, *dict.fromkeys(names), linear_measure.PEER]
    if named and not wanted:
        raise ValueError("--peer was given with --no-peers; expected one or the other.")
    for name in named or []:
        if name not in known:
            raise ValueError(f"--peer is {name!r}; expected one of {', '.join(known)}.")
    by_name_only = {each.name for each in moe.PEERS if not each.by_default}
    return named or [name for name in known if wanted and name not in by_name_only]


def _refuse_unused(users: str, **given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for {users}, and none was named.")


@dataclasses.dataclass(frozen=True)
class _LayerFlags:
    """The options that shape a layer. One that cannot apply to it is refused before anything is timed."""

    device: torch.device
    dtype: torch.dtype
    format: str | None
    input_precision: str | None
    layer: int | None
    revision: str | None
    scales: list[Scales] | None

    def makers(self, name: str) -> list[Callable[[], Layer]]:
        from turnout.bench.shapes import SHAPES

        if name in SHAPES:
            return self._shape_makers(name)
        if "/" not in name and not Path(name).exists():
            raise ValueError(
                f"LAYER is {name!r}; expected a folder, a Hub id, or one of "
                f"{', '.join(SHAPES)}, linear, attention."
            )
        return [self._checkpoint_maker(name)]

    def _shape_makers(self, name: str) -> list[Callable[[], Layer]]:
        import torch

        from turnout.bench.shapes import SHAPES

        options.refuse_for_shape(name, layer=self.layer, revision=self.revision)
        shape = SHAPES[name].but(self.format, self.input_precision)
        spreads = list(dict.fromkeys(self.scales or [Scales.narrow]))
        if Scales.wide in spreads and (shape.format != "mxfp4" or self.dtype != torch.bfloat16):
            raise ValueError(
                f"--scales wide needs mxfp4 weights and bf16; {name} has {shape.format} and {self.dtype}."
            )
        return [partial(shape.layer, name, self.device, self.dtype, spread.value) for spread in spreads]

    def _checkpoint_maker(self, name: str) -> Callable[[], Layer]:
        from turnout.bench.workload import checkpoint_layer

        options.refuse_for_checkpoint(name, self.input_precision, format=self.format, scales=self.scales)
        return partial(
            checkpoint_layer, name, self.revision, self.layer, self.device, self.input_precision or "native"
        )
