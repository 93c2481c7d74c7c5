"""A full-size gpt-oss with random weights, loaded by the same code as a real checkpoint.

The checkpoint has the published tensors' headers, and holes for their data. What Turnout's loader would read
from it is drawn on the device instead, and what transformers reads is overwritten there.
"""

import copy
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from turnout.bench.peers.transformers import dequantize_into
from turnout.bench.shapes import SCALE_BYTES
from turnout.checkpoint.files import INDEX, Files
from turnout.checkpoint.loader import Checkpoint
from turnout.integrations.transformers.model import load_model

# transformers' defaults are gpt-oss-120b's.
MODELS: dict[str, dict[str, Any]] = {
    "gpt-oss-120b": {},
    "gpt-oss-20b": {"num_hidden_layers": 24, "num_local_experts": 32},
}
_WEIGHT_RMS = 0.02
_ITEM_BYTES = {"BF16": 2, "U8": 1}


def stored_tensors(config: Any) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each tensor in OpenAI's MXFP4 checkpoint."""
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, tensor in _on_meta(config).state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = tensor.shape
            tensors[f"{name}_blocks"] = "U8", (experts, rows, columns // 32, 16)
            tensors[f"{name}_scales"] = "U8", (experts, rows, columns // 32)
        else:
            tensors[name] = "BF16", tuple(tensor.shape)
    return tensors


def checkpoint_bytes(config: Any) -> int:
    return sum(_ITEM_BYTES[dtype] * math.prod(shape) for dtype, shape in stored_tensors(config).values())


def random_model(config: Any, device: torch.device) -> Any:
    generator = torch.Generator(device).manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_headers(config, Path(folder))
        source = Checkpoint(folder)
        source.files = _RandomFiles(folder, generator)
        model = load_model(source, device).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.fill_(1)
        elif ".mlp." not in name:
            # Large embeddings keep tokens apart, so that they spread over the experts.
            parameter.normal_(std=1 if "embed" in name else _WEIGHT_RMS, generator=generator)
    return model


def write_headers(config: Any, folder: Path) -> None:
    """safetensors has no way to write a header alone. Each layer's MoE block gets a file of its own."""
    quantized = copy.deepcopy(config)
    quantized.quantization_config = {"quant_method": "mxfp4"}
    quantized.save_pretrained(folder)
    headers: dict[str, dict[str, Any]] = {}
    sizes: dict[str, int] = {}
    for name, (dtype, shape) in stored_tensors(config).items():
        file = f"{name.partition('.mlp.')[0] if '.mlp.' in name else 'rest'}.safetensors"
        start = sizes.get(file, 0)
        sizes[file] = start + _ITEM_BYTES[dtype] * math.prod(shape)
        headers.setdefault(file, {})[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": (start, sizes[file]),
        }
    for file, header in headers.items():
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.truncate(8 + len(text) + sizes[file])
    files = {name: file for file, header in headers.items() for name in header}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


class _RandomFiles(Files):
    def __init__(self, folder: str, generator: torch.Generator) -> None:
        super().__init__(folder)
        self._generator = generator

    def mapped(self, name: str, expert: int | None = None) -> Tensor:
        header, generator = self.header(name), self._generator
        shape = header.shape if expert is None else header.shape[1:]
        dtype = torch.uint8 if header.dtype == "U8" else torch.bfloat16
        tensor = torch.empty(shape, dtype=dtype, device=generator.device)
        if name.endswith("_blocks"):
            tensor.view(torch.int64).random_(-(2**63), None, generator=generator)
        elif name.endswith("_scales"):
            tensor.random_(SCALE_BYTES["narrow"][0], SCALE_BYTES["narrow"][1] + 1, generator=generator)
        else:
            tensor.normal_(std=_WEIGHT_RMS, generator=generator)
        return tensor


def _on_meta(config: Any) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16)


def stock_bytes(config: Any) -> int:
    return sum(parameter.nbytes for parameter in _on_meta(config).parameters())


def stock_copy(model: Any, config: Any) -> Any:
    """transformers' own model with the same values. Its experts are bf16, as it loads them offline."""
    stock = _on_meta(config).requires_grad_(False).eval()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if ".mlp.layer." not in name}
    for number, layer in enumerate(model.model.layers):
        prefix, experts = f"model.layers.{number}.", layer.mlp.layer.experts
        for name in ("gate_up", "down"):
            weight = getattr(experts, name)
            count, height, width = weight.shape
            dense = torch.empty(count, width, height, dtype=torch.bfloat16, device=weight.device)
            dequantize_into(dense.mT, weight)
            tensors[f"{prefix}mlp.experts.{name}_proj"] = dense
            tensors[f"{prefix}mlp.experts.{name}_proj_bias"] = getattr(experts, f"{name}_bias")
    stock.load_state_dict(tensors, assign=True)
    stock.model.rotary_emb = type(stock.model.rotary_emb)(stock.config).to(model.device)
    return stock
