"""See `cpu_host`, which vLLM must be able to import before it has a platform."""

import functools
import os
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

from engines import cpu_runner, cpu_sparse


def _quantise_index_queries(q, group, column_major_scales, use_ue8m0):
    scales = (q.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448).log2().ceil().exp2()
    return (q / scales).to(torch.float8_e4m3fn), scales


def _silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _topk_softmax(gates, ids, _, logits, renormalize, bias, is_padding):
    assert bias is None
    assert is_padding is None or not is_padding.any()
    best = logits.float().softmax(1).topk(ids.shape[1])
    ids.copy_(best.indices)
    gates.copy_(best.values / best.values.sum(1, keepdim=True) if renormalize else best.values)


@functools.cache
def _operators():
    library = torch.library.Library("_C", "FRAGMENT")
    for schema, function in {
        "init_cpu_memory_env(int[] nodes)": lambda nodes: None,
        "silu_and_mul(Tensor(a!) out, Tensor x)": _silu_and_mul,
    }.items():
        library.impl(library.define(f"{schema} -> ()"), function, "CompositeExplicitAutograd")
    return library


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        _operators()
        cpu_runner.install()
        torch.ops._moe_C.topk_softmax = _topk_softmax

    @classmethod
    def get_device_communicator_cls(cls):
        return "engines.cpu_communicator.Communicator"

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """The one that needs no Triton."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Undoes the limits of vLLM's own MLA on a CPU."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.block_size
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.block_size = asked
        # A spawned process would take 20 s to import vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        mock.patch("vllm.utils.system_utils.cuda_is_in_bad_fork", return_value=False).start()
        # With this variable, a test gets the routers of a GPU, which Turnout fuses.
        routers = "vllm.model_executor.layers.fused_moe.router.router_factory.current_platform"
        mock.patch(routers, mock.Mock(is_cpu=lambda: "GPU_ROUTERS" not in os.environ)).start()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        if (chosen := get_current_vllm_config().attention_config.mla_prefill_backend) is not None:
            return chosen.get_class()
        return super().get_mla_prefill_backend_cls(mla_selector_config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla:
            from vllm.model_executor.models import deepseek_v2

            deepseek_v2.per_token_group_quant_fp8 = _quantise_index_queries
            cpu_sparse.install()
        if selected_backend is None or not selected_backend.name.startswith("TURNOUT"):
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        return selected_backend.get_path()
