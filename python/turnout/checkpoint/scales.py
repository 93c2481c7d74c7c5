"""Which of a checkpoint's scales can be applied, and the errors for those that cannot."""

import math
import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from turnout._weights import codes as _codes
from turnout.checkpoint.encodings import FLOATS, KV_SCALES, SCALE_SUFFIXES
from turnout.checkpoint.files import Files

_E4M3_NAN = 127
# They only say how to quantise activations, so 16-bit activations are right without them.
_ACTIVATION_SCALES = rf"\.(input|input_global|activation|output)_scale(_2)?$|{KV_SCALES}"
# The bits of a byte of codes that are not signs.
_MAGNITUDE_BITS = {"fp8": 0x7F, "nvfp4": 0x77}


def _bounds(scales: Tensor) -> tuple[float, float]:
    """The minimum and the maximum, or NaN. One pass over the stored bytes, so that loading stays as fast."""
    if scales.itemsize > 1:
        low, high = scales.aminmax()
    else:
        ends = torch.stack(scales.view(torch.uint8).aminmax())
        # Codes are in the order of their values, up to e4m3's NaN. Its negative values follow.
        is_ordered = scales.dtype != torch.float8_e4m3fn or ends[1] < _E4M3_NAN
        low, high = _codes.scale_values(ends.view(scales.dtype) if is_ordered else scales).aminmax()
    return float(low), float(high)


def all_positive(scales: Tensor) -> bool:
    """Whether all are positive and finite."""
    if scales.numel() == 0 or scales.is_meta:
        return True
    low, high = _bounds(scales)
    return low > 0 and high < math.inf


def check_weight_scales(name: str, scales: Tensor, format: str, codes: Callable[[], Tensor]) -> None:
    """Checks one matrix. 0 is the right scale for a block of zeros, so `codes` may be asked for."""
    low, high = _bounds(scales)
    # Some int4 quantisers put a group's largest value on -8, whatever its sign.
    signed = format == "int4"
    if not (math.isfinite(low) and math.isfinite(high) and (signed or low >= 0)):
        values = _codes.scale_values(scales)
        place = (~values.isfinite() | (values < 0) & (not signed)).nonzero()[0].tolist()
        where = f" at {place}" if values.numel() > 1 else ""
        expected = "finite scales" if signed else "finite scales of 0 or more"
        raise ValueError(f"{name} holds {float(values[tuple(place)]):g}{where}; expected {expected}.")
    if low != 0 or (high != 0 and format != "fp8"):
        return
    lowest, highest = _magnitudes(codes(), format).aminmax()
    if format == "fp8" and highest == _E4M3_NAN:  # A quantiser divided 0 by 0.
        raise ValueError(f"{name} holds 0, and its weight holds NaN; expected zeros under a scale of 0.")
    # Whatever a quantiser makes of a matrix of zeros, it makes the same code of each.
    if high == 0 and lowest != highest:
        raise ValueError(f"{name} is 0 throughout, but its weight is not; expected a positive scale.")


def check_global_scale(
    name: str, stored: Tensor, divides: bool, scales: Tensor, codes: Callable[[], Tensor]
) -> None:
    """Checks one NVFP4 matrix. A matrix of zeros may have a scale of 0, or a divisor of infinity."""
    factor = 1 / stored if divides else stored
    if all_positive(factor):
        return
    if factor != 0 or (_bounds(scales)[1] != 0 and _magnitudes(codes(), "nvfp4").any()):
        kind = "divisor" if divides else "scale"
        raise ValueError(f"{name} is {float(stored):g}; expected a positive, finite {kind}.")


def check_group_index(name: str, groups: Tensor, size: int) -> None:
    """GPTQ's `g_idx`. `size` is 0 for one group."""
    in_order = torch.arange(len(groups), device=groups.device) // (size or len(groups))
    if (groups != in_order).any():
        raise ValueError(
            f"{name} reorders the groups; expected them in turn, "
            "since Turnout does not apply activation order (desc_act)."
        )


def check_symmetric(name: str, zeros: Tensor, middle: int) -> None:
    if (others := zeros[zeros != middle]).numel():
        raise ValueError(
            f"{name} holds a zero point of {int(others[0])}; expected {middle} throughout, "
            "since the config calls the weights symmetric."
        )


def _magnitudes(codes: Tensor, format: str) -> Tensor:
    return codes.view(torch.uint8) & _MAGNITUDE_BITS.get(format, 0xFF)


def is_activation_scale(name: str) -> bool:
    """Of a module, or of a bare parameter, as in `down_proj_input_scale`."""
    return any(
        re.search(_ACTIVATION_SCALES, name[: cut.start()] + "." + name[cut.end() :])
        for cut in re.finditer("[._]", name)
    )


def refuse_unapplied(files: Files, names: Iterable[str]) -> None:
    """Among tensors that transformers reads: it would drop such a scale, and take codes for values."""
    for name in names:
        module, _, suffix = name.rpartition(".")
        if any(f"{module}.{each}" in files.weight_map for each in SCALE_SUFFIXES):
            continue  # Turnout's own reader takes this module.
        if "scale" in suffix and not re.search(_ACTIVATION_SCALES, name):
            raise files.unaccounted(name)
        if suffix == "weight" and (dtype := files.header(name).dtype) not in (*FLOATS, "F64"):
            raise ValueError(
                f"{files.name}: {name} is {dtype}; expected {' or '.join(FLOATS)}, or scales beside it."
            )


def latent_cache_scale(files: Files, prefix: str) -> tuple[str, float] | None:
    """The name and value of the keys' scale under `prefix`. As in vLLM, it serves the whole cached row."""
    for name in files.weight_map:
        if name.startswith(prefix) and name.endswith((".k_scale", ".kv_scale")) and ".indexer." not in name:
            values = _codes.scale_values(files.mapped(name))
            return f"{files.name}: {name}", float(values.max()) if values.numel() else math.nan
    return None
