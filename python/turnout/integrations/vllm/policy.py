"""What the plugin's parts share in choosing between Turnout's kernels and vLLM's."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from turnout import _devices

# vLLM shows only the loggers under its own.
logger = init_logger("vllm.turnout")

_HOPPER = 90
_SETTINGS: dict[str, tuple[Any, ...]] = {"input_precision": ("native", "fp8"), "fused_step": (True, False)}


def settings() -> dict[str, Any]:
    """What the user gave under "turnout" in --additional-config."""
    extras = get_current_vllm_config().additional_config
    # A program may give vLLM any object that has a hash.
    given = extras.get("turnout", {}) if isinstance(extras, dict) else {}
    if not isinstance(given, dict) or any(
        value not in _SETTINGS.get(key, ()) for key, value in given.items()
    ):
        raise ValueError(
            f'"turnout" in --additional-config is {given!r}; expected an object that may have '
            '"input_precision" ("native" or "fp8") and "fused_step" (true or false).'
        )
    return given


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
