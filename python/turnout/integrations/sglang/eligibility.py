"""Why a MoE layer whose format Turnout has may still stay on SGLang's kernels. A check raises its reason."""

from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import is_draft_moe_model, is_moe_runner_backend_explicit
from sglang.srt.runtime_context import (
    get_exec,
    get_lora,
    get_model,
    get_parallel,
    get_platform,
    process_model_config,
)

from turnout import _devices
from turnout.integrations._moe.schemes import UnsupportedError

# Many other models read or rewrite their experts' parameters, as SGLang's own kernels have them.
ARCHITECTURES = (
    "DeepseekV2ForCausalLM",
    "DeepseekV32ForCausalLM",
    "DeepseekV3ForCausalLM",
    "Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM",
    "GlmMoeDsaForCausalLM",
    "GptOssForCausalLM",
    "GraniteMoeForCausalLM",
    "MiniMaxM2ForCausalLM",
    "MixtralForCausalLM",
    "OlmoeForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
)
# These pass a checkpoint's tensors to the model. The others bring weights that a kernel has laid out.
_LOAD_FORMATS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)
# What SGLang chooses by itself on Hopper. Under others, `FusedMoE` pads its sizes.
_USUAL_BACK_ENDS = ("auto", "marlin", "triton")


def check_device() -> None:
    if not get_platform().is_sm90:
        raise UnsupportedError("Turnout is tuned only for Hopper GPUs")
    if reason := _devices.gpu_obstacle(torch.cuda.current_device()):
        raise UnsupportedError(reason.rstrip("."))


def check_server() -> None:
    (architecture, *_), back_end = process_model_config().hf_config.architectures, get_moe_runner_backend()
    if architecture not in ARCHITECTURES:
        raise UnsupportedError(f"Turnout has not been tested in SGLang's {architecture}")
    if is_draft_moe_model():
        raise UnsupportedError("it belongs to a draft model")
    if back_end.value not in _USUAL_BACK_ENDS or is_moe_runner_backend_explicit(back_end):
        raise UnsupportedError(f"--moe-runner-backend is {back_end.value}")
    if not get_moe_a2a_backend().is_none():
        raise UnsupportedError(f"--moe-a2a-backend is {get_moe_a2a_backend().value}")
    if get_model().load_format not in _LOAD_FORMATS:
        raise UnsupportedError(f"--load-format is {get_model().load_format}")
    if get_lora().enable_lora or get_lora().lora_paths:
        raise UnsupportedError("LoRA is enabled")
    options = {
        "--dwdp-size": get_parallel().dwdp_size > 1,
        "--enable-nvidia-megakernel": get_exec().kernel.enable_nvidia_megakernel,
        "--enable-paged-experts": get_exec().moe.enable_paged_experts,
        "--kt-weight-path": get_exec().moe.kt_weight_path,
        "--weight-cache-mode": get_model().weight_cache_mode != "off",
    }
    for option, is_given in options.items():
        if is_given:
            raise UnsupportedError(f"{option} needs the weights as SGLang lays them out")


def check_layer(layer: torch.nn.Module, arguments: Any) -> None:
    """`arguments` are those of the layer's constructor."""
    if type(layer) is not FusedMoE:
        raise UnsupportedError(f"its class is {type(layer).__name__}")
    if arguments.quant_method is not None or arguments.use_presharded_weights:
        raise UnsupportedError("the model lays out its weights by itself")
    if arguments.no_combine:
        raise UnsupportedError("the model sums the experts' outputs by itself")
    if (dtype := arguments.params_dtype or torch.get_default_dtype()) not in (torch.bfloat16, torch.float16):
        raise UnsupportedError(f"its activations are {dtype}")
