"""The vLLM plugin. vLLM calls `register` in each of its processes; it acts once VLLM_PLUGINS names it."""

import os

from turnout.integrations.vllm import release


def register() -> None:
    """Puts vLLM's MoE layers, its attention and the rest of a decode step on Turnout."""
    if "turnout" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    release.refuse_if_old()
    with release.refusing_what_moved("loading the plugin"):
        from turnout.integrations.vllm import backends, moe, step  # noqa: F401  (importing them installs them)
