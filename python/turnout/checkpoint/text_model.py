"""The text model of a checkpoint: all of it, or the part that a multimodal model keeps as `text_config`."""

import functools
import re

from turnout.checkpoint.families import FAMILIES
from turnout.checkpoint.files import CONFIG, Files
from turnout.checkpoint.settings import Settings

NOT_FOR_TRANSFORMERS = {
    "transformers_weights": "none, since transformers cannot read this model's quantised experts. "
    "Load it with turnout.from_pretrained or vLLM."
}
"""For config.json. transformers makes up the tensors that it misses, but stops at this and quotes it."""

_QUANTIZATION_KEYS = ("compression_config", "quantization_config")
_PLAIN_LAYERS = "model.layers."
_WRAPPED_LAYERS = (
    "language_model.model.layers.",  # as published
    "model.language_model.layers.",  # as transformers holds them, and saves them without renaming
    "language_model.model.blocks.",  # as it saves Kimi-K2.5, by a rule that is meant for the vision tower
    "language_model.layers.",  # Kimi-K2.5's first NVFP4 checkpoints
)


class TextModel:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._outer = outer = Settings(files.config, f"{files.name}: {CONFIG}: ")
        self.is_wrapped = "text_config" in outer and str(outer.values.get("model_type")) not in FAMILIES
        inner = outer.section("text_config") if self.is_wrapped else outer
        self.where = inner.where
        self.quantization = outer if any(key in outer for key in _QUANTIZATION_KEYS) else inner
        """The section of the config that says how the weights are quantised, if one does."""
        self.config = dict(item for item in files.config.items() if item not in NOT_FOR_TRANSFORMERS.items())
        """With its nulls, which some keys give a meaning."""
        if self.is_wrapped:
            dtype = outer.values.get("dtype", outer.values.get("torch_dtype"))
            self.config = files.config["text_config"] | ({} if dtype is None else {"dtype": dtype})

    @functools.cached_property
    def layers(self) -> str:
        """What stands before a layer's number in the names of its tensors."""
        family = FAMILIES.get(str(self.config.get("model_type")))
        published: tuple[str, ...] = (family.layers,) if family and family.layers else ()
        for prefix in (*(_WRAPPED_LAYERS if self.is_wrapped else ()), *published):
            if any(name.startswith(prefix) for name in self._files.weight_map):
                return prefix
        return _PLAIN_LAYERS

    @functools.cached_property
    def renamings(self) -> dict[str, str]:
        """Patterns to replace in turn, from the stored names to those of the text model by itself."""
        # transformers knows a family's own published names.
        if self.layers not in _WRAPPED_LAYERS:
            return {}
        body = self.layers.rsplit(".", 2)[0] + "."
        prefixes = {"language_model.lm_head.": "lm_head.", self.layers: _PLAIN_LAYERS, body: "model."}
        return {f"^{re.escape(stored)}": plain for stored, plain in prefixes.items()}

    def plain_name(self, name: str) -> str:
        for pattern, plain in self.renamings.items():
            name = re.sub(pattern, plain, name)
        return name

    @property
    def wrapper_ties_embeddings(self) -> bool:
        """A multimodal model has the output layer, so its own setting decides whether one is saved."""
        if not (self.is_wrapped and self._outer.values.get("tie_word_embeddings")):
            return False
        return not any(name.endswith("lm_head.weight") for name in self._files.weight_map)
