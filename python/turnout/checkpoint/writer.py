"""Writes a copy of a checkpoint with its experts quantised, one layer at a time."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from turnout._weights.quantize import quantize
from turnout.checkpoint import encodings
from turnout.checkpoint.block import Block
from turnout.checkpoint.encodings import Encoding
from turnout.checkpoint.families import FAMILIES
from turnout.checkpoint.files import CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER_FILES
from turnout.checkpoint.loader import Checkpoint
from turnout.checkpoint.matrices import Matrix, Reader, Slice, whole
from turnout.checkpoint.output import new_checkpoint
from turnout.checkpoint.text_model import NOT_FOR_TRANSFORMERS

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_OUTSIDE_LAYERS = -1

Track = Callable[[list[int]], Iterable[int]]


@dataclasses.dataclass
class Written:
    """An error is the L2 norm of the change in the quantised weights, over their norm."""

    nbytes: int = 0
    worst_matrix: str = ""
    worst_error: float = 0.0
    _squared_change: float = 0.0
    _squared_norm: float = 0.0

    @property
    def error(self) -> float:
        return math.sqrt(self._squared_change / self._squared_norm) if self._squared_norm else 0.0

    def add(self, matrix: Matrix, before: Tensor, after: Tensor) -> None:
        change, norm = (
            float(torch.linalg.vector_norm(each, dtype=torch.float64)) for each in (after - before, before)
        )
        self._squared_change += change**2
        self._squared_norm += norm**2
        if change > self.worst_error * norm:
            self.worst_error = change / norm
            self.worst_matrix = matrix.module + (f"[{matrix.stack[0]}]" if matrix.stack else "")


def write_quantized(
    source: Checkpoint, destination: Path, format: str, device: torch.device, track: Track = iter
) -> Written:
    """`destination` appears whole, or not at all."""
    model = source.architecture
    if source.text.is_wrapped:
        raise ValueError(f"{source.files.name}: {CONFIG} has a text_config; expected a model of text alone.")
    if source.scheme.method is not None:
        raise ValueError(
            f"{source.files.name} is quantised already ({source.scheme.method}); expected bf16, fp16 or fp32."
        )
    if not model.family.written:
        written = (name for name, family in FAMILIES.items() if family.written)
        raise source.config.error("model_type", f"a family that can be quantised: {', '.join(written)}")
    if format not in model.family.written:
        known = " or ".join(map(repr, model.family.written))
        raise ValueError(f"format is {format!r}; expected {known} for {model.model_type}.")
    if not model.moe_layers:
        raise ValueError(f"{source.files.name} has no MoE layer to quantise.")
    if any(size % 32 for size in (model.hidden, model.intermediate, model.shared_intermediate)):
        raise ValueError(
            f"{source.files.name} has hidden size {model.hidden} and intermediate sizes {model.intermediate} "
            f"and {model.shared_intermediate}; expected multiples of 32 for {format}."
        )
    source.files.check_for_transformers(*TOKENIZER_FILES, CHAT_TEMPLATE, GENERATION_CONFIG)
    with new_checkpoint(destination.resolve(), _folder_mode(source.files.folder)) as folder:
        try:
            return _Writer(source, format, Reader(source.files, source.scheme, device)).write(folder, track)
        except SafetensorError as error:
            raise OSError(f"{destination} could not be written: {error}") from None


def _folder_mode(source: Path) -> int:
    return source.stat().st_mode & 0o777 | 0o700


def _create(path: Path, *sources: Path) -> int:
    """An empty file that nobody may read who may not read `sources`. Returns its mode."""
    mode = functools.reduce(operator.and_, (source.stat().st_mode for source in sources), 0o777)
    path.touch(mode | 0o600)
    return stat.S_IMODE(path.stat().st_mode)


@dataclasses.dataclass
class _Writer:
    source: Checkpoint
    format: str
    reader: Reader
    unquantized: list[str] = dataclasses.field(default_factory=list)
    written: Written = dataclasses.field(default_factory=Written)

    def write(self, folder: Path, track: Track) -> Written:
        files = self.source.files
        # First, so that one that cannot be had costs no work.
        for file in files.companions():
            for inside in reversed(Path(file).parents[:-1]):
                (folder / inside).mkdir(_folder_mode(files.folder / inside), exist_ok=True)
            _create(folder / file, files.folder / file)
            shutil.copyfile(files.folder / file, folder / file)
        names: dict[int, list[str]] = defaultdict(
            list, {layer: [] for layer in self.source.architecture.moe_layers}
        )
        for name in files.weight_map:
            names[int(match[1]) if (match := _LAYER.match(name)) else _OUTSIDE_LAYERS].append(name)
        weight_map: dict[str, str] = {}
        for number, layer in enumerate(track(sorted(names)), 1):
            file = f"model-{number:05}-of-{len(names):05}.safetensors"
            tensors = dict(self._tensors(layer, names[layer]))
            # safetensors would leave it private, whatever the umask and the folder's default ACL say.
            mode = _create(folder / file, *(files.folder / files.weight_map[name] for name in names[layer]))
            save_file(tensors, folder / file, metadata={"format": "pt"})
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                (folder / file).chmod(mode)
            weight_map.update(dict.fromkeys(tensors, file))
            self.written.nbytes += sum(tensor.nbytes for tensor in tensors.values())
            del tensors
        index = {"metadata": {"total_size": self.written.nbytes}, "weight_map": weight_map}
        config = {**files.config, "quantization_config": self._quantization_config()}
        config.pop("transformers_weights", None)  # It names a file of the source.
        if not self.source.architecture.family.transformers_reads_written:
            config |= NOT_FOR_TRANSFORMERS
        for file, content in ((INDEX, index), (CONFIG, config)):
            _create(folder / file, files.folder / CONFIG)
            (folder / file).write_text(json.dumps(content, indent=2) + "\n")
        return self.written

    def _tensors(self, layer: int, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        model, files = self.source.architecture, self.source.files
        renamed: dict[str, str | None] = {}
        if layer in model.moe_layers:
            block = self.source.block(layer)
            block.refuse_unknown_tensors(self.reader)
            target = dataclasses.replace(
                block, layout=model.family.layouts[model.family.written[self.format]]
            )
            yield from self._experts(block, target)
            for matrix in block.expert_matrices():
                renamed |= dict.fromkeys(map(matrix.tensor, ("weight", "bias")))
            renamed[block.router.tensor("weight")] = target.router.tensor("weight")
        for name in names:
            if (new_name := renamed.get(name, name)) is not None:
                tensor = files.mapped(name)
                if tensor.dim() == 2 and new_name.endswith(".weight"):
                    self.unquantized.append(new_name.removesuffix(".weight"))
                yield new_name, tensor

    def _experts(self, block: Block, target: Block) -> Iterator[tuple[str, Tensor]]:
        model = block.architecture
        stacks: dict[str, Tensor] = {}
        for expert in range(model.experts):
            stored = block.routed(expert, range(model.intermediate))
            *gate_up, down = target.matrices(expert)
            for name, tensor in (*self._encode(stored.gate_up, gate_up), *self._encode(stored.down, [down])):
                if not target.layout.stacked:
                    yield name, tensor
                    continue
                if name not in stacks:
                    stacks[name] = tensor.new_empty((model.experts, *tensor.shape))
                stacks[name][expert] = tensor
        yield from stacks.items()
        for matrix in block.shared_matrices():
            yield from self._encode([whole(matrix)], [matrix])

    def _encode(self, slices: list[Slice], targets: list[Matrix]) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `targets`, which split the rows of `slices` evenly."""
        first, encoding = slices[0].matrix, self._encoding()
        storage, *_ = (self.reader.storage(part.matrix) for part in slices)
        shape = sum(len(part.rows) for part in slices), first.columns
        values = self.reader.weight(storage, shape, [slices]).values
        if not values.isfinite().all():
            modules = " or ".join(dict.fromkeys(part.matrix.module for part in slices))
            raise ValueError(f"{self.source.files.name}: {modules} holds NaN or infinity.")
        for matrix, rows in zip(targets, values.chunk(len(targets), dim=1), strict=True):
            block = encoding.block if self.format == "fp8" else None
            weight = quantize(rows, self.format, block=block)
            self.written.add(matrix, rows, weight.dequantize())
            weight = weight.to("cpu")
            assert weight.scales is not None
            codes = weight.values[0]
            if encoding == encodings.OPENAI_MXFP4:
                codes = codes.view(*weight.scales.shape[1:], -1)
            yield matrix.tensor(encoding.values), codes
            yield matrix.tensor(encoding.scales or ""), weight.scales[0]
        if self.source.architecture.family.biased:
            yield targets[0].tensor("bias"), self.reader.bias(slices).cpu()

    def _encoding(self) -> Encoding:
        model = self.source.architecture
        family = model.family
        if self.format == "fp8":
            # transformers spreads a matrix's scales evenly over it, and so would misread a partial block.
            side = math.gcd(
                *encodings.DEEPSEEK_FP8.block, model.hidden, model.intermediate, model.shared_intermediate
            )
            return dataclasses.replace(encodings.DEEPSEEK_FP8, block=(side, side))
        bare = family.layouts[family.written["mxfp4"]].bare
        return encodings.OPENAI_MXFP4 if bare else encodings.COMPRESSED_MXFP4

    def _quantization_config(self) -> dict[str, Any]:
        # vLLM knows Qwen3's dense MLP by its fused name alone. A tied output layer is not among the tensors.
        fused = (re.sub(r"\.gate_proj$", ".gate_up_proj", module) for module in self.unquantized)
        skipped = sorted({*self.unquantized, *fused, "lm_head"})
        if self.format == "fp8":
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": list(self._encoding().block),
                "modules_to_not_convert": skipped,
            }
        if self._encoding() == encodings.OPENAI_MXFP4:
            return {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
        weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
        return {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                "experts": {"targets": ["Linear"], "weights": {**weights, "scale_dtype": "torch.uint8"}}
            },
            "ignore": skipped,
        }
