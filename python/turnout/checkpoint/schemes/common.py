"""What the readers of every library's config share."""

import dataclasses
from collections.abc import Callable

from turnout.checkpoint.encodings import WHOLE, Encoding
from turnout.checkpoint.settings import Settings

KV_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config")
ROW = (1, WHOLE)

Encodings = Callable[[str], tuple[Encoding, ...]]
"""From a module's name to the encodings that the config allows it."""


def with_inputs(encoding: Encoding, inputs: str, scale: str | None = None) -> Encoding:
    """`scale` names the tensor of a static input scale."""
    label = f"{'static' if scale else 'dynamic'} {inputs}"
    if scale is None or inputs == "FP8":
        return dataclasses.replace(encoding, inputs=label, input_scale=scale)
    return dataclasses.replace(encoding, inputs=label, unused=(*encoding.unused, scale, "input_zero_point"))


def read_block(settings: Settings, key: str) -> tuple[int, int]:
    block = settings.items(key, int)
    if len(block) != 2 or min(block) < 1 or block[1] % 32 != 0:
        raise settings.error(key, "[rows, columns], with the columns a multiple of 32")
    return block[0], block[1]


def read_group(settings: Settings, default: int | None = None) -> int:
    """-1 is one group for the whole row."""
    size = settings.integer("group_size", default, low=-1)
    if size != -1 and (size == 0 or size % 32 != 0):
        raise settings.error("group_size", "a multiple of 32")
    return WHOLE if size == -1 else size
