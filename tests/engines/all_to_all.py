"""Stands in for the other ranks and for DeepEP's buffers, under vLLM's own prepare and finalize steps.

Every rank sends the same batch. This one gets back what its own experts made of the last rank's copy, so the
ranks' results sum to the layer's. Spare rows hold NaN. All but the high-throughput buffer can be captured.
"""

import contextlib
import functools
import importlib
import math
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from engines.ranks import claiming

FUSED_MOE = "vllm.model_executor.layers.fused_moe"
_DONE = SimpleNamespace(event=None)


def quantise(x, group=128, column_major_scales=False):
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=1e-10) / 448
    return (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


def _take(source, rows, is_real):
    """`source` may be a pair of FP8 codes and their scales."""
    if isinstance(source, tuple):
        return tuple(_take(each, rows, is_real) for each in source)
    return source.float()[rows].masked_fill(~is_real[..., None], math.nan).to(source.dtype)


def _returned(rows, tokens, is_ours, count):
    summed = rows.new_zeros(count, rows.shape[1], dtype=torch.float64)
    return summed.index_add_(0, tokens, rows.double().masked_fill(~is_ours[:, None], 0)).to(rows.dtype)


class _Buffer:
    def __init__(self, rank, size, arguments):
        self.rank, self.size = rank, size
        self.num_max_tokens_per_rank = arguments.get("num_max_tokens_per_rank")

    def _local(self, ids, experts):
        """All ranks' ids, as this one numbers its experts."""
        held = experts // self.size
        ids = ids.repeat(self.size, 1) - self.rank * held
        return ids.where((ids >= 0) & (ids < held), -1), held

    def _rows(self, order, is_real, tokens):
        return order % tokens, is_real, (order % tokens, is_real & (order // tokens == self.size - 1), tokens)


class HighThroughput(_Buffer):
    capture = None

    def get_dispatch_layout(self, num_experts, **_):
        return None, None, num_experts, None, None

    def dispatch(self, x, topk_idx, topk_weights, num_tokens_per_expert, **_):
        ids, held = self._local(topk_idx, num_tokens_per_expert)
        order = (ids >= 0).any(1).nonzero()[:, 0]
        rows, is_real, handle = self._rows(order, order >= 0, len(topk_idx))
        counts = [int((ids == expert).sum()) for expert in range(held)]
        return _take(x, rows, is_real), ids[order], topk_weights[rows], counts, handle, _DONE

    def combine(self, x, handle, **_):
        return _returned(x, *handle), None, _DONE


class Elastic(_Buffer):
    """DeepEP v2's. It leaves valid ids in the spare rows, which vLLM overwrites."""

    def dispatch(self, x, topk_idx, topk_weights, num_experts, do_expand, **_):
        ids, held = self._local(topk_idx, num_experts)
        if do_expand:
            slots = ids.flatten().where(ids.flatten() >= 0, held).sort(stable=True)
            order, is_real = slots.indices // ids.shape[1], slots.values < held
            weights = topk_weights.flatten()[slots.indices % topk_weights.numel()].where(is_real, math.nan)
        else:
            is_real, order = (ids >= 0).any(1).sort(descending=True, stable=True)
            weights = _take(topk_weights, order % len(topk_idx), is_real)
        rows, is_real, back = self._rows(order, is_real, len(topk_idx))
        counts = (ids.flatten() == torch.arange(held, device=ids.device)[:, None]).sum(1)
        handle = SimpleNamespace(
            back=back,
            expert_alignment=1,
            psum_num_recv_tokens_per_expert=counts.cumsum(0).int(),
            psum_num_recv_tokens_per_scaleup_rank=is_real.sum().int()[None],
        )
        return _take(x, rows, is_real), ids[order].where(is_real[:, None], 0), weights, handle, _DONE

    def combine(self, x, handle, **_):
        return _returned(x, *handle.back), None, _DONE


class LowLatency(_Buffer):
    def low_latency_dispatch(self, x, topk_idx, max_tokens, experts, use_fp8, **_):
        ids, held = self._local(topk_idx, experts)
        chosen = (ids == torch.arange(held, device=x.device)[:, None, None]).any(2)
        chosen = torch.nn.functional.pad(chosen, (0, max_tokens * self.size - len(ids)))
        is_real, order = chosen.sort(dim=1, descending=True, stable=True)
        rows, is_real, handle = self._rows(order, is_real, len(x))
        received = _take(quantise(x) if use_fp8 else x, rows, is_real)
        if use_fp8:
            # An expert's scales are column-major.
            received = received[0], received[1].mT.contiguous().mT
        return received, is_real.sum(1).int(), handle, None, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out, **_):
        tokens, is_ours, count = handle
        experts = self.rank * len(x) + torch.arange(len(x), device=x.device)[:, None, None]
        gates = topk_weights[tokens].where(topk_idx[tokens] == experts, 0).sum(2, keepdim=True)
        out.copy_(_returned((x.double() * gates).flatten(0, 1), tokens.flatten(), is_ours.flatten(), count))
        return None, None, lambda: None


_BUFFERS = {"deepep_high_throughput": HighThroughput, "deepep_low_latency": LowLatency, "deepep_v2": Elastic}


@functools.cache
def _deep_ep_steps():
    """vLLM imports these only where DeepEP is installed."""
    sys.modules["deep_ep"] = mock.MagicMock()
    try:
        ht, ll, v2 = (
            importlib.import_module(f"{FUSED_MOE}.prepare_finalize.deepep_{name}")
            for name in ("ht", "ll", "v2")
        )
    finally:
        del sys.modules["deep_ep"]
    # DeepEP is compiled for models' real widths.
    ll.DeepEPLLPrepareAndFinalize.SUPPORTED_HIDDEN_SIZES = [256, 512]
    names = {
        ht: ["DeepEPHTPrepareAndFinalize"],
        ll: ["DeepEPLLPrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"],
        v2: ["DeepEPV2PrepareAndFinalize"],
    }
    return {name: getattr(module, name) for module in names for name in names[module]}


def _global_ids(ids, received, first, _experts):
    is_real = torch.arange(len(ids))[:, None] < received[-1]
    return (ids + first).where(is_real & (ids >= 0), -1)


@contextlib.contextmanager
def as_data_parallel_rank(back_end, config, rank, size):
    from vllm import distributed
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    def gather(*tensors, is_sequence_parallel, extra_tensors):
        repeated = [torch.cat([each] * size) for each in (*tensors, *(extra_tensors or ()))]
        return (*repeated[:3], repeated[3:]) if extra_tensors else repeated

    parallel = config.parallel_config
    parallel.data_parallel_size, parallel.data_parallel_rank, parallel.all2all_backend = size, rank, back_end
    manager = SimpleNamespace(
        rank=rank,
        world_size=size,
        dp_world_size=size,
        get_handle=lambda arguments: _BUFFERS[back_end](rank, size, arguments),
    )
    names = _deep_ep_steps() | {"get_ep_all2all_manager": lambda: manager}
    patches = [
        claiming(distributed.get_dp_group(), rank, size),
        claiming(
            distributed.get_ep_group(),
            rank,
            size,
            dispatch=gather,
            allocate_combine_input=lambda *_, **__: None,
            combine_into_output=lambda rows, out, **_: out.copy_(rows[-len(out) :]),
        ),
        mock.patch.multiple(f"{FUSED_MOE}.all2all_utils", create=True, **names),
        # Scales as the oracle's, whether or not DeepGEMM is installed.
        mock.patch("vllm.model_executor.layers.quantization.utils.fp8_utils.is_deep_gemm_e8m0_used", bool),
    ]
    if not torch.cuda.is_available():
        patches += [
            mock.patch(f"{FUSED_MOE}.utils.per_token_group_quant_fp8", quantise),
            mock.patch(f"{FUSED_MOE}.prepare_finalize.deepep_v2._globalize_recv_topk_idx", _global_ids),
        ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        init_workspace_manager(config.device_config.device)
        stack.callback(reset_workspace_manager)
        yield
