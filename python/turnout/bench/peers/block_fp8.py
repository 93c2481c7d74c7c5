"""The MoE peers that take only FP8 in blocks, with FP8 inputs. Each is called directly."""

import functools
from importlib import import_module

import torch
from torch import Tensor

from turnout._weights.experts import Experts
from turnout.bench.peers.comparison import Prepared, Variants, rotating
from turnout.bench.peers.vllm_layer import FUSED_MOE, QUANTIZATION
from turnout.bench.timing import round_up
from turnout.bench.workload import Call

BLOCK = 128
# DeepGEMM's masked layout is for decode: it has this many rows for every expert, one for each token.
_MASKED_ROWS = 128
_MONO_MOE_TOKENS = 8

Quantized = tuple[Tensor, Tensor]
"""Values and their fp32 scales."""


def _weights(experts: Experts) -> list[Quantized]:
    weights = experts.gate_up, experts.down
    return [(weight.values, weight.scales.float()) for weight in weights if weight.scales is not None]


def _quantized(x: Tensor) -> Quantized:
    fp8 = import_module(f"{QUANTIZATION}.utils.fp8_utils")
    result: Quantized = fp8.per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False)
    return result


def deep_gemm(copies: list[Experts], top_k: int) -> Prepared:
    """Not through vLLM's layer, which would hand narrow experts and small batches to its Triton kernels."""
    gemms, moves = import_module("vllm.utils.deep_gemm"), import_module(f"{FUSED_MOE}.deep_gemm_utils")
    fp8 = import_module(f"{QUANTIZATION}.utils.fp8_utils")
    batched = import_module(f"{FUSED_MOE}.experts.batched_deep_gemm_moe")
    held, count = list(map(_weights, copies)), copies[0].count
    capacities = torch.full((count,), _MASKED_ROWS, dtype=torch.int32, device=copies[0].device)
    starts = capacities.cumsum(0, dtype=torch.int32) - capacities

    def combined(down: Tensor, places: Tensor, call: Call) -> Tensor:
        out = torch.empty_like(call.x)
        moves.deepgemm_unpermute_and_reduce(down, *call.choices, places, None, out)
        return out

    def contiguous(by_ends: bool, weights: list[Quantized], call: Call) -> Tensor:
        """The layout holds each expert's last row if `by_ends`, and otherwise each row's expert."""
        rows, scales, layout, places, alignment = moves.deepgemm_moe_permute(
            *_quantized(call.x), call.choices[0], count, None, None, use_psum_layout=by_ends
        )

        def gemm(x: Quantized, weight: Quantized) -> Tensor:
            out = call.x.new_empty((len(rows), weight[0].shape[1]))
            gemms.m_grouped_fp8_gemm_nt_contiguous(x, weight, out, layout, use_psum_layout=by_ends)
            return out

        ends = {"expert_ends": layout, "expert_alignment": alignment} if by_ends else {}
        with gemms.mk_alignment_scope(alignment):
            gate_up = gemm((rows, scales), weights[0])
            activated = fp8.silu_mul_per_token_group_quant_fp8_colmajor(gate_up, use_ue8m0=False, **ends)
            down = gemm(activated, weights[1])
        return combined(down, places, call)

    def masked(weights: list[Quantized], call: Call) -> Tensor:
        ids, x = call.choices[0], _quantized(call.x)
        rows = [part.new_empty((count, _MASKED_ROWS, part.shape[1])) for part in x]
        ends, unused, places = (ids.new_empty(shape) for shape in (count, count, ids.shape))
        # Told that every expert is full, the scatter starts each at its own rows, and counts on from there.
        targets = *(part.flatten(0, 1) for part in rows), unused, places
        moves.ep_scatter(*x, ids, capacities, None, ends, *targets, _MASKED_ROWS, use_psum_layout=True)
        counts, expected = ends - starts, -(-ids.numel() // count)

        def gemm(x: Quantized, weight: Quantized) -> Tensor:
            out = call.x.new_empty((count, _MASKED_ROWS, weight[0].shape[1]))
            gemms.fp8_m_grouped_gemm_nt_masked(x, weight, out, counts, expected)
            return out

        activated = batched.persistent_masked_m_silu_mul_quant(gemm((rows[0], rows[1]), weights[0]), counts)
        return combined(gemm(activated, weights[1]).flatten(0, 1), places, call)

    def variants(calls: list[Call]) -> Variants:
        if len(calls[0].x) <= _MASKED_ROWS:
            yield "masked layout", rotating(masked, held, calls)
        for name, by_ends in (("prefix-sum layout", True), ("contiguous layout", False)):
            yield name, rotating(functools.partial(contiguous, by_ends), held, calls)

    return variants


def hpc_ops(copies: list[Experts], top_k: int) -> Prepared:
    """Not through vLLM's layer, which does not pad a narrow expert's scales to the 4 that it needs."""
    hpc, count = import_module("hpc"), copies[0].count

    def padded(values: Tensor, scales: Tensor) -> Quantized:
        return values, torch.nn.functional.pad(scales, (0, round_up(scales.shape[2], 4) - scales.shape[2]))

    held = [[part for weight in _weights(each) for part in padded(*weight)] for each in copies]

    def run(weights: list[Tensor], call: Call) -> Tensor:
        out: Tensor = hpc.fuse_moe_blockwise(*_quantized(call.x), *weights, *call.choices, 0, count)
        return out

    return lambda calls: iter([("its own tiles", rotating(run, held, calls))])


def mono_moe(copies: list[Experts], top_k: int) -> Prepared:
    """FlashInfer's kernel of one launch, routing included."""
    mono = import_module("flashinfer.fused_moe.monomoe")
    scratchpad = mono.alloc_scratchpad(copies[0].device)
    held = [
        # It would keep the interleaved copy as an attribute of the tensor that it is given.
        [mono.interleave_for_tma_wgmma_up(values.detach()), scales, *down]
        for (values, scales), down in map(_weights, copies)
    ]

    def variants(calls: list[Call]) -> Variants:
        if len(calls[0].x) > _MONO_MOE_TOKENS:
            return
        logits = list(map(untied_logits, calls))

        def step(number: int) -> Tensor:
            arguments = calls[number].x, logits[number], *held[number % len(held)], top_k
            out: Tensor = mono.mono_moe(*arguments, scratchpad=scratchpad, interleave_up=False)
            return out

        yield "one launch", step

    return variants


def untied_logits(call: Call) -> Tensor:
    """In bf16. Those that are not chosen are lowered, since rounding could tie them with a chosen one."""
    ids = call.choices[0].long()
    return (call.logits - 1).scatter(1, ids, call.logits.gather(1, ids)).bfloat16()
