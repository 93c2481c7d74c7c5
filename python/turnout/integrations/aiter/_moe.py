"""`fused_moe`."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

import turnout
from turnout import Experts
from turnout.integrations.aiter import _layouts
from turnout.integrations.aiter._enums import ActivationType, GateMode, QuantType, member, refuse
from turnout.integrations.aiter._experts import Activation, Place, check_in_storage, experts_at
from turnout.integrations.aiter._fp8 import FP8_DTYPES
from turnout.integrations.aiter._sorting import local_ids

_Precision = Literal["native", "fp8"]

_ACTIVATIONS = {
    ActivationType.Silu: "silu",
    ActivationType.Gelu: "gelu",
    ActivationType.Swiglu: "swiglu_oai",
    ActivationType.Situv2: "situ",
    ActivationType.GeluTanh: "gelu_tanh",
    ActivationType.Relu2: "relu2",
}
_BORROWED = ("w1", "w2", "w1_scale", "w2_scale", "a1_scale", "a2_scale", "bias1", "bias2")
_PRECISIONS: dict[torch.dtype, _Precision] = {
    torch.bfloat16: "native",
    torch.float16: "native",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e4m3fnuz: "fp8",
}
QUANT_TYPES = tuple(each for each in QuantType if each <= QuantType.per_128x128)


def _activation(
    given: ActivationType, swiglu_limit: float | None, beta: float | None, linear_beta: float | None
) -> Activation:
    kind = member("activation", given, tuple(_ACTIVATIONS))
    if swiglu_limit is not None and not swiglu_limit >= 0:
        raise ValueError(f"fused_moe: swiglu_limit is {swiglu_limit}; expected None, or at least 0.")
    # Engines send 0 for the default, which for Swiglu alone is a clamp.
    is_default = not swiglu_limit or (swiglu_limit == math.inf and kind != ActivationType.Swiglu)
    for name, value in (("beta", beta), ("linear_beta", linear_beta)):
        if value is not None and kind != ActivationType.Situv2:
            raise ValueError(f"fused_moe: {name} is {value!r}; expected None with {kind.name}.")
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"fused_moe: {name} is {value!r}; expected a positive, finite number.")
    if kind != ActivationType.Situv2:
        return Activation(_ACTIVATIONS[kind], None if is_default else swiglu_limit)
    if not is_default:
        raise ValueError(f"fused_moe: swiglu_limit is {swiglu_limit}; expected None or 0 with Situv2.")
    return Activation(_ACTIVATIONS[kind], linear_beta, beta)


def _precision(quant_type: QuantType, first: torch.dtype | None, second: torch.dtype | None) -> _Precision:
    """Of both GEMMs' inputs. With per_1x32 AITER picks it by the batch size; Turnout never lowers it so."""
    if first is None:
        precision: _Precision = "native" if quant_type in (QuantType.No, QuantType.per_1x32) else "fp8"
    elif first in _PRECISIONS:
        precision = _PRECISIONS[first]
    else:
        raise TypeError(f"fused_moe: quant_dtype_a is {first}; expected one of {list(_PRECISIONS)}.")
    if second is not None and _PRECISIONS.get(second) != precision:
        raise TypeError(
            f"fused_moe: quant_dtype_a2 is {second}; expected None, or the first GEMM's precision."
        )
    return precision


def _dequantized(x: Tensor, scales: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """Rows that a dispatcher has quantised, with a scale for all, for each, or for each run of channels."""
    if scales is None or dtype is None:
        raise ValueError("fused_moe: hidden_states is FP8; expected a1_scale and dtype with it.")
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = scales.view(torch.float8_e8m0fnu).float()
    if scales.dtype != torch.float32:
        raise TypeError(f"fused_moe: a1_scale is {scales.dtype}; expected torch.float32 or E8M0.")
    if len(x) == 0:
        return x.to(dtype)
    rows = 1 if scales.numel() == 1 else len(x)
    if scales.numel() < rows or scales.numel() % rows or x.shape[1] % (scales.numel() // rows):
        raise ValueError(
            f"fused_moe: a1_scale has shape {list(scales.shape)}; expected one scale, or one for each run of "
            f"channels in hidden_states, {list(x.shape)}."
        )
    scales = scales.reshape(rows, -1, 1)
    return (x.float().reshape(len(x), scales.shape[1], -1) * scales).flatten(1).to(dtype)


def _zero_padding(x: Tensor, hidden_pad: int) -> Tensor:
    """Zero weights do not cancel NaN, and large values there would coarsen an FP8 row's scale."""
    if not 0 <= hidden_pad < x.shape[-1]:
        raise ValueError(f"fused_moe: hidden_pad is {hidden_pad}; expected 0 to {x.shape[-1] - 1}.")
    return pad(x[..., :-hidden_pad], (0, hidden_pad)) if hidden_pad else x


def _check_static_scales(a1_scale: Tensor | None, a2_scale: Tensor | None, quant_type: QuantType) -> None:
    if a1_scale is None and a2_scale is None:
        return
    if quant_type != QuantType.per_Tensor:
        raise ValueError(f"fused_moe: a1_scale or a2_scale is given; expected None with {quant_type.name}.")
    if a1_scale is None or a2_scale is None:
        raise ValueError("fused_moe: one of a1_scale and a2_scale is None; expected both or neither.")


def _unpadded(scales: Tensor | None, weight: Tensor) -> Tensor | None:
    """Engines fill rows of E8M0 scales to whole tiles of AITER's."""
    columns = weight.shape[-1] // (32 if weight.dtype in FP8_DTYPES else 16)
    missing = -columns % _layouts.TILE_COLUMNS
    if scales is None or not missing or scales.numel() != weight.shape[:-1].numel() * (columns + missing):
        return scales
    return scales.reshape(-1, columns + missing)[:, :columns]


def _experts(
    borrowed: tuple[Tensor | None, ...],
    quant_type: QuantType,
    activation: Activation,
    precision: _Precision,
    prefix: str = "",
) -> tuple[Experts, list[Tensor | None]]:
    """`borrowed` is in the order of `_BORROWED`. The experts lie in the second result: hold it."""
    named = {f"{prefix}{name}": each for name, each in zip(_BORROWED, borrowed, strict=True)}
    for name, tensor in named.items():
        if tensor is not None:
            check_in_storage(name, tensor)
    w1, w2, w1_scale, w2_scale, *others = borrowed
    assert w1 is not None
    assert w2 is not None
    w1_scale = _layouts.plain_scales(f"{prefix}w1_scale", w1_scale, len(w1))
    w2_scale = _layouts.plain_scales(f"{prefix}w2_scale", w2_scale, len(w2))
    if quant_type == QuantType.per_1x32:
        w1_scale, w2_scale = _unpadded(w1_scale, w1), _unpadded(w2_scale, w2)
    # A copy made inside the cache would go stale.
    held: list[Tensor | None] = [each if each.stride(-1) == 1 else each.contiguous() for each in (w1, w2)]
    held += [None if each is None else each.contiguous() for each in (w1_scale, w2_scale, *others)]
    places = (None if each is None else Place.of(each) for each in held)
    experts = experts_at(*places, quant_type, activation, precision, prefix)
    _layouts.check_plain(f"{prefix}w1", w1, "weight", experts.count)
    _layouts.check_plain(f"{prefix}w2", w2, "weight", experts.count)
    if (bias1 := named[f"{prefix}bias1"]) is not None:
        _layouts.check_plain("bias1", bias1, "bias", experts.count)
    return experts, held


def _check_shared(shared: tuple[Tensor | None, ...], shared_expert_id: int, routed: Experts) -> None:
    for name, tensor in zip(_BORROWED, shared, strict=False):
        if tensor is None:
            raise ValueError(f"fused_moe: shared_{name} is None; expected all four shared tensors, or none.")
        if name in ("w1", "w2") and tensor.shape[:1] != (1,):
            raise ValueError(f"fused_moe: shared_{name} has shape {list(tensor.shape)}; expected one expert.")
    if not 0 <= shared_expert_id < routed.count:
        raise ValueError(
            f"fused_moe: shared_expert_id is {shared_expert_id}; expected 0 to {routed.count - 1}."
        )


def _check_output(output: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    if output.dtype != dtype:
        raise TypeError(f"fused_moe: output is {output.dtype}; expected {dtype}.")
    if (output.shape, output.device) != (x.shape, x.device):
        raise ValueError(
            f"fused_moe: output has shape {list(output.shape)} on {output.device}; "
            f"expected {list(x.shape)} on {x.device}."
        )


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
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str | None = GateMode.SEPARATED.value,
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
    output: Tensor | None = None,
    quant_type_a: QuantType | None = None,
    quant_dtype_a: torch.dtype | None = None,
    quant_dtype_a2: torch.dtype | None = None,
    clamp_shared: bool = True,
    herd_topk: int = 0,
    herd_routed_scaling_factor: float = 1.0,
    deterministic: bool = False,
    w1_global_scale: Tensor | None = None,
    w2_global_scale: Tensor | None = None,
) -> Tensor:
    """The routed experts' weighted sum, [tokens, hidden]. `w1` holds the gate rows, then the up rows.

    The last `hidden_pad` channels of `hidden_states` count as zero. Padded weights are read, so they must be
    zero; `intermediate_pad` then changes nothing. `block_size_M`, `moe_sorting_dispatch_policy` and `splitk`
    only tune AITER. The two gate modes differ only in how it shuffles `w1`, so here they mean the same.
    """
    shared = shared_w1, shared_w2, shared_w1_scale, shared_w2_scale
    has_shared = shared_expert_id != -1 or any(each is not None for each in shared)
    refuse(
        "fused_moe",
        stage2_scatter=stage2_scatter is not None,
        quant_type_a=quant_type_a is not None,
        herd_topk=herd_topk != 0,
        herd_routed_scaling_factor=herd_routed_scaling_factor != 1,
        w1_global_scale=w1_global_scale is not None,
        w2_global_scale=w2_global_scale is not None,
    )
    member("gate_mode", gate_mode or GateMode.SEPARATED, (GateMode.SEPARATED, GateMode.INTERLEAVE))
    quant_type = member("quant_type", quant_type, QUANT_TYPES)
    act = _activation(activation, swiglu_limit, beta, linear_beta)
    precision = _precision(quant_type, quant_dtype_a, quant_dtype_a2)
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise TypeError(f"fused_moe: dtype is {dtype}; expected torch.bfloat16 or torch.float16.")
    x = hidden_states
    if x.dtype not in _PRECISIONS:
        raise TypeError(f"fused_moe: hidden_states is {x.dtype}; expected one of {list(_PRECISIONS)}.")
    if x.dtype in FP8_DTYPES:
        if a2_scale is not None and w1.dtype != x.dtype:
            raise TypeError(
                f"fused_moe: hidden_states is {x.dtype}; expected w1's dtype, {w1.dtype}, with static scales."
            )
        x = _dequantized(x, a1_scale, dtype)
        a1_scale = None if a2_scale is None else a1_scale
    _check_static_scales(a1_scale, a2_scale, quant_type)
    x, dtype = _zero_padding(x, hidden_pad), dtype or x.dtype
    if output is not None:
        _check_output(output, x, dtype)

    borrowed = w1, w2, w1_scale, w2_scale, a1_scale, a2_scale, bias1, bias2
    experts, _held = _experts(borrowed, quant_type, act, precision)
    ids = local_ids(topk_ids, expert_mask, num_local_tokens)

    def run(experts: Experts, ids: Tensor, out: Tensor | None = None) -> Tensor:
        return turnout.moe(
            x, experts, ids, topk_weight, out=out, gate_input=doweight_stage1, batch_invariant=deterministic
        )

    if has_shared:
        _check_shared(shared, shared_expert_id, experts)
        member("with shared_w1, quant_type", quant_type, (QuantType.per_1x32,))
        for name, tensor in (("expert_mask", expert_mask), ("bias1", bias1), ("bias2", bias2)):
            if tensor is not None:
                raise ValueError(f"fused_moe: {name} is given; expected None with shared_w1.")
        act = act if clamp_shared else _activation(activation, math.inf, beta, linear_beta)
        one, _also_held = _experts((*shared, None, None, None, None), quant_type, act, precision, "shared_")
        is_shared = ids == shared_expert_id
        result = run(experts, ids.masked_fill(is_shared, -1)).add_(run(one, is_shared.int() - 1))
    elif not clamp_shared:
        raise ValueError("fused_moe: clamp_shared is False; expected True without shared_w1.")
    else:
        result = run(experts, ids, output if dtype == x.dtype else None)
    if output is None:
        return result.to(dtype)
    return output if result is output else output.copy_(result)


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
