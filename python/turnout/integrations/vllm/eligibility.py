"""Why a MoE layer whose format Turnout has may still stay on vLLM's kernels. Each check raises its reason."""

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4DynamicToken
from vllm.platforms import current_platform

from turnout.integrations._moe.parameters import Layout
from turnout.integrations._moe.schemes import GLOBAL_DIVISOR, Scheme, UnsupportedError
from turnout.integrations.vllm import policy

# Other subclasses of `RoutedExperts` load or run their weights in ways of their own.
_KNOWN_LAYERS = ("TurnoutRoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
# There a whole model is 1.01 to 1.09 times as fast as stock. On an H200, 32 tokens' experts have 0.84 times.
_TIMED_DEEPSEEK_V4 = "mxfp4", "NVIDIA H100 80GB HBM3"


def _architecture() -> str:
    model = get_current_vllm_config().model_config
    return "" if model is None else str(model.architecture)


def _user_quantises_activations() -> bool:
    """Through --quantization-config, for all experts or for targets that may include these."""
    model = get_current_vllm_config().model_config
    if model is None or not isinstance(asked := model.quantization_config, QuantizationConfigArgs):
        return False
    specs = asked.moe, *(asked.targets or {}).values()
    return any(isinstance(spec, QuantSpec) and spec.activation is not None for spec in specs)


def check_deployment(layer: RoutedExperts) -> None:
    config, engine = layer.moe_config, get_current_vllm_config()
    if reason := policy.device_obstacle() or (None if policy.is_forced() else policy.device_objection()):
        raise UnsupportedError(reason.rstrip("."))
    if type(layer).__name__ not in _KNOWN_LAYERS:
        raise UnsupportedError(f"its class is {type(layer).__name__}")
    if _architecture() == "ErgoForCausalLM":
        raise UnsupportedError("the model normalises each expert's output inside vLLM's kernels")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise UnsupportedError("its shared experts are fused with the routed ones")
    if config.moe_backend != "auto":
        raise UnsupportedError(f"--moe-backend is {config.moe_backend}")
    if engine.kernel_config.monokernel:
        raise UnsupportedError("--monokernel reads the weights as vLLM lays them out")
    if (
        isinstance(extras := engine.additional_config, dict)
        and extras.get("decode_backend") == "latency_specialized"
    ):
        raise UnsupportedError("the specialised decode back end reads the weights as vLLM lays them out")
    if engine.load_config.load_format == "ipc_cache":
        raise UnsupportedError("--load-format ipc_cache brings weights as vLLM lays them out")
    if _user_quantises_activations():
        raise UnsupportedError("--quantization-config names a format for activations")
    if config.in_dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedError(f"its activations are {config.in_dtype}")
    if config.is_lora_enabled:
        raise UnsupportedError("LoRA is enabled")


def check_scheme(config: FusedMoEConfig, scheme: Scheme) -> None:
    # MiniMax-M3 always declares this, though it holds only for NVFP4 experts.
    is_moot = scheme.is_mxfp8 and config.qat_activation_key == kNvfp4DynamicToken
    if config.qat_activation_key is not None and not is_moot:
        raise UnsupportedError("it was trained with quantised activations")
    if envs.VLLM_STRICT_QUANT_SCHEME and scheme.format != "dense":
        raise UnsupportedError("VLLM_STRICT_QUANT_SCHEME asks for the checkpoint's own format of activations")
    # On a GPU, one class of config serves both.
    if "DeepseekV41" in _architecture():
        raise UnsupportedError("the model is DeepSeek-V4.1")
    is_v4_on_a_gpu = "DeepseekV4" in _architecture() and current_platform.is_cuda_alike()
    if (
        is_v4_on_a_gpu
        and not policy.is_forced()
        and (scheme.format, current_platform.get_device_name()) != _TIMED_DEEPSEEK_V4
    ):
        raise UnsupportedError("vLLM's kernels for DeepSeek-V4's experts may be the faster here")
    # Inkling's loader bypasses the layer's, which inverts the global scales.
    if "Inkling" in _architecture() and scheme.global_scale_name == GLOBAL_DIVISOR:
        raise UnsupportedError("Inkling's loader places these scales only for vLLM's kernels")
    # Llama 4's passes ModelOpt's gate and up scales as one, which only vLLM's own method takes apart.
    if "Llama4" in _architecture() and scheme.is_modelopt:
        raise UnsupportedError("Llama 4's loader places ModelOpt's scales only for vLLM's kernels")


def check_sizes(config: FusedMoEConfig, layout: Layout) -> None:
    only_tuned = current_platform.is_cuda() and not policy.is_forced()
    layout.check_sizes(config.num_experts, config.experts_per_token, only_tuned)
