"""See `cpu_host`, which vLLM must be able to import before it has a platform."""

import functools

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)


def _fill_slots(query_starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(query_starts.diff())
    positions = positions[: len(requests)]
    slots[: len(requests)] = (
        block_table[requests, positions // block_size] * block_size + positions % block_size
    )
    slots[len(requests) :] = -1


def _quantise_index_queries(q, group, column_major_scales, use_ue8m0):
    scales = (q.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448).log2().ceil().exp2()
    return (q / scales).to(torch.float8_e4m3fn), scales


def _silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


@functools.cache
def _operators():
    library = torch.library.Library("_C", "FRAGMENT")
    for schema, function in {
        "init_cpu_memory_env(int[] nodes)": lambda nodes: None,
        "compute_slot_mapping_kernel_impl(Tensor a, Tensor b, Tensor c, Tensor(d!) d, int e)": _fill_slots,
        "silu_and_mul(Tensor(a!) out, Tensor x)": _silu_and_mul,
    }.items():
        library.impl(library.define(f"{schema} -> ()"), function, "CompositeExplicitAutograd")
    return library


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        _operators()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        scheduler = vllm_config.scheduler_config
        asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = asked

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla:
            from vllm.model_executor.models import deepseek_v2

            deepseek_v2.per_token_group_quant_fp8 = _quantise_index_queries
            # Without a GPU, vLLM takes this one whatever its config asks for.
            stand_in = "turnout.integrations.vllm.mla.NoPrefill"
            register_mla_prefill_backend(MLAPrefillBackendEnum.FLASH_ATTN, stand_in)
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        ):
            raise ValueError(f"{backend.__name__} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())
