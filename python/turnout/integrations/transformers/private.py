"""Every reach into a name that transformers or peft keeps private. Look here first when a release breaks."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import transformers


def attention_name(config: Any) -> str:
    """What `attn_implementation` or `set_attn_implementation` chose."""
    name: str = config._attn_implementation
    return name


def eager_attention(config: Any) -> Any:
    """Each family has its own, beside its config."""
    modeling = type(config).__module__.replace(".configuration_", ".modeling_")
    return sys.modules[modeling].eager_attention_forward


def decoded_floats(config: dict[str, Any]) -> Any:
    """A copy, with the infinities that transformers spells in its own way in JSON."""
    return transformers.PreTrainedConfig._decode_special_floats(config)


def is_recorder(hook: Callable[..., Any]) -> bool:
    """Whether a forward hook is one by which transformers serves its `output_*` options."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def ignore_unexpected_keys(model: Any, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}


class SdpaModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    """A base for a model that may be given `attn_implementation="sdpa"`."""

    _supports_sdpa = True

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        config._attn_implementation = "sdpa"
        super().__init__(config)


def forget_adapters(model: Any) -> None:
    vars(model).pop("_hf_peft_config_loaded", None)


def settled_adapter_config(tuner: Any, config: Any, model: Any) -> Any:
    """After the steps by which peft settles a config, and turns unfused experts' names into parameters."""
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    convert_peft_config_for_transformers(config, model, None)
    config = tuner._prepare_adapter_config(config, tuner.get_model_config(model))
    return _maybe_include_all_linear_layers(config, model)


def is_adapter_target(tuner: Any, config: Any, name: str) -> bool:
    return bool(tuner._check_target_module_exists(config, name))
