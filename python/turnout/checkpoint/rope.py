"""config.json's RoPE settings, plain or YaRN, as transformers reads them."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from turnout.checkpoint.settings import Settings

_KEYS = ("rope_type", "type", "rope_theta")
_YARN_KEYS = (
    *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
    *("attention_factor", "mscale", "mscale_all_dim"),
)


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    """fp32, one for each pair, on the host."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines."""
    score_gain: float = 1.0
    """Multiplies the softmax's scale."""


def read_rope(config: Settings, dim: int) -> Rope:
    given = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    kind = given.choice("rope_type" if "rope_type" in given else "type", ("default", "yarn"), "default")
    config.choice("partial_rotary_factor", (1,), 1)
    base = _above(given if "rope_theta" in given else config, "rope_theta", 10000.0, 1)
    periods = base ** (torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim)
    if kind == "default":
        given.refuse_others(_KEYS)
        return Rope(1 / periods)

    given.refuse_others(_KEYS + _YARN_KEYS)
    longest = config.integer("max_position_embeddings")
    trained = (config if "original_max_position_embeddings" in config else given).integer(
        "original_max_position_embeddings", longest
    )
    factor = _above(given, "factor", longest / trained, 0)

    def pair_with_rotations(rotations: float) -> float:
        return dim * math.log(trained / (rotations * 2 * math.pi)) / (2 * math.log(base))

    first = pair_with_rotations(_above(given, "beta_fast", 32, 0))
    last = pair_with_rotations(_above(given, "beta_slow", 1, 0))
    if given.choice("truncate", (True, False), True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    pairs = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
    kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    rotary, everywhere = given.number("mscale", 0), given.number("mscale_all_dim", 0)
    magnitude = gain(rotary) / gain(everywhere) if rotary and everywhere else gain(1)
    return Rope(frequencies, given.number("attention_factor", magnitude), gain(everywhere) ** 2)


def context_length(config: Any, unstated: int = 1 << 17) -> int:
    """Of a transformers config. Users add RoPE scaling and leave `max_position_embeddings` as it was."""
    longest: int = getattr(config, "max_position_embeddings", unstated)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return longest
    trained = rope.get("original_max_position_embeddings") or longest
    if longest < trained:  # Someone has lowered it on purpose.
        return longest
    return max(longest, int(trained * (rope.get("factor") or 1)))


def _above(settings: Settings, key: str, default: float, bound: float) -> float:
    value = settings.number(key, default)
    if not bound < value < math.inf:
        raise settings.error(key, f"a number above {bound}")
    return value
