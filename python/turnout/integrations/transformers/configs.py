"""Which of the two loaders takes a checkpoint, and its config in transformers' own class."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import transformers

from turnout.checkpoint.families import FAMILIES
from turnout.checkpoint.files import CONFIG, Files
from turnout.checkpoint.loader import Checkpoint, Source
from turnout.checkpoint.settings import Settings
from turnout.checkpoint.text_model import TextModel
from turnout.integrations.transformers import private

HUB_OPTIONS = ("cache_dir", "revision", "token", "local_files_only")
PASSED_ON = ("attn_implementation", "generation_config")
# transformers' config would take these in silence, and Turnout would not apply them.
_NOT_OVERRIDES = ("experts_implementation", "torch_dtype")
_DROPPED = ("quantization_config", "compression_config", "auto_map")


def open_checkpoint(files: Files) -> Source:
    """A `Checkpoint` if Turnout replaces its family's whole MoE blocks."""
    family = FAMILIES.get(str(TextModel(files).config.get("model_type")))
    if family is not None and family.replaces_block:
        return Checkpoint(files)
    outer = Settings(files.config, f"{files.name}: {CONFIG}: ")
    if str(outer.values.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise outer.error("model_type", f"one that transformers {transformers.__version__} has classes for")
    return Source(files)


def model_config(source: Source, **overrides: Any) -> Any:
    """The config in transformers' own class, without its quantisation.

    That of a `Checkpoint` is its text model's. `overrides` are for the text model.
    """
    if isinstance(source, Checkpoint):
        model_type = source.architecture.family.runs_as or source.architecture.model_type
        return _config(source, source.text.config | {"model_type": model_type}, overrides)
    if not source.text.is_wrapped:
        return _config(source, source.files.config, overrides)
    config = _config(source, source.files.config | {"text_config": _kept(source.text.config)}, {})
    if overrides:
        text = source.text.config | {"model_type": config.text_config.model_type}
        config.text_config = _config(source, text, overrides)
    return config


def _kept(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if key not in _DROPPED}


def _config(source: Source, stored: dict[str, Any], overrides: dict[str, Any]) -> Any:
    config_class: Any = transformers.CONFIG_MAPPING[stored["model_type"]]
    with as_config_error(source):
        config, unused = config_class.from_dict(
            private.decoded_floats(_kept(stored)), return_unused_kwargs=True, **overrides
        )
    if refused := [name for name in overrides if name in unused or name in _NOT_OVERRIDES]:
        raise ValueError(
            f"from_pretrained does not apply {refused[0]}; expected device, dtype, input_precision, tuning, "
            f"{', '.join((*PASSED_ON, *HUB_OPTIONS))} or a key of the model's config."
        )
    return config


def class_for(files: Files, config: Any) -> tuple[Any, Any]:
    """The family's causal language model if it has one, and the part of the config that this takes."""
    named = (getattr(transformers, str(name), None) for name in config.architectures or ())
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    causal, multimodal = (mapping.get(type(config), None) for mapping in mappings)
    for found in (causal, *named, multimodal):
        takes = getattr(found, "config_class", None)
        for part in (config, config.get_text_config()):
            if type(part) is takes:
                return found, part
    raise ValueError(
        f"{files.name}: {CONFIG}: architectures is {config.architectures!r}; "
        f"expected a class that transformers has for {config.model_type}."
    )


def refuse_unless_causal(source: Source) -> None:
    """Such as a classifier, a diffusion model, or one whose output is speech."""
    model_class, _ = class_for(source.files, model_config(source))
    takes_tokens = "input_ids" in inspect.signature(model_class.forward).parameters
    if not (takes_tokens and issubclass(model_class, transformers.GenerationMixin)):
        raise ValueError(
            f"{source.files.name} is a {model_class.__name__}; "
            "expected a model that predicts each next token."
        )


@contextlib.contextmanager
def as_config_error(source: Source, file: str = CONFIG) -> Iterator[None]:
    """A bad value raises whatever it happens to cause in transformers."""
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"{source.files.name}: transformers cannot use its {file}: {cause}") from error
