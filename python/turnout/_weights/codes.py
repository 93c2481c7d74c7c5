"""The number codes of the packed formats, as tensor operations on any device."""

import torch
from torch import Tensor

E2M1_MAX = 6.0
E4M3_MAX = 448.0
E8M0_BIAS = 127
INT4_OFFSET = 8


def unpack_nibbles(packed: Tensor) -> Tensor:
    """[N, ...] of any integer dtype to uint8 [N, K], the low nibble of each byte first."""
    pairs = packed.flatten(1).contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def e2m1_codes(values: Tensor) -> Tensor:
    """The nearest code, ties to even, saturating at 6."""
    magnitude = values.abs().clamp_(max=E2M1_MAX)
    # Codes are 0.5 apart below 2, 1 apart below 4 and 2 apart above: the minimum of three straight lines.
    position = torch.minimum(
        (magnitude * 2).round_(), torch.minimum(magnitude.round() + 2, (magnitude / 2).round_() + 4)
    )
    return position.to(torch.uint8) | values.signbit().to(torch.uint8) << 3


def e4m3_codes(values: Tensor) -> Tensor:
    """The nearest code, saturating: a bare cast would overflow to NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def scale_values(scales: Tensor) -> Tensor:
    """Scales of any dtype as fp32. Plain bytes are E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def expand_scales(scales: Tensor, block: tuple[int, int], shape: tuple[int, int]) -> Tensor:
    """One scale per block to one per element. Blocks at the edges may be partial."""
    rows = torch.arange(shape[0], device=scales.device) // block[0]
    columns = torch.arange(shape[1], device=scales.device) // block[1]
    return scales.index_select(1, columns).index_select(0, rows)
