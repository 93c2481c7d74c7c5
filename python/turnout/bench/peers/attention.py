"""Other libraries' attention, on the same queries and keys."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from turnout.bench.attention_workload import LATENT, PAGE_SIZE, Arguments, Work
from turnout.bench.peers.comparison import Variants

_SDPA_BACKENDS = {
    "cuda": {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION},
    "cpu": {"flash": SDPBackend.FLASH_ATTENTION},
}
# FlashMLA's sparse decode takes no fewer heads, so engines pad a rank's queries to this.
_SPARSE_HEADS = 64
_SPARSE_PREFILL_HEADS = (8, 16, 32)
# vLLM allows 32 in a CUDA graph.
_FLASH_DECODE_SPLITS = {"its own splits": 0, "up to 32 splits": 32, "no splits": 1}


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    module: str
    applies: Callable[[Work, torch.device, torch.dtype], bool]
    variants: Callable[[Work, list[Arguments]], Variants]


def _sdpa_applies(work: Work, device: torch.device, dtype: torch.dtype) -> bool:
    return work.operation == "attention" and work.cache == "plain" and work.queries in (1, work.keys)


def _sdpa(work: Work, calls: list[Arguments]) -> Variants:
    """Over keys that were gathered out of their pages beforehand."""

    def unpaged(call: Arguments) -> list[Tensor]:
        caches = (
            call[name][call["block_table"]].flatten(1, 2)[:, : work.keys] for name in ("k_cache", "v_cache")
        )
        return [each.transpose(1, 2) for each in (call["q"].unflatten(0, (work.requests, -1)), *caches)]

    inputs = [unpaged(call) for call in calls]

    def step(number: int) -> Tensor:
        q, k, v = inputs[number % len(inputs)]
        options = {"is_causal": work.queries > 1, "scale": calls[0]["scale"], "enable_gqa": True}
        return (
            torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(0, 1)
        )

    for name, backend in _SDPA_BACKENDS[calls[0]["q"].device.type].items():
        with sdpa_kernel(backend):
            yield f"{name} on unpaged keys", step


def _flash_mla_applies(work: Work, device: torch.device, dtype: torch.dtype) -> bool:
    formats = ("plain",) if work.operation == "mla" else ("plain", "grouped", "e8m0")
    latent = work.operation in ("mla", "sparse_mla") and work.cache in formats
    return latent and device.type == "cuda" and dtype == torch.bfloat16


def _flash_mla(work: Work, calls: list[Arguments]) -> Variants:
    """Its schedule is made once, outside the timed calls, as an engine makes it once for all layers."""
    flash_mla = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    sparse = work.operation == "sparse_mla"
    pads = sparse and not (work.cache == "plain" and work.heads in _SPARSE_PREFILL_HEADS)
    padding = -work.heads % _SPARSE_HEADS if pads else 0
    queries = [
        torch.nn.functional.pad(call["q"], (0, 0, 0, padding)) if padding else call["q"] for call in calls
    ]
    by_request = functools.partial(torch.unflatten, dim=0, sizes=(work.requests, -1))
    schedule, _ = flash_mla.get_mla_metadata()
    sinks = [torch.nn.functional.pad(call["sinks"], (0, padding)) for call in calls if "sinks" in call]

    def step(number: int) -> Tensor:
        q, call = queries[number % len(calls)], calls[number % len(calls)]
        cache = call["cache"][:, :, None]
        if sparse and work.cache == "plain":
            prefilled: Tensor = flash_mla.flash_mla_sparse_fwd(
                q, cache.flatten(0, 1), call["indices"][:, None], call["scale"]
            )[0]
            return prefilled[:, : work.heads]
        options = (
            {"is_fp8_kvcache": True, "indices": by_request(call["indices"])} if sparse else {"causal": True}
        )
        if work.window:
            options |= {
                "attn_sink": sinks[number % len(calls)],
                "topk_length": call["lengths"][:: work.queries],
                "extra_k_cache": call["extra_cache"][:, :, None],
                "extra_indices_in_kvcache": by_request(call["extra_indices"]),
                "extra_topk_length": call["extra_lengths"][:: work.queries],
            }
        batch = call.get("block_table"), call.get("kv_lens")
        out: Tensor = flash_mla.flash_mla_with_kvcache(
            by_request(q), cache, *batch, LATENT, schedule, softmax_scale=call["scale"], **options
        )[0]
        return out.flatten(0, 1)[:, : work.heads]

    yield f"heads padded to {_SPARSE_HEADS}" if padding else "its default", step


def _flash_attention_applies(work: Work, device: torch.device, dtype: torch.dtype) -> bool:
    return work.operation in ("attention", "mla") and work.cache == "plain" and device.type == "cuda"


def _flash_attention(work: Work, calls: list[Arguments]) -> Variants:
    """As vLLM calls it: on paged keys, with MLA's latent as a second query, and an untimed schedule."""
    flash = importlib.import_module("vllm.vllm_flash_attn")

    def tensors(call: Arguments) -> dict[str, Tensor]:
        if work.operation == "attention":
            return {"q": call["q"], "k": call["k_cache"], "v": call["v_cache"]}
        parts = *call["q"].tensor_split([LATENT], -1), *call["cache"][:, :, None].tensor_split([LATENT], -1)
        return dict(zip(("q_v", "q", "v", "k"), parts, strict=True))

    inputs = [tensors(call) | {"block_table": call["block_table"]} for call in calls]
    q, lengths = inputs[0]["q"], calls[0]["kv_lens"]
    batch = {
        "max_seqlen_q": work.queries,
        "max_seqlen_k": work.keys,
        "cu_seqlens_q": calls[0]["query_starts"],
        "causal": True,
    }
    heads = {
        "num_heads_q": work.heads,
        "num_heads_kv": work.kv_heads,
        "headdim": q.shape[-1],
        "headdim_v": work.value_dim,
    }

    def step(options: Arguments, number: int) -> Tensor:
        out: Tensor = flash.flash_attn_varlen_func(
            **inputs[number % len(inputs)],
            **options,
            seqused_k=lengths,
            softmax_scale=calls[0]["scale"],
            fa_version=3,
        )
        return out

    for label, splits in (_FLASH_DECODE_SPLITS if work.queries == 1 else {"no splits": 1}).items():
        options = batch | {"num_splits": splits}
        schedule = flash.get_scheduler_metadata(
            work.requests, **options, **heads, cache_seqlens=lengths, qkv_dtype=q.dtype, page_size=PAGE_SIZE
        )
        yield label, functools.partial(step, options | {"scheduler_metadata": schedule})


PEERS = [
    Peer("SDPA", "torch", _sdpa_applies, _sdpa),
    Peer("FlashMLA", "vllm", _flash_mla_applies, _flash_mla),
    Peer("FlashAttention-3", "vllm", _flash_attention_applies, _flash_attention),
]
