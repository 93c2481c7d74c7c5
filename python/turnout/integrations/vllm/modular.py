"""Turnout's experts inside vLLM's modular MoE, whose own steps send tokens between the ranks.

A rank receives its rows in one of two layouts:
- plain, [rows, hidden] with global ids. DeepEP v2 adds spare rows whose ids are -1;
- batched, [experts, capacity, hidden] with each expert's count on the device.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    FusedMoEKernel,
    TopKWeightAndReduce,
)
from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput, route_major_moe_output
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform

import turnout
from turnout import Experts
from turnout.integrations._moe.schemes import UnsupportedError
from turnout.integrations.vllm import policy, private

# The others are tied to experts of their own, or to other makers' devices.
_BACK_ENDS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
    "mooncake_ep",
    "nixl_ep",
)
# The channels that share a scale, both in the back ends' FP8 dispatch and in Turnout's FP8 inputs.
_FP8_GROUP = 128

_Shape = tuple[int, ...]


def is_needed(config: FusedMoEConfig) -> bool:
    """Whether the ranks hold different tokens."""
    return bool(config.moe_parallel_config.use_all2all_kernels or config.dp_size > 1)


def check(config: FusedMoEConfig) -> None:
    """Raises where vLLM must keep a layer for how its tokens travel, or is the faster."""
    parallel = config.moe_parallel_config
    names_back_end = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    if names_back_end and parallel.all2all_backend not in _BACK_ENDS:
        raise UnsupportedError(f"--all2all-backend is {parallel.all2all_backend}")
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        raise UnsupportedError("expert parallelism is elastic")
    if config.use_batched_activation_format and not policy.is_forced():
        raise UnsupportedError(f"Turnout is not tuned for the batched layout of {parallel.all2all_backend}")


def kernel(layer: RoutedExperts, experts: Callable[[], Experts], takes_fp8: bool) -> FusedMoEKernel:
    """With `takes_fp8`, tokens are quantised before they travel, which halves their bytes."""
    config = layer.moe_config
    wire = FusedMoEQuantConfig.make()
    if takes_fp8 and config.hidden_dim % _FP8_GROUP == 0:
        wire = FusedMoEQuantConfig.make(current_platform.fp8_dtype(), block_shape=[_FP8_GROUP, _FP8_GROUP])
    transport = maybe_make_prepare_finalize(
        config, wire, layer.expert_map_manager.routing_tables, allow_new_interface=True
    )
    if not transport.activation_format.is_batched:
        return FusedMoEKernel(transport, TurnoutExperts(experts, config, wire))
    sizes = transport.max_num_tokens_per_rank(), transport.num_dispatchers()
    return FusedMoEKernel(transport, TurnoutBatchedExperts(experts, config, wire, *sizes))


def uncombined(
    x: Tensor, experts: Experts, ids: Tensor, gates: Tensor, **options: Any
) -> UnfinalizedMoEOutput:
    """A row for each slot, for a model that weights and sums them inside its all-reduce."""
    ones = torch.ones_like(gates)
    applied, left = (gates, ones) if options["gate_input"] else (ones, gates)
    slots = x.repeat_interleave(ids.shape[1], 0)
    rows = turnout.moe(slots, experts, ids.reshape(-1, 1), applied.reshape(-1, 1), **options)
    return route_major_moe_output(rows, left, ids, experts.expert_map)


class _ModularExperts(private.ExpertsOutsideOracle, FusedMoEExpertsModular):
    def __init__(self, experts: Callable[[], Experts], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._experts = experts
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT

    def _run(
        self, out: Tensor, x: Tensor, scales: Tensor | None, experts: Experts, ids: Tensor, gates: Tensor
    ) -> None:
        if scales is not None:
            x = x.to(out.dtype)
            x.unflatten(1, (-1, _FP8_GROUP)).mul_(scales.unsqueeze(2))
        # A back end may widen the rows. vLLM cuts those channels off again, so the weights need none.
        x, out = x[:, : experts.hidden], out[:, : experts.hidden]
        turnout.moe(x, experts, ids, gates, out=out, batch_invariant=self._batch_invariant)


class TurnoutExperts(_ModularExperts):
    """For the plain layout. It sums each row's local experts."""

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *__: object) -> tuple[_Shape, _Shape, _Shape]:
        return (0,), (0,), (rows, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        # vLLM has by now applied any gate that scales the input.
        gates = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        self._run(output, hidden_states, a1q_scale, self._experts(), topk_ids, gates)


class TurnoutBatchedExperts(_ModularExperts):
    """For the batched layout. The back end weights and sums the rows.

    The capacity is mostly empty, so only as many rows are gathered as this step's tokens could fill.
    """

    _twins: tuple[Experts, Experts] | None = None

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, capacity: int, _: int, hidden: int, top_k: int, global_experts: int, experts: int, *__: object
    ) -> tuple[_Shape, _Shape, _Shape]:
        return (0,), (0,), (experts, capacity, hidden)

    def _by_local_id(self) -> Experts:
        """The map keeps its length, from which the plan judges how few of the gathered rows are real."""
        experts = self._experts()
        if self._twins is None or self._twins[0] is not experts:
            ids = torch.arange(experts.global_count, dtype=torch.int32, device=experts.device)
            self._twins = experts, dataclasses.replace(experts, expert_map=ids.where(ids < experts.count, -1))
        return self._twins[1]

    def _most_rows(self, ids: Tensor) -> int:
        """Ranks that replay a graph all pad to its size, so this holds for every replay."""
        ranks = get_forward_context().dp_metadata
        tokens = len(ids) if ranks is None else max(ranks.get_chunk_sizes_across_dp_rank())
        return int(tokens * self.num_dispatchers * ids.shape[1])

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_ids: Tensor,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        count, capacity, _hidden = output.shape
        rows = min(self._most_rows(topk_ids), count * capacity)
        ids, places = _real_rows_first(expert_tokens_meta.expert_num_tokens[:count], capacity, rows)
        # PyTorch indexes one element at a time, so wider ones are quicker.
        x = hidden_states.view(torch.int64)[places].view(hidden_states.dtype)
        scales = None if a1q_scale is None else a1q_scale[places]
        out = output.new_empty(x.shape)
        self._run(out, x, scales, self._by_local_id(), ids.unsqueeze(1), out.new_ones(rows, 1))
        output.view(torch.int64)[places] = out.view(torch.int64)


def _real_rows_first(counts: Tensor, capacity: int, rows: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """`rows` distinct rows of a batched layout: their local ids, and their indices (expert, row).

    Each expert's real rows are a run, and so are its spare rows. The real runs come first, and a row's id is
    the number of its run, so no expert takes a spare row.
    """
    experts = len(counts)
    ends = torch.cat((counts, capacity - counts)).cumsum(0)
    numbers = torch.arange(rows, device=counts.device)
    runs = torch.searchsorted(ends, numbers, right=True)
    # A real row's index counts from its run's start. A spare one's is negative, and counts from the end.
    ends[:experts].sub_(counts)
    return runs, (runs % experts, numbers - ends[runs])
