"""Loads a transformers model with Turnout's layers in it.

Turnout's loader reads the MoE blocks, and transformers reads the rest.
"""

import contextlib
import copy
import functools
import os
import re
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

from turnout import _devices
from turnout._layers.moe import MoeLayer, input_dtype
from turnout._ops.attention import explain_attention
from turnout._tuning.file import Tuning
from turnout.checkpoint.encodings import KV_SCALES, SCALE_SUFFIXES
from turnout.checkpoint.files import CONFIG, GENERATION_CONFIG, INDEX, SINGLE, Files
from turnout.checkpoint.loader import Checkpoint
from turnout.checkpoint.matrices import Matrix, Reader
from turnout.integrations.transformers import adapters, attention, batching, fusion, generic, latent, trial
from turnout.integrations.transformers import linears as packed_linears
from turnout.integrations.transformers.blocks import OUTSIDE_TEXT, TurnoutConfig, check_loads
from turnout.integrations.transformers.configs import (
    HUB_OPTIONS,
    PASSED_ON,
    as_config_error,
    model_config,
    open_checkpoint,
)

_ENDS = ("model.embed_tokens", "lm_head")


def from_pretrained(
    checkpoint: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    input_precision: str = "native",
    tuning: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> transformers.PreTrainedModel:
    """A causal language model from transformers, with its MoE blocks and attention on Turnout.

    In a family whose blocks Turnout does not replace, only the routed experts run on Turnout.
    It is for inference. It prints, to standard error, which layers run on Turnout and why any does not.

    Args:
        checkpoint: a folder or a Hub id. Quantised experts and linear layers stay packed.
        device: defaults to the GPU if Turnout can use it. `device_map` may name the one device instead.
        dtype: bf16 or fp16. Defaults to the checkpoint's, or bf16 if that is neither.
        input_precision, tuning: as in `load_layer`.
        kwargs: `attn_implementation`, which leaves attention to transformers; `generation_config`; the Hub's
            `revision`, `cache_dir`, `token` and `local_files_only`; and values that override the config's.
            Any other is refused.
    """
    device = _one_device(device, kwargs.pop("device_map", None))
    hub = {name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs}
    adapters.refuse_lone_adapter(checkpoint)
    times = None if tuning is None else Tuning.read(tuning, device)
    source = open_checkpoint(Files(checkpoint, **hub))
    if isinstance(source, Checkpoint):
        return load_model(source, device, dtype, input_precision, hub, times, **kwargs)
    if tuning is not None:
        raise ValueError(
            f"tuning is {os.fspath(tuning)!r}; expected none, since Turnout runs only the routed experts of "
            f"{source.files.name}, and a tuning is for a whole layer."
        )
    return generic.load_model(source, device, dtype, input_precision, **kwargs)


def load_model(
    source: Checkpoint,
    device: torch.device,
    dtype: torch.dtype | str | None = None,
    input_precision: str = "native",
    hub: dict[str, Any] | None = None,
    tuning: Tuning | None = None,
    /,
    **kwargs: Any,
) -> transformers.PreTrainedModel:
    passed_on = {name: kwargs.pop(name) for name in PASSED_ON if name in kwargs}
    config = model_config(source, **kwargs)
    source.configure(config.to_dict())
    dtype = input_dtype(dtype, config.dtype)
    architecture, files = source.architecture, source.files
    if not architecture.moe_layers:
        raise ValueError(f"{files.name} has no MoE layer, so nothing would run on Turnout.")
    # Another value has transformers read other files than Turnout does, and one of them by unpickling.
    source.config.choice("transformers_weights", (SINGLE, INDEX), SINGLE)
    files.check_weight_files()
    if set(files.weight_map.values()) != {SINGLE}:
        files.check_for_transformers(INDEX)
    if passed_on.get("generation_config") is None:
        files.check_for_transformers(GENERATION_CONFIG)
    has_adapter = adapters.has_adapter(files)
    if source.text.wrapper_ties_embeddings:
        config.tie_word_embeddings = True
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    blocks = {index: f"model.layers.{index}.{architecture.family.block}" for index in architecture.moe_layers}
    stored_blocks = [source.block(index).prefix for index in architecture.moe_layers]
    source.refuse_unapplied_scales(stored_blocks)
    linears = _quantized_linears(source, stored_blocks)
    _untie_quantized(source, config, linears)
    _check_shapes(source, config, [*blocks.values(), *linears])

    obstacle = _attention_obstacle(source, config, dtype, passed_on.get("attn_implementation"))
    if obstacle is None:
        passed_on["attn_implementation"] = passed_on.get("attn_implementation") or attention.NAME
    load_small = functools.partial(
        from_pretrained, device="cpu", attn_implementation=attention.NAME if obstacle is None else "eager"
    )
    trial.generation(config.model_type, load_small, obstacle is None)
    layers = {}
    # Closed on an error too, so that the message gets a line of its own.
    with tqdm(architecture.moe_layers, desc="Loading experts") as indices:
        for index in indices:
            layer = source.layer(index, device, input_precision=input_precision, dtype=dtype)
            if tuning is not None:
                layer._tune(tuning, dtype)
            layers[blocks[index]] = layer
    config.quantization_config = TurnoutConfig(list(layers), list(linears), source.text.is_wrapped)
    hub = (hub or {}) | ({} if files.revision is None else {"revision": files.revision})
    with adapters.without_adapter(files) if has_adapter else contextlib.nullcontext(files.source) as location:
        model, report = model_class.from_pretrained(
            location,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            key_mapping=source.text.renamings or None,
            output_loading_info=True,
            **hub,
            **passed_on,
        )
    model.name_or_path = model.config.name_or_path = files.source
    if report["missing_keys"]:
        raise ValueError(f"{files.name} has no tensor {min(report['missing_keys'])}, which its model needs.")

    reader = Reader(files, source.scheme, device, dtype)
    is_tied, packed = linears.get(_ENDS[0], "") == linears.get(_ENDS[1]), 0
    for name, stored in linears.items():
        module = model.get_submodule(name)
        matrix = _checked_matrix(module, stored, reader)
        if packed_linears.can_pack(model, name, matrix, reader) and not (is_tied and name in _ENDS):
            packed_linears.pack(model, name, matrix, reader)
            packed += 1
        else:
            module.weight = nn.Parameter(reader.dense(matrix), requires_grad=False)
    files.unmap()
    if is_tied:
        model.config.tie_word_embeddings = True
        model.lm_head.weight = model.model.embed_tokens.weight
    if architecture.family.latent_attention:
        latent.set_norm_epsilon(model)
    if obstacle is None:
        batching.install(model, functools.partial(trial.batching, config.model_type, load_small))
        fusion.fuse_norms(model)
        fusion.speed_up_linears(model)
        # From the host, so that the device does not hold the parts as well as the whole.
        if architecture.model_type == "gpt_oss":
            fusion.fuse_gpt_oss_attention(model, device)
        elif architecture.family.latent_attention:
            latent.install(model, latent.shapes(source), device)
        fusion.join_projections(model, device)
    model.to(device)
    for name, layer in layers.items():
        model.get_submodule(name).attach(layer, architecture.family.returns_scores)
    check_loads(model)
    if has_adapter:
        adapters.load(model, files)
    others = packed_linears.summary(packed, len(linears) - packed)
    print(_summary(source, list(layers.values()), obstacle), *others, sep="\n", file=sys.stderr)
    if unused := _unused(source, report["unexpected_keys"]):
        print(
            f"{files.name}: {CONFIG} does not account for {len(unused)} of its tensors, such as {unused[0]}; "
            "the model runs without them.",
            file=sys.stderr,
        )
    loaded: transformers.PreTrainedModel = model.eval()
    return loaded


def _check_shapes(source: Checkpoint, config: Any, read_by_turnout: list[str]) -> None:
    """Before any memory is taken. Under an `HfQuantizer`, transformers does not check them at all."""
    with as_config_error(source), torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="eager"
        )
    wanted = stock.state_dict()
    files, skipped = source.files, tuple(f"{module}." for module in read_by_turnout)
    for stored in files.weight_map:
        name = source.text.plain_name(stored)
        if (
            name in wanted
            and not name.startswith(skipped)
            and files.header(stored).shape != wanted[name].shape
        ):
            raise ValueError(
                f"{files.name}: {stored} has shape {list(files.header(stored).shape)}; "
                f"expected {list(wanted[name].shape)} from {CONFIG}."
            )


def _unused(source: Checkpoint, unexpected: Collection[str]) -> list[str]:
    """Less the layers for multi-token prediction, which follow the others."""
    first, count = source.architecture.layers, source.config.values.get("num_nextn_predict_layers")
    layers = range(first, first + count) if isinstance(count, int) else ()
    return sorted(name for name in unexpected if _layer_of(name) not in layers)


def _layer_of(name: str) -> int:
    """-1 outside the layers."""
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return -1 if match is None else int(match[1])


def _one_device(device: torch.device | str | int | None, device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map == "auto" and torch.cuda.device_count() <= 1:
        device_map = None
    if device_map is not None and device is not None:
        raise ValueError(f"device is {device!r} and device_map is {device_map!r}; expected only one of them.")
    if isinstance(device_map, dict) or device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        raise ValueError(f"device_map is {device_map!r}; expected one device, such as 'cuda:0'.")
    chosen = _devices.usable(device if device_map is None else device_map)
    if chosen.type == "meta":
        raise ValueError("device is 'meta'; expected 'cpu', 'cuda' or 'cuda:N'.")
    return chosen


def _attention_obstacle(source: Checkpoint, config: Any, dtype: torch.dtype, asked: object) -> str | None:
    """Why attention stays with transformers."""
    if asked not in (None, attention.NAME):
        return f"attn_implementation is {asked!r}"
    if config.output_attentions and asked is None:
        return "the config sets output_attentions"
    try:
        if source.architecture.family.latent_attention:
            latent.shapes(source)
        else:
            dim = attention.head_dim(config)
            q = torch.empty(1, config.num_attention_heads, dim, dtype=dtype)
            cache = torch.empty(1, 1, config.num_key_value_heads, dim, dtype=dtype)
            starts = torch.zeros(2, dtype=torch.int32)
            explain_attention(q, cache, cache, starts[None], starts, starts[1:], scale=1.0)
    except ValueError as error:
        if asked is not None:
            raise
        return str(error).rstrip(".")
    return None


def _summary(source: Checkpoint, layers: Sequence[MoeLayer], obstacle: str | None) -> str:
    model = source.architecture
    formats = "/".join(dict.fromkeys(layer.experts.down.format for layer in layers))
    lines = [
        f"Turnout runs the MoE of {_named(model.moe_layers)} ({formats} experts, on {layers[0].device})."
    ]
    if dense := [layer for layer in range(model.layers) if layer not in model.moe_layers]:
        lines.append(f"PyTorch runs the MLP of {_named(dense)}, where there are no experts.")
    if obstacle is None:
        kind = (
            "sparse latent " if model.family.indexer else "latent " if model.family.latent_attention else ""
        )
        lines.append(f"Turnout runs the {kind}attention of {_named(range(model.layers))}.")
    else:
        lines.append(f"transformers runs the attention of every layer, since {obstacle}.")
    if source.text.is_wrapped:
        lines.append("Only the checkpoint's text model is loaded.")
    return "\n".join(lines)


def _named(layers: Sequence[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"


def _quantized_linears(source: Checkpoint, blocks: list[str]) -> dict[str, str]:
    """The stored name of each of the text model's, outside MoE blocks and layers for speculative decoding."""
    outside = tuple(blocks)
    linears = {}
    for name in source.files.weight_map:
        module, _, suffix = name.rpartition(".")
        if suffix in SCALE_SUFFIXES and not name.startswith(outside):
            plain = source.text.plain_name(name)
            if source.text.is_wrapped and re.match(OUTSIDE_TEXT, plain):
                continue
            if _layer_of(plain) < source.architecture.layers:
                linears[plain.rpartition(".")[0]] = module
    return linears


def _untie_quantized(source: Checkpoint, config: Any, linears: dict[str, str]) -> None:
    """transformers cannot tie a weight that it does not read. One that is not stored is read as its twin."""
    stored = [end for end in _ENDS if end in linears]
    if not (stored and config.tie_word_embeddings):
        return
    config.tie_word_embeddings = False
    modules = {source.text.plain_name(name).rpartition(".")[0] for name in source.files.weight_map}
    linears.update({end: linears[stored[0]] for end in _ENDS if end not in modules})


def _checked_matrix(module: nn.Linear | nn.Embedding, name: str, reader: Reader) -> Matrix:
    if isinstance(module, nn.Embedding):
        matrix = Matrix(name, module.num_embeddings, module.embedding_dim)
    else:
        matrix = Matrix(name, module.out_features, module.in_features)
    known = {*reader.encoding(matrix).suffixes(), "bias"}
    for tensor in reader.files.weight_map:
        is_unknown = tensor.startswith(f"{name}.") and tensor[len(name) + 1 :] not in known
        if is_unknown and not re.search(KV_SCALES, tensor):
            raise reader.files.unaccounted(tensor)
    if getattr(module, "bias", None) is None:
        reader.refuse_biases(matrix)
    return matrix
