"""Chooses each attention layer's back end: one of Turnout's, or vLLM's own. Importing this installs that."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from turnout.integrations.vllm import policy, private, release, trial
from turnout.integrations.vllm.attention import unsupported_argument
from turnout.integrations.vllm.policy import logger

# Each module is imported only for a model that needs it.
_BACKENDS = {
    "TURNOUT_PAGED": "attention.PagedBackend",
    "TURNOUT_SPLIT_PAGED": "attention.SplitPagedBackend",
    "TURNOUT_MLA": "mla.MlaBackend",
    "TURNOUT_SPARSE_MLA": "sparse_mla.SparseMlaBackend",
}
# Hopper's kernels pad other sizes to these, or leave them to the portable kernel.
_PAGED_HEAD_SIZES = (64, 128, 256)
_MLA_HEAD_SIZES = (256 + 64, 512, 512 + 64)
# The models of this package bring kernels of their own, which read vLLM's caches and batches.
_SPECIALISED_MODELS = "vllm.models."
_KNOWN_MODELS = ("common", "deepseek_v32", "minicpm5_moe", "nemotron_h", "qwen3_5")
_DEEPSEEK_V4 = "DeepseekV4ForCausalLM"


def _specialised_model() -> str | None:
    config = get_current_vllm_config()
    speculation = config.speculative_config
    for model in (config.model_config, speculation and speculation.draft_model_config):
        for base in get_model_cls(model).__mro__ if model is not None else ():
            module = base.__module__
            if module.startswith(_SPECIALISED_MODELS) and module.split(".")[2] not in _KNOWN_MODELS:
                return str(base.__name__)
    return None


def _cache_is_shared(needs: Any) -> bool:
    """A connector, a draft model or a model's own kernel may read the cache as vLLM lays it out."""
    speculation = get_current_vllm_config().speculative_config
    return bool(needs.use_kv_connector or speculation or _specialised_model())


def _candidate(needs: Any) -> AttentionBackendEnum:
    if needs.use_mla:
        return AttentionBackendEnum["TURNOUT_SPARSE_MLA" if needs.use_sparse else "TURNOUT_MLA"]
    return AttentionBackendEnum["TURNOUT_PAGED" if _cache_is_shared(needs) else "TURNOUT_SPLIT_PAGED"]


def _obstacle(candidate: AttentionBackendEnum, needs: Any, arguments: dict[str, Any] | None) -> str | None:
    """Why Turnout cannot run the layer."""
    if needs.use_mla and not release.is_tested():
        return f"Turnout's MLA was not tested on vLLM {release.installed()}"
    capability = current_platform.get_device_capability()
    reasons = candidate.get_class().validate_configuration(device_capability=capability, **needs._asdict())
    return policy.device_obstacle() or ", ".join(reasons) or unsupported_argument(arguments or {})


def _objection(needs: Any, arguments: dict[str, Any] | None) -> str | None:
    """Why vLLM should keep a layer that the user did not force onto Turnout."""
    if not needs.use_mla and arguments is None:
        return "the layer adapts its back end to another kind of attention"
    if name := _specialised_model():
        return f"{name} has attention kernels of its own"
    if current_platform.is_cuda():
        if needs.head_size not in (_MLA_HEAD_SIZES if needs.use_mla else _PAGED_HEAD_SIZES):
            return f"Turnout is not tuned for a head size of {needs.head_size}"
        if needs.kv_cache_dtype == "fp8_ds_mla" and needs.dtype != torch.bfloat16:
            return f"Turnout is not tuned for fp8_ds_mla with {needs.dtype}"
        # With 8 heads on an H100, Turnout has 0.84 times FlashAttention-3's speed in prefill.
        if needs.use_sparse and not str(needs.kv_cache_dtype).startswith("fp8"):
            return "vLLM's sparse MLA is the faster over a 16-bit cache"
    return policy.device_objection()


def _choose(asked: Any, needs: Any, arguments: dict[str, Any] | None, select: Callable[[Any], type]) -> type:
    """`needs` is vLLM's `AttentionSelectorConfig`. For the others, see `private.choose_attention_first`."""
    if asked not in (None, AttentionBackendEnum.CUSTOM):
        return select(asked)
    trial.run_if_untested()
    if asked is None and (reason := _objection(needs, arguments)):
        return _leave_to_vllm(reason, select)
    candidate = _candidate(needs)
    with release.refusing_what_moved("checking an attention layer"):
        reason = _obstacle(candidate, needs, arguments)
    if reason is None:
        chosen = select(candidate)
        if chosen is candidate.get_class():  # vLLM's CPU platform takes only its own.
            logger.info_once("Turnout runs the %s.", "MLA" if needs.use_mla else "paged attention")
        return chosen
    if asked is None:
        return _leave_to_vllm(reason, select)
    raise ValueError(
        f"--attention-backend is CUSTOM, but Turnout cannot run this attention: {reason}. "
        "Leave that flag out, and vLLM keeps such layers."
    )


def _leave_to_vllm(reason: str, select: Callable[[Any], type]) -> type:
    logger.warning_once("An attention layer stays on vLLM's kernels, not Turnout's: %s.", reason)
    return select(None)


for _name, _path in _BACKENDS.items():
    register_backend(_name, f"{__package__}.{_path}")
register_backend(AttentionBackendEnum.CUSTOM, AttentionBackendEnum["TURNOUT_PAGED"].get_path())
private.choose_attention_first(_choose)
# This model's layers ask for no back end. Naming its class by way of our module defers that import.
if current_platform.is_cuda() and release.is_tested():
    ModelRegistry.register_model(_DEEPSEEK_V4, f"{__package__}.deepseek_v4:{_DEEPSEEK_V4}")
