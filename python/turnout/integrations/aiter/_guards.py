"""An installed AITER's shuffles and kernels, wrapped so that neither library gets the other's layout."""

import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turnout.integrations.aiter import _layouts
from turnout.integrations.aiter._layouts import Kind, Tiles

_Function = Callable[..., Any]

_SHUFFLE = re.compile(r"_?(moe_|e8m0_|pre)?(shuffle|swizzle|interleave|rearrange)")
_KERNEL = re.compile(r"moe|gemm", re.IGNORECASE)
_TURNOUTS_DTYPES = (
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.uint8,
    torch.float4_e2m1fn_x2,
)


def guarded(name: str, value: Any) -> Any:
    """What a caller outside AITER gets for one of its names."""
    return _guarded(name, value) if isinstance(value, types.FunctionType | type) else value


@functools.cache
def _guarded(name: str, value: Any) -> Any:
    if isinstance(value, type):
        # Such as a layer that takes its weights once.
        if _KERNEL.search(name) and isinstance(vars(value).get("__init__"), types.FunctionType):
            value.__init__ = _kernel(name, vars(value)["__init__"])  # type: ignore[misc]
        return value
    if _SHUFFLE.match(name):
        return _shuffle(name, value)
    # The references in PyTorch take plain weights.
    if (_KERNEL.search(name) or "moe" in str(value.__module__)) and not name.startswith("torch_"):
        return _kernel(name, value)
    return value


def _kernel(call: str, theirs: _Function) -> _Function:
    @functools.wraps(theirs)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            for name, value in (*enumerate(args), *kwargs.items()):
                if isinstance(value, Tensor):
                    _layouts.check_shuffled(
                        call, name if isinstance(name, str) else f"argument {name}", value
                    )
        return theirs(*args, **kwargs)

    return kernel


def _shuffle(name: str, theirs: _Function) -> _Function:
    @functools.wraps(theirs)
    def shuffle(*args: Any, **kwargs: Any) -> Any:
        result = theirs(*args, **kwargs)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor) and all(
                part.untyped_storage() is not each.untyped_storage() for each in given
            ):
                kind: Kind = "scale" if "scale" in name or "e8m0" in name else "weight"
                if name.startswith("interleave") and part.dim() == 2:
                    kind = "bias"
                is_lone = kind == "scale" and len(given) == 1 and part is result
                tiles = _tiles(theirs, args, kwargs, given[0], part) if is_lone else None
                _layouts.note_shuffled(part, kind, tiles)
        return result

    return shuffle


def _tiles(
    theirs: _Function, args: tuple[Any, ...], kwargs: dict[str, Any], plain: Tensor, result: Tensor
) -> Tiles | None:
    """If a sample on the host shows that this call made the tiles that Turnout can undo."""
    if not (plain.dim() == result.dim() == 2 and plain.itemsize == 1):
        return None
    if result.shape[0] % _layouts.TILE_ROWS or result.shape[1] % _layouts.TILE_COLUMNS:
        return None
    generator = torch.Generator().manual_seed(0)
    sample = torch.randint(255, (256, 16), generator=generator, dtype=torch.uint8, device="cpu")
    try:
        shuffled = theirs(
            *(sample if each is plain else each for each in args),
            **{key: sample if each is plain else each for key, each in kwargs.items()},
        )
        is_usual = torch.equal(Tiles(sample.shape, shuffled.shape).undo(shuffled), sample)
    except Exception:  # whatever AITER raises for a shape that it does not take
        return None
    return Tiles(plain.shape, result.shape) if is_usual else None


def for_experts_only(ours: _Function, theirs: _Function) -> _Function:
    """Turnout's shuffle for what is surely for `fused_moe`, and AITER's for what may be for its own GEMMs.

    A matrix of scales may be a linear layer's or all the experts'. `fused_moe` undoes AITER's shuffle of it.
    """
    name, parameters = ours.__name__, list(inspect.signature(ours).parameters)
    real = _shuffle(name, theirs)

    @functools.wraps(ours)
    def shuffle(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        tensor = given.get(parameters[0])
        if not isinstance(tensor, Tensor):
            is_ours = False
        elif "weight" in name:
            is_ours = tensor.dim() != 2 and tensor.dtype in _TURNOUTS_DTYPES and not given.get("use_int4")
        else:
            is_ours = tensor.dim() != 2 or (given.get("experts_cnt") or 1) > 1
        return (ours if is_ours else real)(*args, **kwargs)

    return shuffle
