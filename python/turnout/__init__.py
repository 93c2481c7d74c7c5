"""Mixture-of-experts and attention layers for GPUs and CPUs, run straight from their checkpoints' bytes."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnout._attention import attention as attention
    from turnout._attention import explain_attention as explain_attention
    from turnout._attention import explain_mla as explain_mla
    from turnout._attention import explain_sparse_mla as explain_sparse_mla
    from turnout._attention import merge_attention as merge_attention
    from turnout._attention import mla as mla
    from turnout._attention import sparse_mla as sparse_mla
    from turnout._cache import write_index_cache as write_index_cache
    from turnout._cache import write_kv_cache as write_kv_cache
    from turnout._cache import write_mla_cache as write_mla_cache
    from turnout._explain import Plan as Plan
    from turnout._explain import explain as explain
    from turnout._indexer import explain_index_top_k as explain_index_top_k
    from turnout._indexer import index_scores as index_scores
    from turnout._indexer import index_top_k as index_top_k
    from turnout._layers.mla import MlaAttention as MlaAttention
    from turnout._layers.mla import MlaCache as MlaCache
    from turnout._layers.moe import MoeLayer as MoeLayer
    from turnout._native import __version__ as __version__
    from turnout._ops import moe as moe
    from turnout._ops import moe_from_logits as moe_from_logits
    from turnout._ops import route as route
    from turnout._weights.experts import Experts as Experts
    from turnout._weights.quantize import quantize as quantize
    from turnout._weights.weight import Weight as Weight
    from turnout.checkpoint import load_attention as load_attention
    from turnout.checkpoint import load_layer as load_layer
    from turnout.integrations.transformers import from_pretrained as from_pretrained
else:
    # Names load on first use: `turnout --help` need not wait for PyTorch, and transformers is an extra.
    _HOMES = {
        "Experts": "_weights.experts",
        "MlaAttention": "_layers.mla",
        "MlaCache": "_layers.mla",
        "MoeLayer": "_layers.moe",
        "Plan": "_explain",
        "Weight": "_weights.weight",
        "__version__": "_native",
        "attention": "_attention",
        "explain": "_explain",
        "explain_attention": "_attention",
        "explain_index_top_k": "_indexer",
        "explain_mla": "_attention",
        "explain_sparse_mla": "_attention",
        "from_pretrained": "integrations.transformers",
        "index_scores": "_indexer",
        "index_top_k": "_indexer",
        "load_attention": "checkpoint",
        "load_layer": "checkpoint",
        "merge_attention": "_attention",
        "mla": "_attention",
        "moe": "_ops",
        "moe_from_logits": "_ops",
        "quantize": "_weights.quantize",
        "route": "_ops",
        "sparse_mla": "_attention",
        "write_index_cache": "_cache",
        "write_kv_cache": "_cache",
        "write_mla_cache": "_cache",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'turnout' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"turnout.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
