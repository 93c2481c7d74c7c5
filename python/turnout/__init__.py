"""Mixture-of-experts and attention layers for GPUs and CPUs, run straight from their checkpoints' bytes."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnout._layers.mla.layer import MlaAttention as MlaAttention
    from turnout._layers.mla.steps import MlaCache as MlaCache
    from turnout._layers.moe import MoeLayer as MoeLayer
    from turnout._native import __version__ as __version__
    from turnout._ops.attention import attention as attention
    from turnout._ops.attention import explain_attention as explain_attention
    from turnout._ops.attention import explain_mla as explain_mla
    from turnout._ops.attention import explain_rope_attention as explain_rope_attention
    from turnout._ops.attention import explain_sparse_mla as explain_sparse_mla
    from turnout._ops.attention import merge_attention as merge_attention
    from turnout._ops.attention import mla as mla
    from turnout._ops.attention import rope_attention as rope_attention
    from turnout._ops.attention import sparse_mla as sparse_mla
    from turnout._ops.cache import rope_write_mla as rope_write_mla
    from turnout._ops.cache import write_index_cache as write_index_cache
    from turnout._ops.cache import write_kv_cache as write_kv_cache
    from turnout._ops.cache import write_mla_cache as write_mla_cache
    from turnout._ops.indexer import explain_index_top_k as explain_index_top_k
    from turnout._ops.indexer import index_scores as index_scores
    from turnout._ops.indexer import index_top_k as index_top_k
    from turnout._ops.linear import explain_linear as explain_linear
    from turnout._ops.linear import linear as linear
    from turnout._ops.moe import explain as explain
    from turnout._ops.moe import moe as moe
    from turnout._ops.moe import moe_from_logits as moe_from_logits
    from turnout._ops.norm import rms_norm as rms_norm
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
    # The imports above are the one list of them, which this reads.
    _HOMES = {
        alias.name: node.module
        for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("turnout.")
        for alias in node.names
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'turnout' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
