"""The cache among the keywords of a transformers model, or of one of its layers."""

import inspect
from typing import Any

from transformers.masking_utils import create_causal_mask

# It is `cache` from 5.24 on. Before that, `cache` is continuous batching's, which only the attention reads.
CACHE = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"


def pop_cache(kwargs: dict[str, Any]) -> Any:
    """Every release takes it as `past_key_values` too."""
    return kwargs.pop(CACHE, kwargs.pop("past_key_values", None))
