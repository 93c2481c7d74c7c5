"""What several commands share."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer
from rich.console import Console
from rich.progress import track

from turnout import _native

if TYPE_CHECKING:
    import torch

    from turnout.checkpoint.loader import Source

# The binding names a constructor after each format. Unlike `_weights`, it loads without PyTorch.
FORMATS = tuple(name for name, each in vars(_native.Weight).items() if callable(each) and name[0] != "_")
# int4 with zero points or in groups of 32, and FP8 with an E8M0 scale for each 32 columns.
FORMATS += ("int4-zeros", "int4-g32", "mxfp8")
_FormatName: Any = Literal[FORMATS]
_T = TypeVar("_T")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint: a folder or a Hub id.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a usable GPU, else the CPU")
]
DType = Annotated[Literal["bf16", "fp16"], typer.Option(help="The activations' dtype.")]
ModelDType = Annotated[
    Literal["bf16", "fp16"] | None, typer.Option(help="The activations' dtype.", show_default="the model's")
]
InputPrecision = Annotated[
    Literal["native", "fp8", "int8"],
    typer.Option(help="fp8, or int8 on the CPU, quantises the inputs of the experts' GEMMs."),
]
Format = Annotated[
    _FormatName | None,
    typer.Option(help="The format of a shape's weights.", show_default="the model's"),
]
ShapeInputPrecision = Annotated[
    Literal["native", "fp8", "fp8-static", "int8"] | None,
    typer.Option(help="What the experts' GEMMs read.", show_default="the shape's; native for a checkpoint"),
]
Tuning = Annotated[Path | None, typer.Option(dir_okay=False, help="A file from `turnout tune`.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
_MAX_TOKENS = 65536
MAX_RANKS = 1024
Tp = Annotated[int, typer.Option(min=1, max=MAX_RANKS, help="Tensor-parallel ranks.")]
Ep = Annotated[int, typer.Option(min=1, max=MAX_RANKS, help="Expert-parallel ranks.")]


def torch_dtype(name: str) -> torch.dtype:
    import torch

    return {"bf16": torch.bfloat16, "fp16": torch.float16}[name]


def batch_sizes(lists: list[str]) -> list[int]:
    words = [word.strip() for each in lists for word in each.split(",")]
    for word in words:
        if not (word.isdecimal() and 1 <= int(word) <= _MAX_TOKENS):
            raise ValueError(
                f"--tokens holds {word!r}; expected numbers from 1 to {_MAX_TOKENS}, such as 1,8,32."
            )
    return list(dict.fromkeys(map(int, words)))


def check_writable(option: str, path: Path | None) -> None:
    """Runs before the work, so that a bad path loses no results."""
    if path is None or (path.exists() and not path.is_file() and not path.is_dir()):
        return
    target = Path(os.path.realpath(path))
    if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise ValueError(
            f"{option} is {str(path)!r}; expected a file in a folder that exists and is writable."
        )
    if target.exists() and target.stat().st_uid != os.geteuid() and not os.access(target, os.W_OK):
        raise ValueError(f"{option} is {str(path)!r}, which is another user's; expected a writable file.")


def refuse_for_shape(name: str, **given: object) -> None:
    for option, value in given.items():
        if value is not None:
            raise ValueError(f"--{option} was given with the shape {name}; expected a checkpoint.")


def refuse_for_checkpoint(name: str, input_precision: str | None, **given: object) -> None:
    for option, value in given.items():
        if value:
            raise ValueError(
                f"--{option} is for random weights, but {name} is a checkpoint, timed as it is stored."
            )
    if input_precision == "fp8-static":
        raise ValueError(
            "--input-precision fp8-static is for shapes; with fp8, a checkpoint uses its own scales."
        )


def plain_console() -> Console:
    """For results, which hold the user's own text."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as notes:
        yield
    for note in notes:
        print(f"note: {note.message}", file=sys.stderr)


def real_device(name: str | None) -> torch.device:
    from turnout import _devices

    if name == "meta":
        raise ValueError("device is 'meta'; expected 'cpu', 'cuda' or 'cuda:N'.")
    with warnings_as_notes():
        return _devices.usable(name)


def causal_model(checkpoint: str, revision: str | None) -> Source:
    """A checkpoint for `from_pretrained`, of a model that predicts each next token."""
    from turnout.checkpoint.files import Files

    files = Files(checkpoint, revision=revision)  # A wrong name need not wait for transformers.

    from turnout.integrations.transformers import configs

    source = configs.open_checkpoint(files)
    configs.refuse_unless_causal(source)
    return source


def tokenizer(source: Source, trust_remote_code: bool = False, chat: bool = True) -> Any:
    """With `chat`, the checkpoint's own chat template will be used, so it is checked."""
    from turnout.checkpoint.files import CHAT_TEMPLATE, TOKENIZER_FILES
    from turnout.integrations.transformers import model_config

    config, model = model_config(source), source.files.source
    config.name_or_path = model  # transformers knows by name some checkpoints that state the wrong tokenizer.
    if chat:
        source.files.check_for_transformers(CHAT_TEMPLATE)

    import transformers

    try:
        # With mistral-common installed, a Mistral would get a tokenizer that has no chat template.
        loaded = transformers.AutoTokenizer.from_pretrained(
            model,
            config=config,
            revision=source.files.revision,
            trust_remote_code=trust_remote_code,
            mistral_format=False,
        )
    except Exception as error:
        source.files.check_for_transformers(*TOKENIZER_FILES)
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{model} has no tokenizer that transformers can load: {cause}") from None
    # With no files to read, transformers makes a tokenizer of special tokens alone.
    if len(loaded) <= len(loaded.all_special_tokens):
        raise ValueError(f"{model} has no tokenizer files; expected tokenizer.json beside config.json.")
    return loaded


def progress(items: Sequence[_T], description: str) -> Iterator[_T]:
    """A bar on a terminal, and a line for each item in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, description, console=console, transient=True)
        return
    for number, item in enumerate(items, 1):
        console.print(f"{description} {number}/{len(items)}", markup=False, highlight=False)
        yield item
