"""`turnout compare`."""

from __future__ import annotations

import dataclasses
import gc
import json
import math
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal

import typer

import turnout
from turnout.cli import options

if TYPE_CHECKING:
    from turnout._compare.figures import Figures
    from turnout._compare.text import Tokens

_FORMAT_VERSION = 1
_DEFAULT_WINDOW = 1024
_MAX_TOKENS = 2**24


def compare(
    reference: Annotated[
        str, typer.Argument(metavar="REFERENCE", help="A checkpoint: a folder or a Hub id.")
    ],
    other: Annotated[
        str, typer.Argument(metavar="OTHER", help="One with the same tokenizer, such as a quantised copy.")
    ],
    text_file: Annotated[
        Path, typer.Argument(metavar="TEXT_FILE", dir_okay=False, help="UTF-8 or UTF-16 text.")
    ],
    max_tokens: Annotated[
        int,
        typer.Option("--max-tokens", "-n", min=1, max=_MAX_TOKENS, help="Predict at most this many tokens."),
    ] = 8192,
    window: Annotated[
        int | None,
        typer.Option(
            min=2, help="Tokens that a model sees at once.", show_default=f"{_DEFAULT_WINDOW}, if they fit"
        ),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write every figure to this file.")
    ] = None,
    device: options.Device = None,
    dtype: options.ModelDType = None,
    input_precision: Annotated[
        Literal["native", "fp8", "int8"],
        typer.Option(help="fp8, or int8 on the CPU, quantises the inputs of OTHER's experts."),
    ] = "native",
    revision: Annotated[
        str | None, typer.Option(help="REFERENCE's branch, tag or commit on the Hub.")
    ] = None,
    other_revision: Annotated[str | None, typer.Option(help="The same for OTHER.")] = None,
) -> None:
    """Compare how two checkpoints predict a text: perplexity, KL divergence and top-1 agreement."""
    if not text_file.exists():
        raise FileNotFoundError(f"TEXT_FILE {text_file} does not exist; expected a file of text.")
    options.check_writable("--json", json)
    if json is not None and json.is_file() and json.samefile(text_file):
        raise ValueError(f"--json is {str(json)!r}, which is TEXT_FILE; expected another file.")
    chosen = options.real_device(device)

    from turnout._compare.figures import figures
    from turnout._compare.predictions import Predictions
    from turnout._compare.text import read_tokens
    from turnout.checkpoint.loader import Source
    from turnout.integrations.transformers import from_pretrained, model_config

    sources = options.causal_model(reference, revision), options.causal_model(other, other_revision)
    configs = [model_config(source).get_text_config() for source in sources]
    tokenizers = [(source.files.name, options.tokenizer(source, chat=False)) for source in sources]
    tokens = read_tokens(text_file, tokenizers, max_tokens + 1)
    _check_vocabularies(reference, other, configs, tokens)
    window = _window(window, configs, tokens)
    windows = tokens.windows(window)
    # Before the reference's long run, not after it.
    sources[1].files.check_weight_files()
    runs: dict[str, dict[str, Any]] = {}

    def predict(role: str, source: Source, precision: str, file: IO[bytes]) -> Predictions:
        files, asked = source.files, None if dtype is None else options.torch_dtype(dtype)
        model = from_pretrained(
            files.name, device=chosen, dtype=asked, input_precision=precision, revision=files.revision
        )
        used = str(model.dtype).removeprefix("torch.")
        runs[role] = {
            "name": files.name,
            "revision": files.revision,
            "dtype": used,
            "input_precision": precision,
        }
        shown = options.progress(windows, f"Running the {role} model, window")
        predictions = Predictions(files.name, model, tokens, shown, file)
        gc.collect()  # The decoder refers to itself.
        return predictions

    with tempfile.TemporaryFile() as first_file, tempfile.TemporaryFile() as second_file:
        first = predict("reference", sources[0], "native", first_file)
        second = predict("other", sources[1], input_precision, second_file)
        shown = options.progress(windows, "Comparing window")
        result = figures(tokens.targets(), first.log_probabilities(shown), second.log_probabilities(windows))
    print(_report(result, tokens.is_whole, f"{text_file}, in windows of {window:,}, on {chosen}"))
    if json is not None:
        setting = {"text_file": str(text_file), "whole_text": tokens.is_whole, "window": window}
        _write_json(json, runs | setting | {"device": str(chosen)}, result)


def _check_vocabularies(reference: str, other: str, configs: list[Any], tokens: Tokens) -> None:
    size, other_size = (config.vocab_size for config in configs)
    if size != other_size:
        raise ValueError(
            f"{reference} has a vocab_size of {size}, and {other} of {other_size}; expected the same."
        )
    if (largest := max(max(tokens.ids), *tokens.start, 0)) >= size:
        raise ValueError(
            f"{reference}: its tokenizer gives token {largest}; expected less than its vocab_size of {size}."
        )


def _window(asked: int | None, configs: list[Any], tokens: Tokens) -> int:
    from turnout.checkpoint.rope import context_length

    context = min(context_length(config, _MAX_TOKENS) for config in configs)
    window = asked or min(_DEFAULT_WINDOW, context)
    if not len(tokens.start) < window <= context:
        raise ValueError(
            f"--window is {window}; expected {len(tokens.start) + 1} to the models' context of {context}."
        )
    return window


def _report(result: Figures, is_whole: bool, where: str) -> str:
    error = f" +/- {result.perplexity_change_error:.2%}" * (result.tokens > 1)
    lines = {
        "Tokens": f"{result.tokens:,}, from {'all' if is_whole else 'the start'} of {where}",
        "Reference perplexity": f"{result.reference_perplexity:.3f}",
        "Other perplexity": f"{result.other_perplexity:.3f} ({result.perplexity_change:+.2%}{error})",
        "KL divergence": f"{result.mean_kl:.3g} nats on average, {result.max_kl:.3g} at worst",
        "Top-1 agreement": f"{result.top1_agreement:.2%}",
    }
    return "\n".join(f"{name:22}{value}" for name, value in lines.items())


def _write_json(path: Path, setting: dict[str, Any], result: Figures) -> None:
    from turnout.bench.files import write_whole

    finite = {
        name: value if math.isfinite(value) else None for name, value in dataclasses.asdict(result).items()
    }
    document = {"format_version": _FORMAT_VERSION, "turnout": turnout.__version__, **setting, **finite}
    write_whole(path, json.dumps(document, indent=1).encode() + b"\n")
