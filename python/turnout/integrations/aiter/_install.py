"""Makes Turnout's calls importable as `aiter`, in front of an installed AITER if there is one."""

import importlib
import importlib.machinery
import sys
import types
from typing import Any

import torch

from turnout.integrations.aiter import _guards, _layouts
from turnout.integrations.aiter._fp8 import card_fp8
from turnout.integrations.aiter._moe import QUANT_TYPES

_ROUTERS = (
    *("topk_gating", "grouped_topk", "biased_grouped_topk"),
    *("top_k_per_row_prefill", "top_k_per_row_decode"),
)
_GATES = ("topk_softmax", "topk_sigmoid")
_CACHE = ("concat_and_cache_mla",)
_PLANNER = ("get_mla_metadata_info_v1", "get_mla_metadata_v1", "get_mla_decode_shape_support")
_ENUMS = ("ActivationType", "QuantType")
_SHUFFLES = (
    *("shuffle_weight", "shuffle_weight_a16w4", "moe_shuffle_weight"),
    *("shuffle_scale", "shuffle_scale_a16w4", "moe_shuffle_scale"),
)
_TRITON = {
    "unified_attention": ("unified_attention",),
    "fp8_mqa_logits": ("fp8_mqa_logits",),
    "pa_mqa_logits": ("deepgemm_fp8_paged_mqa_logits", "deepgemm_fp8_paged_mqa_logits_persistent_schedule"),
}
# Parents come before their children.
_MODULES: dict[str, tuple[str, ...]] = {
    "aiter": (*_ENUMS, *_ROUTERS, *_GATES, *_CACHE, *_PLANNER),
    "aiter.fused_moe": ("fused_moe", "fused_topk", "moe_sorting"),
    "aiter.fused_moe_bf16_asm": ("asm_moe_tkw1",),
    "aiter.mla": ("mla_decode_fwd", "mla_prefill_fwd", "get_meta_param"),
    "aiter.mqa_logits": ("mqa_logits",),
    "aiter.paged_mqa_logits": ("paged_mqa_logits",),
    "aiter.ops": (),
    "aiter.ops.attention": _PLANNER,
    "aiter.ops.cache": _CACHE,
    "aiter.ops.enum": _ENUMS,
    "aiter.ops.flydsl": ("flydsl_fp8_mqa_logits",),
    "aiter.ops.flydsl.moe_common": ("GateMode",),
    "aiter.ops.flydsl.topk": (),
    "aiter.ops.flydsl.topk.topk_per_row": ("flydsl_top_k_per_row_decode",),
    "aiter.ops.moe_limits": (),
    "aiter.ops.moe_op": _GATES,
    "aiter.ops.shuffle": _SHUFFLES,
    "aiter.ops.topk": _ROUTERS,
    "aiter.ops.triton": (),
    "aiter.ops.triton.attention": (),
    **{f"aiter.ops.triton.attention.{module}": names for module, names in _TRITON.items()},
    **{f"aiter.ops.triton.{module}": names for module, names in _TRITON.items()},
    "aiter.utility": (),
    "aiter.utility.fp4_utils": ("e8m0_shuffle",),
}
# Calls that differ from another only in which of AITER's kernels they run.
_ALIASES = {"mqa_logits": "fp8_mqa_logits", "flydsl_top_k_per_row_decode": "top_k_per_row_decode"}
_DTYPES = {
    "fp8_e8m0": torch.float8_e8m0fnu,
    "fp4x2": torch.float4_e2m1fn_x2,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "i32": torch.int32,
}


def _is_aiter(name: str) -> bool:
    return name.partition(".")[0] == "aiter"


def _asked_by_aiter() -> bool:
    """AITER imports its shuffles late, for kernels that need them to be real."""
    return _is_aiter(sys._getframe(2).f_globals.get("__name__", ""))


class _Parent(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Python binds each module that it imports to its parent, so none goes unwatched."""
        _watch(value)
        super().__setattr__(name, value)


class _Watched(_Parent):
    """A module of the installed AITER, whose shuffles and kernels are guarded for callers outside it."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return value if name.startswith("__") or _asked_by_aiter() else _guards.guarded(name, value)


def _watch(module: Any) -> None:
    if type(module) is types.ModuleType and _is_aiter(module.__name__):
        module.__class__ = _Watched


class _Overlay(_Parent):
    """One of AITER's modules: Turnout's names, then those of the installed module."""

    def __init__(self, name: str, ours: dict[str, Any], installed: types.ModuleType | None) -> None:
        super().__init__(name)
        vars(self).update(_ours=ours, _installed=installed)
        self.__path__ = getattr(installed, "__path__", [])
        self.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        self.__spec__.submodule_search_locations = list(self.__path__)

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":  # for `import *`, which AITER uses itself
            return [each for each in {*self._ours, *dir(self._installed)} if not each.startswith("_")]
        is_inside = _asked_by_aiter()
        if name in self._ours and not is_inside:
            return self._ours[name]
        if self._installed is None:
            raise AttributeError(f"Turnout has no {self.__name__}.{name}, and AITER is not installed.")
        value = getattr(self._installed, name)
        return value if is_inside else _guards.guarded(name, value)


def _installed_module(name: str) -> types.ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def install() -> None:
    """From now on, `import aiter` in this process gives Turnout's calls. Call it before the engine imports.

    Names that Turnout lacks, and the enums, come from an installed AITER if there is one.
    """
    if isinstance(sys.modules.get("aiter"), _Overlay):
        return
    calls = sys.modules[__package__]
    _layouts.start(is_late="aiter.ops.shuffle" in sys.modules)
    installed = {name: _installed_module(name) for name in _MODULES}
    for name, module in installed.items():
        ours = {each: getattr(calls, _ALIASES.get(each, each)) for each in _MODULES[name]}
        if module is not None:
            ours = {each: value for each, value in ours.items() if not isinstance(value, type)}
            for each in {*_SHUFFLES, "e8m0_shuffle"}.intersection(ours, dir(module)):
                ours[each] = _guards.for_experts_only(ours[each], getattr(module, each))
        elif name == "aiter":
            dtypes = _DTYPES | {"fp8": card_fp8()}
            ours["dtypes"] = types.SimpleNamespace(**dtypes, d_dtypes=dtypes)
        if name == "aiter.ops.moe_limits":
            # vLLM asks this whether `swiglu_limit` is applied, in whichever enum `aiter` gives it.
            enum = getattr(sys.modules["aiter"], "QuantType", None)
            members = (getattr(enum, each.name, each) for each in QUANT_TYPES)
            ours["RUNTIME_SILU_LIMIT_QUANT_TYPES"] = frozenset(members)
        sys.modules[name] = _Overlay(name, ours, module)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, sys.modules[name])
    for module in list(sys.modules.values()):
        _watch(module)
