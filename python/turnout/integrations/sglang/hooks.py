"""Where the plugin enters SGLang: a layer's constructor, and a router's choice of what it gives."""

import functools
import inspect
import logging
import types
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from turnout.integrations._moe.schemes import UnsupportedError
from turnout.integrations.sglang import eligibility, release, trial
from turnout.integrations.sglang.moe import TAKES_LOGITS, TurnoutMethod

# Read from the objects, since SGLang only logs a name that it cannot find.
_CONSTRUCTOR = f"{FusedMoE.__module__}.FusedMoE.__init__"
_BINDING = f"{TopK.__module__}.TopK.{TopK.bind_runner_backend.__name__}"
_SIGNATURE = inspect.signature(FusedMoE.__init__)


@functools.cache
def _say_once(level: int, message: str) -> None:
    logging.getLogger("turnout").log(level, message)


def _method_for(layer: FusedMoE, arguments: Any) -> TurnoutMethod | None:
    try:
        eligibility.check_device()
        eligibility.check_server()
        eligibility.check_layer(layer, arguments)
        return TurnoutMethod(layer, arguments)
    except UnsupportedError as reason:
        _say_once(logging.WARNING, f"A MoE layer stays on SGLang's kernels, not Turnout's: {reason}.")
        return None


def _construct(stock: Callable[..., None], layer: FusedMoE, *args: Any, **kwargs: Any) -> None:
    bound = _SIGNATURE.bind(layer, *args, **kwargs)
    bound.apply_defaults()
    with release.refusing_what_moved("building a MoE layer"):
        method = _method_for(layer, types.SimpleNamespace(**bound.arguments))
    if method is not None:
        if trial.run_if_untested():
            untested = f"Turnout was not tested on SGLang {release.installed()}"
            _say_once(logging.INFO, f"{untested}, but passed a trial against its reference.")
        _say_once(logging.INFO, f"Turnout runs the {method.layout.scheme.format} experts.")
        bound.arguments["quant_method"] = method
    stock(*bound.args, **bound.kwargs)


def _bind(router: TopK, runner_backend: Any, **_: Any) -> None:
    """A plain softmax router passes its logits on, so that routing and the experts take one launch."""
    config = router.topk_config
    is_plain = config.scoring_func == "softmax" and not (
        config.use_grouped_topk
        or config.correction_bias is not None
        or config.custom_routing_function is not None
        or config.apply_routed_scaling_factor_on_output
        or config.num_shared_topk_slots
    )
    if runner_backend is TAKES_LOGITS and config.output_format is None and is_plain:
        config.output_format = TopKOutputFormat.BYPASSED


plugin_hook(_CONSTRUCTOR, HookType.AROUND)(_construct)
plugin_hook(_BINDING, HookType.BEFORE)(_bind)
