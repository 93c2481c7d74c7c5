"""`from_pretrained` for any family whose experts take transformers' `ExpertsInterface`.

The model is transformers' own, and only its routed experts run on Turnout. Turnout reads the quantised
matrices, and hands transformers the rest as a state dict.
"""

import collections
import copy
import dataclasses
import re
import sys
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import Tensor

from turnout import _arguments, _native
from turnout._layers.moe import input_dtype
from turnout._weights.experts import Experts
from turnout.checkpoint.encodings import FLOATS
from turnout.checkpoint.files import CONFIG, GENERATION_CONFIG, Files
from turnout.checkpoint.loader import Source
from turnout.checkpoint.matrices import Matrix, Reader
from turnout.checkpoint.scales import is_activation_scale
from turnout.integrations.transformers import (
    adapters,
    attention,
    conversions,
    experts,
    linears,
    packed,
    probe,
    trial,
)
from turnout.integrations.transformers.blocks import TurnoutConfig, check_loads
from turnout.integrations.transformers.configs import PASSED_ON, as_config_error, class_for, model_config
from turnout.integrations.transformers.conversions import Names, Target
from turnout.integrations.transformers.packed import PackedExperts


def load_model(
    source: Source,
    device: torch.device,
    dtype: torch.dtype | str | None = None,
    input_precision: str = "native",
    always_pack: bool = False,
    /,
    **kwargs: Any,
) -> transformers.PreTrainedModel:
    """With `always_pack`, Turnout reads and holds the experts even if they are not quantised."""
    files = source.files
    passed_on = {name: kwargs.pop(name) for name in PASSED_ON if name in kwargs}
    config = model_config(source, **kwargs)
    _arguments.choice("input_precision", input_precision, _native.InputPrecision)
    if passed_on.get("attn_implementation") == attention.NAME:
        raise ValueError(
            f"attn_implementation is {attention.NAME!r}; "
            f"expected one of transformers' own for {config.model_type}."
        )
    dtype = input_dtype(dtype, config.dtype or config.get_text_config().dtype)
    model_class, config = class_for(files, config)
    if source.text.wrapper_ties_embeddings:
        config.tie_word_embeddings = True
    with as_config_error(source), torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    modules, forms, reasons = _probed(files, skeleton)
    files.check_weight_files()
    has_adapter = adapters.has_adapter(files)
    stated = _generation_config(source, passed_on.pop("generation_config", None))
    trial.experts(lambda folder: load_model(Source(folder), torch.device("cpu"), None, "native", True))

    reader = Reader(files, source.scheme, device, dtype)
    contents = _Contents(reader, Names(skeleton))
    # A stock module has nowhere to keep an input precision.
    always_pack |= input_precision != "native"
    held, twins = {}, _twins(skeleton, forms)
    for name, form in forms.items():
        if name in twins:
            continue
        if taken := contents.take_experts(name, modules[name], form, input_precision, always_pack):
            held[name] = taken
        elif input_precision != "native":
            raise ValueError(
                f"input_precision is {input_precision!r}; expected 'native', since only transformers "
                f"can read the matrices of {name}."
            )
    twins = {name: first for name, first in twins.items() if first in held}
    # A model whose experts are transformers' own stays a stock model, which trains and saves.
    layers = contents.take_linears(skeleton) if held else {}
    others = linears.summary(len(layers), len(contents.quantized))
    if held:
        config.quantization_config = TurnoutConfig([], list(layers), experts=[*held, *twins])
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=contents.state_dict(),
        dtype=dtype,
        experts_implementation=experts.NAME,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        output_loading_info=True,
        **passed_on,
    )
    _check_loaded(files, model, contents.names, report)
    for name, matrix in layers.items():
        linears.pack(model, name, matrix, reader)
    files.unmap()
    model.name_or_path = model.config.name_or_path = files.source
    if stated is not None and model.can_generate():
        model.generation_config = stated
    for name, form in forms.items():
        if form.transposed and name not in held and name not in twins:
            _lay_along_inputs(model.get_submodule(name))
    model.to(device)
    for name, layer in held.items():
        tensors = probe.tensors_of(model.get_submodule(name))
        layer = dataclasses.replace(layer, gate_up_bias=tensors.gate_up_bias, down_bias=tensors.down_bias)
        model.set_submodule(name, PackedExperts(layer, modules[name]))
    for name, first in twins.items():
        model.set_submodule(name, model.get_submodule(first))
        held[name] = held[first]
    if held:
        check_loads(model)
    for name, reason in reasons.items():
        experts.note(model.get_submodule(name), reason, quietly=True)
    if has_adapter:
        adapters.load(model, files)
    print(_summary(forms, held, reasons, device), *others, sep="\n", file=sys.stderr)
    if unused := sorted(each for each in report["unexpected_keys"] if not is_activation_scale(each)):
        print(
            f"{files.name}: {model_class.__name__} runs without {len(unused)} of its tensors, "
            f"such as {unused[0]}.",
            file=sys.stderr,
        )
    loaded: transformers.PreTrainedModel = model.eval()
    return loaded


def _probed(files: Files, skeleton: Any) -> tuple[dict[str, Any], dict[str, probe.Form], dict[str, str]]:
    """The experts modules, the form of each that Turnout runs, and why it does not run each other."""
    modules = {name: module for name, module in skeleton.named_modules() if probe.takes_interface(module)}
    if not modules:
        others = (type(each).__name__ for each in skeleton.modules() if "Expert" in type(each).__name__)
        other = next(others, None)
        if other is None:
            raise ValueError(f"{files.name} has no MoE layer, so nothing would run on Turnout.")
        raise _nothing_runs(files, other, "it takes no experts_implementation")
    forms, reasons = {}, {}
    for name, module in modules.items():
        try:
            form = experts.form_of(module)
            # For the sizes that Turnout takes.
            form.dense(probe.tensors_of(module))
            forms[name] = form
        except ValueError as error:
            reasons[name] = str(error).rstrip(".")
    if not forms:
        name, reason = next(iter(reasons.items()))
        raise _nothing_runs(files, type(modules[name]).__name__, reason)
    return modules, forms, reasons


def _twins(skeleton: Any, modules: Collection[str]) -> dict[str, str]:
    """The modules whose matrices are tied to another's, such as an encoder's to its decoder's."""
    pairs = (
        (name.removesuffix(".down_proj"), first.removesuffix(".down_proj"))
        for name, first in skeleton.all_tied_weights_keys.items()
    )
    return {name: first for name, first in pairs if name in modules}


def _nothing_runs(files: Files, kind: str, reason: str) -> ValueError:
    return ValueError(f"{files.name}: nothing would run on Turnout, which declines {kind}, since {reason}.")


def _generation_config(source: Source, given: Any) -> Any:
    if isinstance(given, transformers.GenerationConfig):
        return copy.deepcopy(given)
    if given is not None:
        raise _arguments.wrong_type("generation_config", given, "a transformers.GenerationConfig")
    stored = source.files.json(GENERATION_CONFIG)
    with as_config_error(source, GENERATION_CONFIG):
        return None if stored is None else transformers.GenerationConfig.from_dict(stored)


class _Contents:
    """A checkpoint's tensors, less those that have been taken."""

    def __init__(self, reader: Reader, names: Names) -> None:
        self.names, self._reader = names, reader
        files = reader.files
        self.quantized = conversions.quantized_matrices(files, names)
        self._plain = dict.fromkeys(files.weight_map)
        self._targets: dict[str, Target | None] = {}
        for name, matrix in list(self.quantized.items()):
            self._targets[name] = names.target(name)
            if self._targets[name] is None:
                del self.quantized[name]
            else:
                for tensor in map(matrix.tensor, reader.encoding(matrix).suffixes()):
                    # A bias is transformers' to load, unless it is one that the model lacks.
                    if tensor != matrix.tensor("bias") or names.target(tensor) is None:
                        self._plain.pop(tensor, None)
        modules = {matrix.module for matrix in self.quantized.values()}
        for name in self._plain:
            self._targets[name] = names.target(name)
            self._check_plain(name, modules)
        self._sources = collections.defaultdict(list)
        for name in (*self.quantized, *self._plain):
            if target := self._targets[name]:
                self._sources[target.name].append((name, target))

    def _check_plain(self, name: str, quantized: set[str]) -> None:
        """transformers would drop a quantised matrix's other tensors, and take codes for values."""
        files, target = self._reader.files, self._targets[name]
        module, _, suffix = name.rpartition(".")
        if target is None:
            is_beside = module in quantized or any(
                name[: cut.start()] in quantized for cut in re.finditer("_", name)
            )
            is_beside |= "scale" in suffix and self.names.target(f"{module}.weight") is not None
            if is_beside and not is_activation_scale(name):
                raise files.unaccounted(name)
        elif (
            self.names.wanted[target.name].is_floating_point()
            and (dtype := files.header(name).dtype) not in (*FLOATS, "F64")
            and not any("Dequantize" in step for step in target.steps)
        ):
            raise ValueError(
                f"{files.name}: {name} is {dtype}; expected {' or '.join(FLOATS)}, or scales beside it."
            )

    def take_experts(
        self, name: str, module: Any, form: probe.Form, input_precision: str, always: bool
    ) -> Experts | None:
        """A module's experts, unless transformers is to load them."""
        sides = [self._sources[f"{name}.{each}"] for each in probe.tensor_names(module)[:2]]
        sources = [*sides[0], *sides[1]]
        gate_up, down = (
            [(self.quantized.get(each) or conversions.dense_matrix(each), target) for each, target in side]
            for side in sides
        )
        if not packed.can_read(form, gate_up, down):
            return None
        takes = always or any(each in self.quantized or not target.is_stock for each, target in sources)
        # On meta it checks the headers. transformers would not say which tensor is missing or misshapen.
        reader = self._reader if takes else dataclasses.replace(self._reader, device=torch.device("meta"))
        found = packed.read_experts(reader, name, module, form, (gate_up, down), input_precision)
        for each, _ in sources if takes else ():
            self.quantized.pop(each, None)
            self._plain.pop(each, None)
        return found if takes else None

    def take_linears(self, skeleton: Any) -> dict[str, Matrix]:
        """The matrices that stay packed, by module: each is a whole linear layer's, and tied to no other."""
        tied = {*skeleton.all_tied_weights_keys, *skeleton.all_tied_weights_keys.values()}
        taken = {}
        for name, matrix in list(self.quantized.items()):
            target = self._targets[name]
            assert target is not None
            module, _, parameter = target.name.rpartition(".")
            is_whole = target == Target(target.name) and parameter == "weight" and target.name not in tied
            if is_whole and linears.can_pack(skeleton, module, matrix, self._reader):
                rows, columns = self.names.wanted[target.name].shape
                taken[module] = conversions.shaped(self.quantized.pop(name), rows, columns)
                if matrix.tensor("bias") not in self._plain:
                    self._reader.refuse_biases(taken[module])
        return taken

    def state_dict(self) -> dict[str, Tensor]:
        """What is left, on the host and dequantised. Plain tensors are still in their files."""
        reader = dataclasses.replace(self._reader, device=torch.device("cpu"))
        tensors = {name: self._dequantized(reader, name, matrix) for name, matrix in self.quantized.items()}
        return tensors | reader.files.all_mapped(self._plain)

    def _dequantized(self, reader: Reader, name: str, matrix: Matrix) -> Tensor:
        target = self._targets[name]
        assert target is not None
        *stack, rows, columns = self.names.wanted[target.name].shape
        if target.steps or target.expert is not None or target.parts > 1:
            *stack, rows, columns = _stored_shape(reader, matrix)
        if matrix.tensor("bias") not in self._plain:
            reader.refuse_biases(conversions.shaped(matrix, rows, columns))
        if not stack:
            return reader.dense(conversions.shaped(matrix, rows, columns))
        places = [(expert, stack[0]) for expert in range(stack[0])]
        return torch.stack([reader.dense(conversions.shaped(matrix, rows, columns, each)) for each in places])


def _stored_shape(reader: Reader, matrix: Matrix) -> tuple[int, ...]:
    """Of a matrix that transformers rearranges, so that the model's own shape does not tell."""
    encoding = reader.encoding(matrix)
    *stack, rows, items = reader.files.header(matrix.tensor(encoding.values)).shape
    if encoding.integers is None:
        return *stack, rows, items * encoding.packing
    return *stack, *map(len, encoding.integers.extents(torch.empty(rows, items, device="meta")))


def _check_loaded(files: Files, model: Any, names: Names, report: dict[str, Any]) -> None:
    """Under an `HfQuantizer`, transformers does not check shapes at all."""
    if report["missing_keys"]:
        raise ValueError(f"{files.name} has no tensor {min(report['missing_keys'])}, which its model needs.")
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name, shape in (shapes | {name: shape for name, shape, _ in report["mismatched_keys"]}).items():
        if name in names.wanted and shape != (wanted := names.wanted[name].shape):
            raise ValueError(
                f"{files.name}: {name} has shape {list(shape)}; expected {list(wanted)} from {CONFIG}."
            )


def _lay_along_inputs(module: Any) -> None:
    """The tuned kernels read along K. The parameters keep their shapes and values."""
    for parameter in probe.tensors_of(module)[:2]:
        parameter.data = parameter.data.mT.contiguous().mT


def _summary(
    forms: dict[str, probe.Form], held: dict[str, Experts], reasons: dict[str, str], device: torch.device
) -> str:
    def layers(count: int) -> str:
        return f"{count} layer{'s' * (count > 1)}"

    formats = "/".join(dict.fromkeys(held[name].down.format if name in held else "dense" for name in forms))
    lines = [f"Turnout runs the routed experts of {layers(len(forms))} ({formats} experts, on {device})."]
    for reason, count in collections.Counter(reasons.values()).items():
        lines.append(f"transformers runs those of {layers(count)}, since {reason}.")
    lines.append("transformers runs the rest of the model, with its routers and attention.")
    return "\n".join(lines)
