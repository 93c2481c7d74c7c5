"""AITER's two FP8 types: e4m3fnuz on gfx942, and e4m3fn on later cards."""

import torch

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def card_fp8() -> torch.dtype:
    """What `aiter.dtypes.fp8` is on this machine, and so what an engine means by a cache of plain bytes."""
    if torch.version.hip is None or not torch.cuda.is_available():
        return torch.float8_e4m3fn
    name: str = torch.cuda.get_device_properties(0).gcnArchName
    return torch.float8_e4m3fnuz if name.startswith("gfx94") else torch.float8_e4m3fn
