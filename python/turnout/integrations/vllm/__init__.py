"""The vLLM plugin. vLLM calls `register` in each of its processes; it acts once VLLM_PLUGINS names it."""

from turnout.integrations._release import Release

release = Release("vLLM", (0, 36), "VLLM_PLUGINS")


def register() -> None:
    """Puts vLLM's MoE layers, its attention and the rest of a decode step on Turnout."""
    if not release.is_selected():
        return
    release.refuse_if_old()
    with release.refusing_what_moved("loading the plugin"):
        from turnout.integrations.vllm import backends, moe, step  # noqa: F401  (importing them installs them)
