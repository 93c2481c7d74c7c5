"""The vLLM plugin. vLLM calls `register` in each of its processes; it acts once VLLM_PLUGINS names it."""

import importlib.metadata
import os

# The plugin subclasses vLLM's internals, which move with every minor release.
SUPPORTED_RELEASE = "0.36"


def register() -> None:
    """Puts vLLM's MoE layers on Turnout, and makes `--attention-backend CUSTOM` mean Turnout's attention."""
    if "turnout" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    installed = importlib.metadata.version("vllm")
    if not installed.startswith(f"{SUPPORTED_RELEASE}."):
        raise RuntimeError(
            f"vLLM is {installed}; Turnout's plugin needs {SUPPORTED_RELEASE}. Install "
            f'"vllm=={SUPPORTED_RELEASE}.*", or take turnout out of VLLM_PLUGINS.'
        )

    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from turnout.integrations.vllm import moe  # noqa: F401  (importing it replaces the layers)

    register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.backends.ForCurrentModel")
