"""The SGLang plugin. SGLang calls `register` in its processes; it acts once SGLANG_PLUGINS names it."""

from turnout.integrations._release import Release

release = Release("SGLang", (1, 0), "SGLANG_PLUGINS")


def register() -> None:
    """Puts SGLang's MoE layers on Turnout. SGLang logs an error from here, and goes on without the plugin."""
    if not release.is_selected():
        return
    release.refuse_if_old()
    with release.refusing_what_moved("loading the plugin"):
        from turnout.integrations.sglang import hooks  # noqa: F401  (importing them registers them)
