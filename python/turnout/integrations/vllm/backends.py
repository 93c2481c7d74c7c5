"""vLLM has one name for an outside attention back end, and Turnout has three back ends to put behind it."""

from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend

from turnout.integrations.vllm.attention import PagedBackend
from turnout.integrations.vllm.mla import MlaBackend, SparseMlaBackend


def __getattr__(name: str) -> type[AttentionBackend]:
    """`ForCurrentModel` is the back end for the model that vLLM is building as it looks the name up."""
    if name != "ForCurrentModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    model = get_current_vllm_config().model_config
    if not model.use_mla:
        return PagedBackend
    return SparseMlaBackend if hasattr(model.hf_text_config, "index_topk") else MlaBackend
