"""The indexer's cache as vLLM and AITER lay it out."""

import torch
from torch import Tensor

SCALE_BYTES = 4
# Turnout reads keys that start at a multiple of this many bytes.
KEY_ALIGNMENT = 16


def split_pages(cache: Tensor, dim: int, fp8: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Views of the keys and the scales in uint8 [pages, page_size, ..., at least dim + 4].

    Whatever that shape suggests, a page holds all its FP8 keys first, and then their fp32 scales.
    """
    pages, page_size = cache.view(len(cache), -1), cache.shape[1]
    keys, scales, _ = pages.tensor_split((page_size * dim, page_size * (dim + SCALE_BYTES)), dim=1)
    return keys.view(fp8).unflatten(1, (page_size, dim)), scales.view(torch.float32)
