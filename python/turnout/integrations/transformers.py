"""transformers models whose MoE blocks run on Turnout.

Turnout's loader reads the blocks and transformers reads the rest. A quantizer takes the stock blocks out
while the model is still on meta, so they never hold memory and can never run.
"""

import os
import re
from typing import Any

import torch
from torch import Tensor, nn

try:
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Running a whole model needs transformers: pip install 'turnout[transformers]'.", name=error.name
    ) from error
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from turnout import _devices
from turnout.checkpoint.encodings import SCALE_SUFFIXES
from turnout.checkpoint.loader import Checkpoint
from turnout.checkpoint.matrices import Matrix, Reader
from turnout.layer import INPUT_DTYPES, MoeLayer

_METHOD = "turnout"
_HUB_OPTIONS = ("cache_dir", "revision", "token", "local_files_only")
_PASSED_ON = ("attn_implementation", "generation_config", "trust_remote_code", "low_cpu_mem_usage")
_KV_SCALES = r"\.(k|v|q|kv|prob)_scale$"


def from_pretrained(
    checkpoint: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    input_precision: str = "native",
    **kwargs: Any,
) -> transformers.PreTrainedModel:
    """A causal language model from transformers, with every MoE block on Turnout. It is for inference.

    Args:
        checkpoint: a folder or a Hub id. Quantised experts stay packed; other layers are dequantised.
        device: defaults to the GPU if Turnout can use it. `device_map` may name the one device instead.
        dtype: bf16 or fp16. Defaults to the checkpoint's, or bf16 if that is neither.
        input_precision: as in `load_layer`.
        kwargs: `attn_implementation`, `generation_config`, the Hub's `revision`, `cache_dir`, `token` and
            `local_files_only`, and values that override the config's. Any other is refused.
    """
    device = _one_device(device, kwargs.pop("device_map", None))
    hub = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    passed_on = {name: kwargs.pop(name) for name in _PASSED_ON if name in kwargs}
    older_spelling = kwargs.pop("torch_dtype", None)
    if dtype is not None and older_spelling is not None:
        raise ValueError(
            f"dtype is {dtype!r} and torch_dtype is {older_spelling!r}; expected only one of them."
        )
    if kwargs.get("use_safetensors"):
        del kwargs["use_safetensors"]
    source = Checkpoint(checkpoint, **hub)
    config = model_config(source, **kwargs)
    source.configure(config.to_dict())
    dtype = _input_dtype(dtype or older_spelling, config.dtype)
    architecture, files = source.architecture, source.files
    if not architecture.moe_layers:
        raise ValueError(f"{files.name} has no MoE layer, so nothing would run on Turnout.")

    layers = {
        f"model.layers.{layer}.{architecture.family.block}": source.layer(
            layer, device, input_precision=input_precision, dtype=dtype
        )
        for layer in tqdm(architecture.moe_layers, desc="Loading experts")
    }
    stored_blocks = [source.block(layer).prefix for layer in architecture.moe_layers]
    linears = _quantized_linears(source, stored_blocks)
    config.quantization_config = _TurnoutConfig(blocks=list(layers), linears=linears)
    if files.revision is not None:
        hub["revision"] = files.revision
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, report = model_class.from_pretrained(
        files.source,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        **hub,
        **passed_on,
    )
    if report["missing_keys"]:
        raise ValueError(f"{files.name} has no tensor {min(report['missing_keys'])}, which its model needs.")

    model.to(device)
    reader = Reader(files, source.scheme, device, dtype)
    for name in linears:
        _dequantize_into(model.get_submodule(name), name, reader)
    files.unmap()
    for name, layer in layers.items():
        model.get_submodule(name).attach(layer, model.config, architecture.family.returns_scores)
    loaded: transformers.PreTrainedModel = model.eval()
    return loaded


def model_config(source: Checkpoint, **overrides: Any) -> Any:
    """The config in transformers' own class, without its quantisation."""
    model_type = source.architecture.family.runs_as or source.architecture.model_type
    dropped = ("quantization_config", "compression_config", "auto_map")
    stored = {key: value for key, value in source.files.config.items() if key not in dropped}
    config_class: Any = transformers.CONFIG_MAPPING[model_type]
    config, unused = config_class.from_dict(
        {**stored, "model_type": model_type}, return_unused_kwargs=True, **overrides
    )
    if refused := [name for name in overrides if name in unused or name == "experts_implementation"]:
        raise ValueError(
            f"from_pretrained does not apply {refused[0]}; expected device, dtype, input_precision, "
            f"{', '.join((*_PASSED_ON[:2], *_HUB_OPTIONS))} or a key of the model's config."
        )
    return config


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


def _input_dtype(given: torch.dtype | str | None, stored: object) -> torch.dtype:
    if given is None or given == "auto":
        return torch.float16 if stored == torch.float16 else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in INPUT_DTYPES:
        raise TypeError(f"dtype is {given!r}; expected torch.bfloat16 or torch.float16.")
    return dtype


def _quantized_linears(source: Checkpoint, blocks: list[str]) -> list[str]:
    """Those outside the MoE blocks, and outside any extra layer for speculative decoding."""
    outside = tuple(blocks)
    linears = []
    for name in source.files.shards:
        module, _, suffix = name.rpartition(".")
        if suffix in SCALE_SUFFIXES and not name.startswith(outside):
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            if layer is None or int(layer[1]) < source.architecture.layers:
                linears.append(module)
    return linears


def _dequantize_into(module: nn.Linear, name: str, reader: Reader) -> None:
    matrix = Matrix(name, module.out_features, module.in_features)
    known = {*reader.encoding(matrix).suffixes(), "bias"}
    for tensor in reader.files.shards:
        is_unknown = tensor.startswith(f"{name}.") and tensor[len(name) + 1 :] not in known
        if is_unknown and not re.search(_KV_SCALES, tensor):
            raise ValueError(f"{reader.files.name} has a tensor {tensor}, which Turnout does not apply.")
    module.weight = nn.Parameter(reader.dense(matrix), requires_grad=False)


class _NoGradient(torch.autograd.Function):
    """Without this, a backward pass would quietly go round the block by its residual connection."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: MoeLayer) -> Tensor:
        return layer.forward(x, out=torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("Turnout is for inference: no gradient flows through its MoE layers.")


class TurnoutBlock(nn.Module):
    """Stands where the model's own MoE block stood."""

    layer: MoeLayer
    router: nn.Module

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self._router_class: Any = type(stock.router if hasattr(stock, "router") else stock.gate)
        self._returns_scores = False

    def attach(self, layer: MoeLayer, config: transformers.PreTrainedConfig, returns_scores: bool) -> None:
        self.layer = layer
        self._returns_scores = returns_scores
        # transformers records `router_logits` by a hook on its own router, so one stays, on the same tensors.
        with torch.device("meta"):
            router: Any = self._router_class(config)
        ours = layer.router
        tensors = {
            "weight": ours.weight,
            "bias": ours.bias,
            "e_score_correction_bias": ours.options.get("bias"),
        }
        router.load_state_dict({name: tensors[name] for name in router.state_dict()}, assign=True)
        self.router = router.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        if self.router._forward_hooks:
            self.router(x.flatten(0, -2))
        out = _NoGradient.apply(x, self.layer) if x.requires_grad else self.layer(x)  # type: ignore[no-untyped-call]
        return (out, None) if self._returns_scores else out


@register_quantization_config(_METHOD)
class _TurnoutConfig(QuantizationConfigMixin):
    def __init__(self, blocks: list[str], linears: list[str], **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.blocks = blocks
        self.linears = linears

    def get(self, key: str, default: Any = None) -> Any:
        """transformers reads a model's own quantisation config as a dict."""
        return getattr(self, key, default)


@register_quantizer(_METHOD)
class _TurnoutQuantizer(HfQuantizer):
    quantization_config: _TurnoutConfig

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        for name in config.blocks:
            model.set_submodule(name, TurnoutBlock(model.get_submodule(name)))
        modules = dict(model.named_modules())
        for name in config.linears:
            if not isinstance(modules.get(name), nn.Linear):
                raise ValueError(
                    f"{name} is quantised; Turnout reads quantised experts and linear layers only."
                )
            modules[name].weight = None
        ours = (rf"^{re.escape(name)}\." for name in (*config.blocks, *config.linears))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *ours, _KV_SCALES}

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
