"""What the plugin's parts share in choosing between Turnout's kernels and vLLM's."""

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from turnout import _devices

# vLLM shows only the loggers under its own.
logger = init_logger("vllm.turnout")

_HOPPER = 90


def is_forced() -> bool:
    """Whether the user asked for Turnout by name, and so gets it even where it may be the slower."""
    return get_current_vllm_config().attention_config.backend is AttentionBackendEnum.CUSTOM


def device_obstacle() -> str | None:
    """Why no kernel of Turnout's runs on this process's device."""
    if current_platform.is_cuda_alike():
        return _devices.gpu_obstacle(torch.cuda.current_device())
    return None if current_platform.is_cpu() else f"the device is {current_platform.device_type}"


def device_objection() -> str | None:
    """Why vLLM's kernels are likely to be the faster on this device."""
    if current_platform.is_cpu() or (
        current_platform.is_cuda() and current_platform.is_device_capability(_HOPPER)
    ):
        return None
    return "Turnout is tuned only for Hopper GPUs"
