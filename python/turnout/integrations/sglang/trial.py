"""Tries the plugin on a release that it was not tested on: a small layer of SGLang's, against float64."""

import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

import turnout
from turnout import _reference
from turnout.integrations.sglang import release
from turnout.integrations.sglang.moe import TurnoutMethod

_TOLERANCE = 1e-2
_has_begun = False


def run_if_untested() -> bool:
    """Whether it ran. Call this while SGLang builds a model, since only then is the process a rank."""
    global _has_begun
    if _has_begun or release.is_tested():
        return False
    # The trial's own layer comes back here.
    _has_begun = True
    try:
        with release.refusing_what_moved("a small MoE layer"), torch.no_grad():
            if (error := _reference.row_error(*_this_ranks_part())) > _TOLERANCE:
                raise ValueError(
                    f"its output is {error:.2g} from the reference; expected at most {_TOLERANCE}"
                )
    except RuntimeError:
        _has_begun = False
        raise
    return True


def _this_ranks_part() -> tuple[Tensor, Tensor]:
    """What SGLang's layer gives, and what it should."""
    ranks, generator = get_parallel(), torch.Generator().manual_seed(0)
    local, top_k, size, tokens = 4, 2, 128, 64
    count, channels = local * ranks.moe_ep_size, size * ranks.moe_tp_size

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())

    layer = FusedMoE(count, size, channels, 0, top_k, params_dtype=torch.bfloat16, uses_expert_location=False)
    if not isinstance(layer.quant_method, TurnoutMethod):
        raise ValueError(f"its method is {type(layer.quant_method).__name__}; expected Turnout's")
    # A draft's router ignores the served model's placement of experts.
    router = TopK(top_k, layer_id=0, is_draft=True, shared_experts=SharedExpertsConfig())
    router.bind_runner_backend(layer.runner_backend)
    gate, up, down = (normal(3, count, channels, size) * size**-0.5).bfloat16()
    for expert in range(count):
        for shard, name, stack in (("w1", "w13", gate), ("w3", "w13", up), ("w2", "w2", down.mT)):
            parameter = getattr(layer, f"{name}_weight")
            parameter.weight_loader(parameter, stack[expert], f"{name}_weight", shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    x, logits = normal(tokens, size).bfloat16(), normal(tokens, count)
    actual = layer(x.clone(), router(x, logits))

    first = ranks.moe_ep_rank * local
    gate, up, down = (
        each[first : first + local].split(size, 1)[ranks.moe_tp_rank] for each in (gate, up, down)
    )
    experts = turnout.Experts(
        turnout.Weight.dense(torch.cat((gate, up), 1)), turnout.Weight.dense(down.mT.contiguous())
    )
    best, ids = logits.topk(top_k)
    with torch.device("cpu"):
        return actual, _reference.moe(x, experts, ids - first, best.softmax(1))
