"""Quantised checkpoints, each with a dense twin that holds the values its format's own library gives it."""

import functools
import types
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from models.support import edited, load_stock

FIXTURES = Path(__file__).parent / "fixtures"
# TP 4 then cuts inside a block of 128, as it does in Qwen3's 768.
WIDE = {"moe_intermediate_size": 384, "n_routed_experts": 8}
MINIMAX_MXFP8 = {
    "quant_method": "mxfp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [1, 32],
    "ignored_layers": ["lm_head"],
}


def is_expert(name):
    return "experts." in name and name.endswith(".weight")


def is_matrix(name):
    """Routers, attention, the embeddings and the output layer too."""
    return name.endswith(".weight") and "norm" not in name


def openai_mxfp4(saved, folder):
    """Random codes, which transformers decodes."""
    generator = torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
            experts, columns, rows = tensors.pop(name).shape
            grid = (experts, rows, columns // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), generator=generator).byte()
            tensors[f"{name}_scales"] = torch.randint(121, 125, grid, generator=generator).byte()

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": skipped}}
    packed = edited(saved("gpt_oss", intermediate_size=160)[0], folder / "packed", config, pack)
    decoded = load_stock(
        packed, torch.bfloat16, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    twin = edited(saved("gpt_oss", intermediate_size=160)[0], folder / "twin")
    save_file(decoded.state_dict(), twin / "model.safetensors", metadata={"format": "pt"})
    return packed, twin


def deepseek_fp8(family, saved, folder, config=None, **options):
    """By transformers' own conversions: the experts, the dense MLP and the attention's output."""
    settings = transformers.FineGrainedFP8Config(**options)
    quantizer = types.SimpleNamespace(quantization_config=settings)
    values = {}

    def pack(tensors):
        for name in [
            name
            for name in tensors
            if name.endswith(("gate_proj.weight", "up_proj.weight", "down_proj.weight", "o_proj.weight"))
        ]:
            tensors.update(Fp8Quantize(quantizer).convert({name: tensors[name]}))
            if f"{name}_scale_inv" in tensors:
                scales = tensors[f"{name}_scale_inv"].float()
                values[name] = Fp8Dequantize(quantizer)._dequantize_one(tensors[name], scales)
                if config is MINIMAX_MXFP8:
                    tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].view(torch.uint8)

    source = saved(family, **WIDE, v_head_dim=64)[0]
    config = config or {**settings.to_dict(), "fmt": "e4m3"}
    packed = edited(source, folder / "packed", {"quantization_config": config}, pack)
    return packed, edited(source, folder / "twin", tensors=lambda tensors: tensors.update(values))


def compressed(preset, saved, folder, ignore=(), chosen=is_expert, **weight_options):
    """By compressed-tensors, over one Linear for each expert's matrix, as llm-compressor arranges them."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    source = saved("deepseek_v3", **WIDE)[0]
    tree = torch.nn.Module()
    for name, weight in load_file(source / "model.safetensors").items():
        if chosen(name):
            parent = tree
            *path, leaf, _ = name.split(".")
            for part in path:
                parent = parent._modules.setdefault(part, torch.nn.Module())
            parent.add_module(leaf, torch.nn.Linear(*weight.T.shape, bias=False))
            getattr(parent, leaf).weight.data = weight.float()
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=weight_options)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(tree, config)

    values = {}
    for number, (name, module) in enumerate(tree.named_modules()):
        if not hasattr(module, "weight_scale"):
            continue
        weight = module.weight.data
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        largest = blocks.abs().amax((1, 3))
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            # Neighbouring matrices, such as the gate and the up projection, differ tenfold.
            global_scale = generate_gparam(-largest.max(), largest.max()) / (10 if number % 2 else 1)
            module.weight_global_scale.data = global_scale
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
        module.weight_scale.data = scale = scale.view_as(module.weight_scale)
        module.weight_zero_point.data = zero = zero.view_as(scale)
        for suffix in ("input_scale", "input_global_scale"):
            if hasattr(module, suffix):
                getattr(module, suffix).data.fill_((24 + number) / 448)
        values[f"{name}.weight"] = quantization.fake_quantize(
            weight, scale, zero, arguments, global_scale=global_scale
        )
    compressor = library.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)

    def pack(tensors):
        for name in values:
            del tensors[name]
        tensors.update({name: tensor for name, tensor in tree.state_dict().items() if name not in tensors})

    packed = edited(source, folder / "packed", tensors=pack)
    compressor.update_config(packed)
    return packed, edited(source, folder / "twin", tensors=lambda tensors: tensors.update(values))


def committed(name, *_):
    return FIXTURES / name, FIXTURES / name / "dequantized"


_p = functools.partial
# name: (the experts' format, a function from `saved` and a new folder to the checkpoint and its twin)
CHECKPOINTS = {
    "openai-mxfp4": ("mxfp4", openai_mxfp4),
    "deepseek-v3-fp8": ("fp8", _p(deepseek_fp8, "deepseek_v3")),
    "deepseek-v32-fp8-e8m0": ("fp8", _p(deepseek_fp8, "deepseek_v32", scale_fmt="ue8m0")),
    "glm-5-fp8": ("fp8", _p(deepseek_fp8, "glm_moe_dsa")),
    "compressed-fp8-tensor": ("fp8", _p(compressed, "FP8")),
    "compressed-fp8-channel": ("fp8", _p(compressed, "FP8_DYNAMIC")),
    "compressed-fp8-block": ("fp8", _p(compressed, "FP8_BLOCK")),
    "compressed-int4": ("int4", _p(compressed, "W4A16")),
    # As Kimi-K2-Thinking is stored.
    "compressed-int4-dense-shared": ("int4", _p(compressed, "W4A16", ignore=["re:.*shared"], group_size=32)),
    "compressed-int4-channel": ("int4", _p(compressed, "W4A16", strategy="channel", group_size=None)),
    "compressed-int4-zeros": ("int4", _p(compressed, "W4A16_ASYM")),
    "compressed-int4-zeros-everywhere": (
        "int4",
        _p(compressed, "W4A16_ASYM", chosen=is_matrix, group_size=32),
    ),
    "compressed-int4-but-one": ("dense", _p(compressed, "W4A16", ignore=[r"re:.*experts\.3\."])),
    "compressed-int8": ("dense", _p(compressed, "W8A8")),
    "compressed-int8-packed-zeros": ("dense", _p(compressed, "W8A16", symmetric=False)),
    "compressed-mxfp8": ("fp8", _p(compressed, "MXFP8")),
    "minimax-mxfp8": (
        "fp8",
        _p(deepseek_fp8, "deepseek_v3", config=MINIMAX_MXFP8, weight_block_size=(1, 32), scale_fmt="ue8m0"),
    ),
    "compressed-nvfp4": ("nvfp4", _p(compressed, "NVFP4")),
    "compressed-mxfp4": ("mxfp4", _p(compressed, "MXFP4A16")),
    **{
        name: (format, _p(committed, name))
        for name, format in {
            "quark-gpt-oss-a-bf16": "mxfp4",
            "quark-gpt-oss-a-fp8": "mxfp4",
            "quark-deepseek-mxfp4": "mxfp4",
            "quark-mxfp4-fp8-attention": "mxfp4",
            "quark-deepseek-fp8": "fp8",
            "modelopt-deepseek-nvfp4": "nvfp4",
            "modelopt-deepseek-fp8": "fp8",
            "quark-qwen-nvfp4": "nvfp4",
            "quark-qwen-uint4": "int4",
            "quark-qwen-int4-channel": "int4",
            "modelopt-deepseek-mixed": "nvfp4",
            "modelopt-gpt-oss-nvfp4": "nvfp4",
            "modelopt-gpt-oss-mxfp8": "dense",
            "modelopt-qwen-mxfp8": "fp8",
            "modelopt-qwen-int4": "int4",
            "gptq-symmetric-router": "int4",
            "gptq-v1": "int4",
            "gptq-v2": "int4",
            "gptq-auto-round": "int4",
            "awq": "int4",
        }.items()
    },
}
