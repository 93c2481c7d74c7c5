"""`fused_moe`."""

import math

import torch
from torch import Tensor

import turnout
from turnout.integrations.aiter import _layouts
from turnout.integrations.aiter._enums import ActivationType, GateMode, QuantType, member, refuse
from turnout.integrations.aiter._experts import Place, check_in_storage, experts_at
from turnout.integrations.aiter._sorting import local_ids

_ACTIVATIONS = {ActivationType.Silu: "silu", ActivationType.Gelu: "gelu", ActivationType.Swiglu: "swiglu_oai"}
_BORROWED = ("w1", "w2", "w1_scale", "w2_scale", "a1_scale", "a2_scale", "bias1", "bias2")
_QUANT_TYPES = tuple(each for each in QuantType if each <= QuantType.per_128x128)


def _dequantized(x: Tensor, scales: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """Rows that a dispatcher has quantised, with a scale for all, for each, or for each run of channels."""
    if scales is None or dtype is None:
        raise ValueError("fused_moe: hidden_states is FP8; expected a1_scale and dtype with it.")
    if scales.dtype != torch.float32:
        raise TypeError(f"fused_moe: a1_scale is {scales.dtype}; expected torch.float32.")
    if len(x) == 0:
        return x.to(dtype)
    scales = scales.reshape(1 if scales.numel() == 1 else len(x), -1, 1)
    return (x.float().reshape(len(x), scales.shape[1], -1) * scales).flatten(1).to(dtype)


def _check_static_scales(a1_scale: Tensor | None, a2_scale: Tensor | None, quant_type: QuantType) -> None:
    if a1_scale is None and a2_scale is None:
        return
    if quant_type != QuantType.per_Tensor:
        raise ValueError(f"fused_moe: a1_scale or a2_scale is given; expected None with {quant_type.name}.")
    if a1_scale is None or a2_scale is None:
        raise ValueError("fused_moe: one of a1_scale and a2_scale is None; expected both or neither.")


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = 0.0,
    gate_mode: str | None = GateMode.SEPARATED.value,
) -> Tensor:
    """The routed experts' weighted sum, [tokens, hidden]. `w1` holds the gate rows, then the up rows.

    `block_size_M`, `moe_sorting_dispatch_policy`, `splitk` and the two pads cannot change the result, and are
    ignored. The two gate modes differ only in how AITER shuffles `w1`, so here they mean the same.
    """
    borrowed = w1, w2, w1_scale, w2_scale, a1_scale, a2_scale, bias1, bias2
    for name, tensor in zip(_BORROWED, borrowed, strict=True):
        if tensor is not None:
            check_in_storage(name, tensor)
    w1_scale = _layouts.plain_scales("w1_scale", w1_scale, len(w1))
    w2_scale = _layouts.plain_scales("w2_scale", w2_scale, len(w2))
    member("gate_mode", gate_mode or GateMode.SEPARATED, (GateMode.SEPARATED, GateMode.INTERLEAVE))
    quant_type = member("quant_type", quant_type, _QUANT_TYPES)
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise TypeError(f"fused_moe: dtype is {dtype}; expected torch.bfloat16 or torch.float16.")
    if hidden_states.dtype == torch.float8_e4m3fn:
        hidden_states = _dequantized(hidden_states, a1_scale, dtype)
        a1_scale = None if a2_scale is None else a1_scale
    _check_static_scales(a1_scale, a2_scale, quant_type)

    # A copy made here lives until the launch; one made inside the cache would go stale.
    tensors: list[Tensor | None] = [each if each.stride(-1) == 1 else each.contiguous() for each in (w1, w2)]
    tensors += [
        None if each is None else each.contiguous()
        for each in (w1_scale, w2_scale, a1_scale, a2_scale, bias1, bias2)
    ]
    experts = experts_at(
        *(None if each is None else Place.of(each) for each in tensors),
        quant_type,
        _ACTIVATIONS[member("activation", activation, tuple(_ACTIVATIONS))],
        None if swiglu_limit in (None, 0, math.inf) else swiglu_limit,
    )
    _layouts.check_plain("w1", w1, "weight", experts.count)
    _layouts.check_plain("w2", w2, "weight", experts.count)
    if bias1 is not None:
        _layouts.check_plain("bias1", bias1, "bias", experts.count)
    refuse("fused_moe", swiglu_limit=experts.gate_layout == "none" and experts.limit is not None)
    ids = local_ids(topk_ids, expert_mask, num_local_tokens)
    out = turnout.moe(hidden_states, experts, ids, topk_weight, gate_input=doweight_stage1)
    return out if dtype is None else out.to(dtype)


def asm_moe_tkw1(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    a16: bool = False,
    per_tensor_quant_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
) -> Tensor:
    """`fused_moe` over FP8 weights with a scale for each row, the routing weight applied to the input."""
    refuse(
        "asm_moe_tkw1",
        fc1_smooth_scale=fc1_smooth_scale is not None,
        fc2_smooth_scale=fc2_smooth_scale is not None,
        a16=a16,
        per_tensor_quant_scale=per_tensor_quant_scale is not None,
    )
    routed = hidden_states, w1, w2, topk_weight, topk_ids, expert_mask
    return fused_moe(*routed, activation, QuantType.per_Token, True, fc1_scale, fc2_scale)
