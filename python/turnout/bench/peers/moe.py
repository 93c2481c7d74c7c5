"""The GPU's MoE peers, on the same weights. vLLM ships most of them, and the kernels between their GEMMs."""

import dataclasses
import itertools
import json
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from turnout._weights.experts import Experts
from turnout._weights.weight import Weight
from turnout.bench.peers import block_fp8, vllm_triton
from turnout.bench.peers.comparison import Prepared, Variants, rotating
from turnout.bench.peers.transformers import is_gpt_oss, is_plain_swiglu
from turnout.bench.peers.vllm_layer import QUANTIZATION, VllmLayers
from turnout.bench.workload import Call, Layer

_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0
_TOP_K_THEN_SOFTMAX = {
    "score": "softmax",
    "normalize": True,
    "epsilon": 0,
    "groups": 1,
    "top_groups": 1,
    "scale": 1,
}
# The only experts, hidden and intermediate that it is built for.
_MONO_MOE_SIZES = 256, 2048, 512

Prepare = Callable[[list[Experts], int], Prepared]
"""From the copies and the top-k."""


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    modules: tuple[str, ...]
    applies: Callable[[Layer], bool]
    prepare: Prepare
    routes: bool = False
    by_default: bool = True
    """False for one that may compile for hours."""


def _is_mxfp4_gpt_oss(layer: Layer, inputs: str = "native") -> bool:
    experts = layer.experts
    formats = {experts.gate_up.format, experts.down.format}
    usual = experts.alpha in (None, _GPT_OSS_ALPHA) and experts.limit in (None, _GPT_OSS_LIMIT)
    return formats == {"mxfp4"} and experts._shape().inputs == inputs and is_gpt_oss(experts) and usual


def _is_mxfp4_swiglu(layer: Layer, inputs: str = "native") -> bool:
    """With or without DeepSeek-V4's limit."""
    experts = layer.experts
    formats = {experts.gate_up.format, experts.down.format}
    is_swiglu = (experts.activation, experts.gate_layout) == ("silu", "separated")
    has_biases = experts.gate_up_bias is not None or experts.down_bias is not None
    return formats == {"mxfp4"} and experts._shape().inputs == inputs and is_swiglu and not has_biases


def _is_mxfp4(layer: Layer, inputs: str = "native") -> bool:
    return _is_mxfp4_gpt_oss(layer, inputs) or _is_mxfp4_swiglu(layer, inputs)


def _is_block_fp8(layer: Layer) -> bool:
    experts, block = layer.experts, block_fp8.BLOCK
    blocks = {experts.gate_up.block, experts.down.block} == {(block, block)}
    whole = experts.hidden % block == experts.intermediate % block == 0
    return blocks and experts._shape().inputs == "fp8" and whole and is_plain_swiglu(experts)


def _has_fp8_inputs(layer: Layer) -> bool:
    return _is_mxfp4(layer, "fp8") or _is_block_fp8(layer)


def _is_dense(layer: Layer) -> bool:
    experts = layer.experts
    dtypes = {experts.gate_up.values.dtype, experts.down.values.dtype}
    return dtypes == {torch.bfloat16} and experts.input_precision == "native" and is_plain_swiglu(experts)


def _routes_by_softmax(layer: Layer) -> bool:
    routing = {name: value for name, value in layer.routing.items() if value is not None}
    return routing.items() <= _TOP_K_THEN_SOFTMAX.items()


def _triton_kernels_applies(layer: Layer) -> bool:
    return _is_mxfp4_gpt_oss(layer) and _routes_by_softmax(layer)


def _mono_moe_applies(layer: Layer) -> bool:
    sizes = layer.experts.count, layer.experts.hidden, layer.experts.intermediate
    return sizes == _MONO_MOE_SIZES and _is_block_fp8(layer) and _routes_by_softmax(layer)


def _scales(weight: Weight) -> Tensor:
    assert weight.scales is not None
    return weight.scales


def _mxfp4_parts(experts: Experts) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each GEMM's bytes [E, N, K / 2], scale bytes and bias."""
    pairs = (experts.gate_up, experts.gate_up_bias), (experts.down, experts.down_bias)
    return [
        (weight.values.flatten(2), _scales(weight).view(torch.uint8), bias)
        for weight, bias in pairs
        if bias is not None
    ]


def _triton_kernels(copies: list[Experts], top_k: int) -> Prepared:
    import_module("vllm.utils.import_utils").import_triton_kernels()
    ogs, routing, swiglu, flags = (
        import_module(f"triton_kernels.{name}")
        for name in ("matmul_ogs", "routing", "swiglu", "matmul_ogs_details.opt_flags")
    )
    swizzle = import_module(f"{QUANTIZATION}.utils.mxfp4_utils")._swizzle_mxfp4
    specs = ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    activation = ogs.FusedActivation(specs, (_GPT_OSS_ALPHA, _GPT_OSS_LIMIT), 2)

    def gemm(values: Tensor, scales: Tensor, bias: Tensor, warps: int) -> dict[str, Any]:
        swizzled, _, swizzled_scales = swizzle(values, scales, warps)
        precision = ogs.PrecisionConfig(weight_scale=swizzled_scales)
        return {"w": swizzled, "bias": bias.float(), "precision_config": precision}

    layouts = {
        warps: [[gemm(*part, warps) for part in _mxfp4_parts(each)] for each in copies] for warps in (4, 8)
    }

    def run(gemms: list[dict[str, Any]], call: Call) -> Tensor:
        plan, gather, scatter = routing.routing(call.logits, top_k)
        x = ogs.matmul_ogs(
            call.x, **gemms[0], routing_data=plan, gather_indx=gather, fused_activation=activation
        )
        out: Tensor = ogs.matmul_ogs(
            x, **gemms[1], routing_data=plan, scatter_indx=scatter, gammas=plan.gate_scal
        )
        return out

    def variants(calls: list[Call]) -> Variants:
        per_expert = len(calls[0].x) * top_k / copies[0].count
        # Its own tile is the first of 16 to 128 rows that holds the mean count, which half the experts pass.
        other_rows = next((2 * rows for rows in (16, 32, 64) if per_expert <= rows), 64)
        tilings = {"its own tiles": {"split_k": 1}}
        if per_expert < 1:
            tilings["split K"] = {}
        else:
            tilings[f"tiles of {other_rows}"] = {"split_k": 1, "block_m": other_rows}
        for warps, (tiles, constraints) in itertools.product(layouts, tilings.items()):
            flags.reset_opt_flags_constraints()
            flags.update_opt_flags_constraints(constraints)
            yield f"{warps} warps, {tiles}", rotating(run, layouts[warps], calls)
        # The constraints are global, and would reach the next layer.
        flags.reset_opt_flags_constraints()

    return variants


def _vllm_backend(backend: str, multiple: int = 1, **environment: str) -> Prepare:
    def prepare(copies: list[Experts], top_k: int) -> Prepared:
        with mock.patch.dict(os.environ, environment):
            layers = VllmLayers(copies, top_k, backend, multiple)

        def variants(calls: list[Call]) -> Variants:
            with layers.running(calls) as step:
                yield "as in vLLM", step

        return variants

    return prepare


def _humming_fp8(group: int) -> Prepare:
    """The inputs have a scale for each `group` of channels, or with 0 for each token."""
    inputs = json.dumps({"dtype": "float8e4m3", "group_size": group})
    return _vllm_backend("humming", max(group, 1), VLLM_HUMMING_INPUT_QUANT_CONFIG=inputs)


def _flash_infer(backend: str) -> Prepare:
    """Tuned for the very batch size."""

    def prepare(copies: list[Experts], top_k: int) -> Prepared:
        autotune, layers = import_module("flashinfer.autotuner").autotune, VllmLayers(copies, top_k, backend)

        def variants(calls: list[Call]) -> Variants:
            buckets = (len(calls[0].x),)
            with layers.running(calls) as step:
                with autotune(True, tuning_buckets=buckets):
                    step(0)
                with autotune(False, tuning_buckets=buckets):
                    yield "autotuned", step

        return variants

    return prepare


def _sonic_moe(copies: list[Experts], top_k: int) -> Prepared:
    """What its top-k layer runs after the router, in inference mode. It tunes its tiles in the first call."""
    sonic = import_module("sonicmoe.functional")
    swiglu = import_module("sonicmoe.enums").ActivationType.SWIGLU
    count = copies[0].count

    def interleaved(values: Tensor) -> Tensor:
        return torch.stack(values.chunk(2, 1), 2).flatten(1, 2)

    held = [
        [values.permute(1, 2, 0) for values in (interleaved(each.gate_up.values), each.down.values)]
        for each in copies
    ]

    def run(weights: list[Tensor], call: Call) -> Tensor:
        ids, gates = call.choices
        tokens, slots = len(ids), ids.numel()
        counts, starts, *orders = (ids.new_empty(size) for size in (count, count + 1, slots, slots, slots))
        sonic.TC_topk_router_metadata_triton(ids, count, counts, starts, *orders)
        # Every token has top_k slots, so there are no offsets by token.
        shared = *orders, None, False, swiglu
        gate_up = sonic._UpProjection.apply(call.x, weights[0], None, starts, slots, top_k, *shared, True)
        out: Tensor = sonic._DownProjection.apply(
            *gate_up, weights[1], None, gates, starts, tokens, top_k, *shared
        )
        return out

    return lambda calls: iter([("autotuned", rotating(run, held, calls))])


def _any_of(*kinds: Callable[[Layer], bool]) -> Callable[[Layer], bool]:
    return lambda layer: any(kind(layer) for kind in kinds)


PEERS = [
    Peer("triton_kernels", ("vllm",), _triton_kernels_applies, _triton_kernels, routes=True),
    Peer("triton_kernels", ("vllm",), _is_mxfp4_swiglu, _vllm_backend("triton_unfused")),
    Peer("vLLM-Triton", ("vllm",), _any_of(_is_dense, _is_block_fp8), vllm_triton.prepare),
    Peer("DeepGEMM", ("vllm",), _is_block_fp8, block_fp8.deep_gemm),
    Peer("HPC-Ops", ("hpc", "vllm"), _is_block_fp8, block_fp8.hpc_ops),
    Peer("MonoMoE", ("flashinfer",), _mono_moe_applies, block_fp8.mono_moe, routes=True),
    Peer("Marlin", ("vllm",), _is_mxfp4, _vllm_backend("marlin")),
    Peer("Humming", ("humming", "vllm"), _is_mxfp4, _vllm_backend("humming")),
    # vLLM runs DeepSeek-V4 so by default, which is why it also meets Turnout's 16-bit inputs there.
    Peer("Humming-FP8", ("humming", "vllm"), _any_of(_has_fp8_inputs, _is_mxfp4_swiglu), _humming_fp8(128)),
    Peer("Humming-FP8-per-token", ("humming", "vllm"), _has_fp8_inputs, _humming_fp8(0)),
    Peer("SonicMoE", ("sonicmoe",), _is_dense, _sonic_moe),
    Peer("FlashInfer-CuTe", ("flashinfer", "vllm"), _is_dense, _flash_infer("flashinfer_cutedsl")),
    Peer(
        "FlashInfer",
        ("flashinfer", "vllm"),
        _any_of(_is_dense, _is_block_fp8, _is_mxfp4),
        _flash_infer("flashinfer_cutlass"),
        by_default=False,
    ),
]


def applicable(layer: Layer, dtype: torch.dtype) -> list[Peer]:
    experts = layer.experts
    usual = experts.device.type == "cuda" and dtype == torch.bfloat16 and experts.expert_map is None
    return [peer for peer in PEERS if usual and peer.applies(layer)]
