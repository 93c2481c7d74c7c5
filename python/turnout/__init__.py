"""Mixture-of-experts layers for NVIDIA GPUs and CPUs, run straight from the bytes of their checkpoints."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnout._experts import Experts as Experts
    from turnout._explain import Plan as Plan
    from turnout._explain import explain as explain
    from turnout._native import __version__ as __version__
    from turnout._ops import moe as moe
    from turnout._ops import moe_from_logits as moe_from_logits
    from turnout._ops import route as route
    from turnout._quantize import quantize as quantize
    from turnout._weight import Weight as Weight
    from turnout.checkpoint import load_layer as load_layer
    from turnout.integrations.transformers import from_pretrained as from_pretrained
    from turnout.layer import MoeLayer as MoeLayer
else:
    # Names load on first use: `turnout --help` need not wait for PyTorch, and transformers is an extra.
    _HOMES = {
        "Experts": "_experts",
        "MoeLayer": "layer",
        "Plan": "_explain",
        "Weight": "_weight",
        "__version__": "_native",
        "explain": "_explain",
        "from_pretrained": "integrations.transformers",
        "load_layer": "checkpoint",
        "moe": "_ops",
        "moe_from_logits": "_ops",
        "quantize": "_quantize",
        "route": "_ops",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'turnout' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"turnout.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
