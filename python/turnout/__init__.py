"""Mixture-of-experts and attention layers for GPUs and CPUs, run straight from their checkpoints' bytes."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnout._layers.mla import MlaAttention as MlaAttention
    from turnout._layers.mla import MlaCache as MlaCache
    from turnout._layers.moe import MoeLayer as MoeLayer
    from turnout._native import __version__ as __version__
    from turnout._ops.attention import attention as attention
    from turnout._ops.attention import explain_attention as explain_attention
    from turnout._ops.attention import explain_mla as explain_mla
    from turnout._ops.attention import explain_sparse_mla as explain_sparse_mla
    from turnout._ops.attention import merge_attention as merge_attention
    from turnout._ops.attention import mla as mla
    from turnout._ops.attention import sparse_mla as sparse_mla
    from turnout._ops.cache import write_index_cache as write_index_cache
    from turnout._ops.cache import write_kv_cache as write_kv_cache
    from turnout._ops.cache import write_mla_cache as write_mla_cache
    from turnout._ops.indexer import explain_index_top_k as explain_index_top_k
    from turnout._ops.indexer import index_scores as index_scores
    from turnout._ops.indexer import index_top_k as index_top_k
    from turnout._ops.moe import explain as explain
    from turnout._ops.moe import moe as moe
    from turnout._ops.moe import moe_from_logits as moe_from_logits
    from turnout._ops.plan import Plan as Plan
    from turnout._ops.route import route as route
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
        "Plan": "_ops.plan",
        "Weight": "_weights.weight",
        "__version__": "_native",
        "attention": "_ops.attention",
        "explain": "_ops.moe",
        "explain_attention": "_ops.attention",
        "explain_index_top_k": "_ops.indexer",
        "explain_mla": "_ops.attention",
        "explain_sparse_mla": "_ops.attention",
        "from_pretrained": "integrations.transformers",
        "index_scores": "_ops.indexer",
        "index_top_k": "_ops.indexer",
        "load_attention": "checkpoint",
        "load_layer": "checkpoint",
        "merge_attention": "_ops.attention",
        "mla": "_ops.attention",
        "moe": "_ops.moe",
        "moe_from_logits": "_ops.moe",
        "quantize": "_weights.quantize",
        "route": "_ops.route",
        "sparse_mla": "_ops.attention",
        "write_index_cache": "_ops.cache",
        "write_kv_cache": "_ops.cache",
        "write_mla_cache": "_ops.cache",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'turnout' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"turnout.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
