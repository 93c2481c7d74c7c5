"""The GPU's MoE peers, on the same weights. vLLM ships most of them, and the kernels between their GEMMs."""

import dataclasses
import itertools
import json
import types
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout._weights.experts import Experts
from turnout._weights.weight import Weight
from turnout.bench.peers.comparison import Variants
from turnout.bench.peers.transformers import is_gpt_oss, is_plain_swiglu
from turnout.bench.timing import Step, round_up
from turnout.bench.workload import Call, Layer

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_QUANTIZATION = "vllm.model_executor.layers.quantization.utils"
_FP8_BLOCK = 128
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0
_TOP_K_THEN_SOFTMAX = {
    "score": "softmax",
    "normalize": True,
    "epsilon": 0,
    "groups": 1,
    "top_groups": 1,
    "scale": 1,
}
# vLLM has tuned tiles for few shapes on each card, so those of the other Hopper cards are tried too.
_TUNED_CARDS = ("H200", "H20")

Prepared = Callable[[list[Call]], Variants]
"""A peer that holds its own copies of the weights, ready for any batch."""


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    modules: tuple[str, ...]
    applies: Callable[[Layer], bool]
    prepare: Callable[[list[Experts]], Prepared]
    routes: bool = False
    by_default: bool = True
    """False for one that may compile for hours."""


def _steps(run: Callable[[Any, Call], Tensor], copies: list[Any], calls: list[Call]) -> Step:
    return lambda number: run(copies[number % len(copies)], calls[number])


def _is_mxfp4_gpt_oss(layer: Layer) -> bool:
    experts = layer.experts
    formats = {experts.gate_up.format, experts.down.format}
    usual = experts.alpha in (None, _GPT_OSS_ALPHA) and experts.limit in (None, _GPT_OSS_LIMIT)
    return formats == {"mxfp4"} and experts.input_precision == "native" and is_gpt_oss(experts) and usual


def _is_block_fp8(layer: Layer) -> bool:
    experts = layer.experts
    blocks = {experts.gate_up.block, experts.down.block} == {(_FP8_BLOCK, _FP8_BLOCK)}
    dynamic = experts.input_precision == "fp8" and experts.input_scales is None
    whole = experts.hidden % _FP8_BLOCK == experts.intermediate % _FP8_BLOCK == 0
    return blocks and dynamic and whole and is_plain_swiglu(experts)


def _is_dense(layer: Layer) -> bool:
    experts = layer.experts
    dtypes = {experts.gate_up.values.dtype, experts.down.values.dtype}
    return dtypes == {torch.bfloat16} and experts.input_precision == "native" and is_plain_swiglu(experts)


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


def _triton_kernels_applies(layer: Layer) -> bool:
    routing = {name: value for name, value in layer.routing.items() if value is not None}
    return _is_mxfp4_gpt_oss(layer) and routing.items() <= _TOP_K_THEN_SOFTMAX.items()


def _triton_kernels(copies: list[Experts]) -> Prepared:
    import_module("vllm.utils.import_utils").import_triton_kernels()
    ogs, routing, swiglu, flags = (
        import_module(f"triton_kernels.{name}")
        for name in ("matmul_ogs", "routing", "swiglu", "matmul_ogs_details.opt_flags")
    )
    swizzle = import_module(f"{_QUANTIZATION}.mxfp4_utils")._swizzle_mxfp4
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
        plan, gather, scatter = routing.routing(call.logits, call.layer.top_k)
        x = ogs.matmul_ogs(
            call.x, **gemms[0], routing_data=plan, gather_indx=gather, fused_activation=activation
        )
        out: Tensor = ogs.matmul_ogs(
            x, **gemms[1], routing_data=plan, scatter_indx=scatter, gammas=plan.gate_scal
        )
        return out

    def variants(calls: list[Call]) -> Variants:
        per_expert = len(calls[0].x) * calls[0].layer.top_k / copies[0].count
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
            yield f"{warps} warps, {tiles}", _steps(run, layouts[warps], calls)

    return variants


def _vllm_triton(copies: list[Experts]) -> Prepared:
    package, kernels = import_module(_FUSED_MOE), import_module(f"{_FUSED_MOE}.fused_moe")
    is_fp8 = copies[0].down.format == "fp8"

    def arguments(experts: Experts) -> dict[str, Any]:
        weights = {"w1": experts.gate_up.values, "w2": experts.down.values}
        if not is_fp8:
            return weights
        scales = (_scales(weight).float() for weight in (experts.gate_up, experts.down))
        describe = import_module(f"{_FUSED_MOE}.config").fp8_w8a8_moe_quant_config
        return weights | {"quant_config": describe(*scales, block_shape=[_FP8_BLOCK] * 2)}

    held = [arguments(each) for each in copies]
    sizes = f"E={copies[0].count},N={copies[0].intermediate}"
    dtype = f",dtype=fp8_w8a8,block_shape=[{_FP8_BLOCK},{_FP8_BLOCK}]" * is_fp8

    def run(weights: dict[str, Any], call: Call) -> Tensor:
        ids, gates = call.choices
        out: Tensor = kernels.fused_experts(call.x, **weights, topk_weights=gates, topk_ids=ids)
        return out

    def variants(calls: list[Call]) -> Variants:
        yield "its own tiles", _steps(run, held, calls)
        for card in _TUNED_CARDS:
            path = Path(package.__path__[0], "configs", f"{sizes},device_name=NVIDIA_{card}{dtype}.json")
            if path.exists():
                tuned = json.loads(path.read_text())
                nearest = min(filter(str.isdecimal, tuned), key=lambda key: abs(int(key) - len(calls[0].x)))
                with package.override_config(tuned[nearest]):
                    yield f"the {card}'s tiles", _steps(run, held, calls)

    return variants


def _deep_gemm(copies: list[Experts]) -> Prepared:
    gemms, moves = import_module("vllm.utils.deep_gemm"), import_module(f"{_FUSED_MOE}.deep_gemm_utils")
    fp8 = import_module(f"{_QUANTIZATION}.fp8_utils")
    held = [
        [(weight.values, _scales(weight).float()) for weight in (each.gate_up, each.down)] for each in copies
    ]

    def gemm(x: tuple[Tensor, Tensor], weight: tuple[Tensor, Tensor], owners: Tensor) -> Tensor:
        out = x[0].new_empty((len(owners), weight[0].shape[1]), dtype=torch.bfloat16)
        gemms.m_grouped_fp8_gemm_nt_contiguous(x, weight, out, owners)
        return out

    def run(weights: list[tuple[Tensor, Tensor]], call: Call) -> Tensor:
        ids, gates = call.choices
        x = fp8.per_token_group_quant_fp8(call.x, _FP8_BLOCK, use_ue8m0=False)
        rows, scales, owners, places, alignment = moves.deepgemm_moe_permute(
            *x, ids, copies[0].count, None, None
        )
        with gemms.mk_alignment_scope(alignment):
            gate_up = gemm((rows, scales), weights[0], owners)
            down = gemm(
                fp8.silu_mul_per_token_group_quant_fp8_colmajor(gate_up, use_ue8m0=False), weights[1], owners
            )
        out = torch.empty_like(call.x)
        moves.deepgemm_unpermute_and_reduce(down, ids, gates, places, None, out)
        return out

    return lambda calls: iter([("contiguous layout", _steps(run, held, calls))])


def _padded(values: Tensor, *sizes: int) -> Tensor:
    """With zeros, up to these sizes of its last axes."""
    gaps = [(0, size - values.shape[-1 - axis]) for axis, size in enumerate(reversed(sizes))]
    return torch.nn.functional.pad(values, list(itertools.chain(*gaps)))


def _padded_mxfp4_parts(experts: Experts, hidden: int, intermediate: int) -> list[list[Tensor]]:
    sizes = (2 * intermediate, hidden), (hidden, intermediate)
    return [
        [_padded(values, rows, columns // 2), _padded(scales, rows, columns // 32), _padded(bias, rows)]
        for (values, scales, bias), (rows, columns) in zip(_mxfp4_parts(experts), sizes, strict=True)
    ]


def _marlin(copies: list[Experts]) -> Prepared:
    """Over sizes padded as vLLM pads them. The padding of x is not timed."""
    marlin, ops = import_module(f"{_FUSED_MOE}.experts.marlin_moe"), import_module("vllm._custom_ops")
    repack = import_module(f"{_QUANTIZATION}.marlin_utils_fp4").prepare_moe_mxfp4_layer_for_marlin
    new_workspace = import_module(f"{_QUANTIZATION}.marlin_utils").marlin_make_workspace_new
    hidden, intermediate = round_up(copies[0].hidden, 256), round_up(copies[0].intermediate, 128)
    options = {
        "quant_type_id": marlin.scalar_types.float4_e2m1f.id,
        "activation": marlin.MoEActivation.SWIGLUOAI,
        "workspace": new_workspace(copies[0].device, 4),
    }

    def repacked(experts: Experts) -> dict[str, Tensor]:
        parts = _padded_mxfp4_parts(experts, hidden, intermediate)
        tensors = repack(
            types.SimpleNamespace(params_dtype=torch.bfloat16), *itertools.chain(*zip(*parts, strict=True))
        )
        return dict(zip(("w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"), tensors, strict=True))

    held = [repacked(each) for each in copies]

    def total(slots: Tensor, out: Tensor, *_: object) -> Tensor:
        ops.moe_sum(slots, out)
        return out

    def variants(calls: list[Call]) -> Variants:
        inputs = [_padded(call.x, hidden) for call in calls]

        def step(number: int) -> Tensor:
            ids, gates = calls[number].choices
            weights = held[number % len(held)]
            out: Tensor = marlin.fused_marlin_moe(
                inputs[number], **weights, topk_weights=gates, topk_ids=ids, moe_sum=total, **options
            )
            return out[:, : copies[0].hidden]

        yield "its own tiles", step

    return variants


def _humming(copies: list[Experts]) -> Prepared:
    """Its indexed GEMMs, with the kernels that vLLM runs between them."""
    new_layer, tuning = import_module("humming.layer").HummingLayer, import_module("humming.tune")
    align = import_module(f"{_FUSED_MOE}.moe_align_block_size").moe_align_block_size
    total = import_module(f"{_FUSED_MOE}.moe_fused_mul_sum").moe_fused_mul_sum
    count, hidden, intermediate = copies[0].count, copies[0].hidden, copies[0].intermediate

    def gemm(values: Tensor, scales: Tensor, bias: Tensor) -> Any:
        padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
        options = {"num_experts": count, "has_bias": True, "torch_dtype": torch.bfloat16}
        with values.device:
            layer = new_layer(
                values.shape[1], 2 * values.shape[2], {"quant_method": "mxfp4"}, **padding, **options
            )
        layer.load_from_tensors({"weight": values, "weight_scale": scales, "bias": bias})
        layer.transform()
        return layer

    held = [[gemm(*part) for part in _mxfp4_parts(each)] for each in copies]

    def variants(calls: list[Call]) -> Variants:
        tokens, top_k = calls[0].choices[0].shape
        slots = tokens * top_k
        ranges = (tuning.get_heuristics_config(each.humming_config, gemm_type="indexed") for each in held[0])
        tiles = [next(tile for low, high, tile in each if low < slots <= high) for each in ranges]
        heights = [tile["block_shape"][0] for tile in tiles]

        def run(layers: list[Any], call: Call) -> Tensor:
            ids, gates = call.choices
            # The GEMMs share one sorted order where their tiles have the same rows.
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            orders = {rows: dict(zip(names, align(ids, rows, count), strict=True)) for rows in set(heights)}
            shared = {"valid_shape_m": slots, "compute_config": {"gemm_type": "indexed"}}
            gate_up, activated, down = (
                call.x.new_empty(slots, size) for size in (2 * intermediate, intermediate, hidden)
            )
            layers[0](call.x, gate_up, top_k=top_k, tuning_config=tiles[0], **orders[heights[0]], **shared)
            torch.ops._C.swigluoai_and_mul(activated, gate_up)
            layers[1](activated, down, top_k=1, tuning_config=tiles[1], **orders[heights[1]], **shared)
            out: Tensor = total(down.view(tokens, top_k, hidden), gates, topk_ids=ids)
            return out

        yield "indexed", _steps(run, held, calls)

    return variants


def _sonic_moe(copies: list[Experts]) -> Prepared:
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
        (tokens, top_k), slots = ids.shape, ids.numel()
        counts, starts, *orders = (ids.new_empty(size) for size in (count, count + 1, slots, slots, slots))
        sonic.TC_topk_router_metadata_triton(ids, count, counts, starts, *orders)
        # Every token has top_k slots, so there are no offsets by token.
        shared = *orders, None, False, swiglu
        gate_up = sonic._UpProjection.apply(call.x, weights[0], None, starts, slots, top_k, *shared, True)
        out: Tensor = sonic._DownProjection.apply(
            *gate_up, weights[1], None, gates, starts, tokens, top_k, *shared
        )
        return out

    return lambda calls: iter([("autotuned", _steps(run, held, calls))])


def _flash_infer_applies(layer: Layer) -> bool:
    return _is_dense(layer) or _is_block_fp8(layer) or _is_mxfp4_gpt_oss(layer)


def _flash_infer_plain(experts: Experts) -> dict[str, Any]:
    """Dense or block FP8 weights. It wants the up rows before the gate rows."""

    def swapped(values: Tensor) -> Tensor:
        return torch.cat(values.chunk(2, 1)[::-1], 1)

    is_fp8 = experts.down.format == "fp8"
    scales = [swapped(_scales(experts.gate_up).float()), _scales(experts.down).float()] if is_fp8 else []
    return {
        "fc1_expert_weights": swapped(experts.gate_up.values),
        "fc2_expert_weights": experts.down.values,
        "quant_scales": scales,
        "use_deepseek_fp8_block_scale": is_fp8,
    }


def _flash_infer_mxfp4(experts: Experts) -> dict[str, Any]:
    """Over sizes padded as vLLM pads them, with the up rows before the gate rows."""
    fused = import_module("flashinfer.fused_moe")
    hidden, intermediate = round_up(experts.hidden, 128), round_up(experts.intermediate, 128)
    gate_up, down = _padded_mxfp4_parts(experts, hidden, intermediate)
    gate_up = [torch.cat((each[:, 1::2], each[:, ::2]), 1) for each in gate_up]
    swiglu = {"swiglu_alpha": _GPT_OSS_ALPHA, "swiglu_beta": 1.0, "swiglu_limit": _GPT_OSS_LIMIT}
    return {
        "fc1_expert_weights": fused.interleave_moe_weights_for_sm90_mixed_gemm(gate_up[0]),
        "fc2_expert_weights": fused.interleave_moe_weights_for_sm90_mixed_gemm(down[0]),
        "quant_scales": [
            fused.interleave_moe_scales_for_sm90_mixed_gemm(each[1]) for each in (gate_up, down)
        ],
        "fc1_expert_biases": gate_up[2],
        "fc2_expert_biases": down[2],
        "use_w4_group_scaling": True,
        **{
            name: torch.full((experts.count,), value, device=experts.device) for name, value in swiglu.items()
        },
    }


def _flash_infer(copies: list[Experts]) -> Prepared:
    """Its cutlass_fused_moe, tuned for the very batch size. The padding of x is not timed."""
    fused_moe = import_module("flashinfer.fused_moe").cutlass_fused_moe
    autotune = import_module("flashinfer.autotuner").autotune
    format = copies[0].down.format
    held = [(_flash_infer_mxfp4 if format == "mxfp4" else _flash_infer_plain)(each) for each in copies]

    def variants(calls: list[Call]) -> Variants:
        inputs = [_padded(call.x, held[0]["fc2_expert_weights"].shape[1]) for call in calls]

        def step(number: int) -> Tensor:
            out: Tensor = fused_moe(
                inputs[number],
                *calls[number].choices,
                output_dtype=torch.bfloat16,
                **held[number % len(held)],
            )[0]
            return out[:, : copies[0].hidden]

        if format == "fp8":
            # Its block FP8 GEMMs ignore the tuner's choice.
            yield "its own tiles", step
            return
        buckets = (len(inputs[0]),)
        with autotune(True, tuning_buckets=buckets):
            step(0)
        with autotune(False, tuning_buckets=buckets):
            yield "autotuned", step

    return variants


PEERS = [
    Peer("triton_kernels", ("vllm",), _triton_kernels_applies, _triton_kernels, routes=True),
    Peer("vLLM-Triton", ("vllm",), lambda layer: _is_dense(layer) or _is_block_fp8(layer), _vllm_triton),
    Peer("DeepGEMM", ("vllm",), _is_block_fp8, _deep_gemm),
    Peer("Marlin", ("vllm",), _is_mxfp4_gpt_oss, _marlin),
    Peer("Humming", ("humming", "vllm"), _is_mxfp4_gpt_oss, _humming),
    Peer("SonicMoE", ("sonicmoe",), _is_dense, _sonic_moe),
    Peer("FlashInfer", ("flashinfer",), _flash_infer_applies, _flash_infer, by_default=False),
]


def applicable(layer: Layer, dtype: torch.dtype) -> list[Peer]:
    experts = layer.experts
    usual = experts.device.type == "cuda" and dtype == torch.bfloat16 and experts.expert_map is None
    return [peer for peer in PEERS if usual and peer.applies(layer)]
