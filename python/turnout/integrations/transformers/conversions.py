"""Where a checkpoint's matrices belong in a stock model, by transformers' own tables of names."""

import dataclasses
import re
from typing import Any, NamedTuple

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from turnout.checkpoint.encodings import SCALE_SUFFIXES, SHORT_SCALE, VALUE_SUFFIXES
from turnout.checkpoint.files import Files
from turnout.checkpoint.matrices import Matrix

# Quantisers give each expert modules of its own, also in families whose checkpoints otherwise stack them.
_UNSTACKED = re.compile(r"(.*)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")
_UNSTACKED_TARGETS = {
    "gate_proj": [("gate_up_proj", 0, 2)],
    "up_proj": [("gate_up_proj", 1, 2), ("up_proj", 0, 1)],
    "down_proj": [("down_proj", 0, 1)],
}
_EXPERT = re.compile(r"\.(\d+)\.[^.]+\.weight$")


class Target(NamedTuple):
    """The tensor of the model that a stored one becomes, or becomes part of."""

    name: str
    steps: tuple[str, ...] = ()
    """What transformers does to it on the way, other than to stack the experts and join gate and up."""
    expert: int | None = None
    part: int = 0
    parts: int = 1
    is_stock: bool = True
    """Whether transformers would find it."""


class Names:
    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._prefix = model.base_model_prefix
        self.wanted: dict[str, Tensor] = model.state_dict()

    def target(self, stored: str) -> Target | None:
        if (found := self._stock_target(stored)) or not (match := _UNSTACKED.fullmatch(stored)):
            return found
        for parameter, part, parts in _UNSTACKED_TARGETS[match[3]]:
            if stacked := self._stock_target(f"{match[1]}.{parameter}"):
                return Target(stacked.name, (), int(match[2]), part, parts, is_stock=False)
        return None

    def _stock_target(self, stored: str) -> Target | None:
        name, pattern = loading.rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self.wanted
        )
        if name not in self.wanted:
            return Target(stored) if stored in self.wanted else None
        if pattern is None:
            return Target(name)
        converter = self._by_pattern[pattern]
        steps = [step for operation in converter.operations for step in _steps(operation)]
        sources, targets = converter.source_patterns, converter.target_patterns
        numbered = _EXPERT.search(stored) if "stack" in steps else None
        expert = None if numbered is None else int(numbered[1])
        if "deal" in steps and expert is not None:
            # Each target takes the next run of experts. Any past the last are refused with the last's.
            count = len(self.wanted[name])
            place = min(expert // count, len(targets) - 1)
            name, expert = name.replace(targets[0], targets[place]), expert - place * count
        return Target(
            name,
            tuple(step for step in steps if step not in ("stack", "join", "deal")),
            expert,
            *((sources.index(pattern), len(sources)) if "join" in steps else (0, 1)),
        )


def _steps(operation: Any) -> list[str]:
    """Only an operation with exactly these settings is one that Turnout can follow."""
    kind, settings = type(operation).__name__, {key: value for key, value in vars(operation).items() if value}
    known = [
        (["stack"], "MergeModulelist", {}),
        (["join"], "Concatenate", {"dim": 1}),
        (["stack", "join", "deal"], "ErnieFuseAndSplitTextVisionExperts", {"concat_dim": 1}),
        (["deinterleave"], "Interleave", {"dim": 1}),
        (["transpose to fit"], "Transpose", {"dim0": 1, "dim1": 2, "check_dims": True}),
    ]
    return next((steps for steps, *signature in known if signature == [kind, settings]), [kind])


def quantized_matrices(files: Files, names: Names) -> dict[str, Matrix]:
    """Those with scales that the model has no place for, by their dense form's name. None has a shape."""
    found, stored = {}, files.weight_map
    for name in stored:
        module, _, suffix = name.rpartition(".")
        if suffix in SCALE_SUFFIXES or (suffix == SHORT_SCALE and f"{module}.weight" in stored):
            matrix = Matrix(module, 0, 0)
        elif bare := re.fullmatch(r"(.*)_(scale|scale_inv|scales)", name):
            matrix = Matrix(bare[1], 0, 0, bare=True)
            if not any(matrix.tensor(values) in stored for values in VALUE_SUFFIXES):
                continue
        else:
            continue
        if names.target(name) is None:
            found[matrix.tensor("weight")] = matrix
    return found


def dense_matrix(name: str) -> Matrix:
    module = name.removesuffix(".weight")
    return Matrix(module, 0, 0, bare=module == name)


def shaped(matrix: Matrix, rows: int, columns: int, stack: tuple[int, int] | None = None) -> Matrix:
    return dataclasses.replace(matrix, rows=rows, columns=columns, stack=stack)
