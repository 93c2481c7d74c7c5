"""Chooses and sizes a model's engine."""

import sys
from typing import Any

import torch

from turnout._serve.fallback import GenerateQueue
from turnout._serve.interface import Engine
from turnout._serve.loop import StepLoop
from turnout.checkpoint.rope import context_length
from turnout.integrations.transformers.paged_model import can_page, has_known_cache, token_bytes

_MAX_REQUESTS = 128
_CPU_CACHE_TOKENS = 32768
# The rest is for a step's activations and logits.
_CACHE_SHARE = 0.8


def start_engine(
    model: Any, tokenizer: Any, cache_tokens: int | None = None, max_requests: int = _MAX_REQUESTS
) -> Engine:
    """`cache_tokens` defaults to most of a GPU's free memory. At most `max_requests` run at once."""
    longest = context_length(model.config.get_text_config())
    if cache_tokens is None and model.device.type == "cpu":
        cache_tokens = _CPU_CACHE_TOKENS
    if not can_page(model):
        return GenerateQueue(model, _end_tokens(model, tokenizer), min(longest, cache_tokens or longest))
    cache_tokens = cache_tokens or min(room_in_tokens(model), max_requests * longest)
    context = min(longest, cache_tokens)
    return StepLoop(model, _end_tokens(model, tokenizer), context, cache_tokens, max_requests)


def room_in_tokens(model: Any) -> int:
    """The largest cache that fits now. The host's memory is taken only as it is written.

    The size of a cache that Turnout's attention does not read is not known.
    """
    if model.device.type == "cpu" or not has_known_cache(model):
        return sys.maxsize
    torch.cuda.empty_cache()
    return int(_CACHE_SHARE * torch.cuda.mem_get_info(model.device)[0] / token_bytes(model))


def _end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    stated = model.generation_config.eos_token_id
    tokens = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    if model.config.model_type == "gpt_oss":
        # Its first published generation config left this out, and the model then makes up the tool's answer.
        tokens.append(tokenizer.get_vocab().get("<|call|>"))
    size = model.config.get_text_config().vocab_size
    return frozenset(token for token in tokens if token is not None and 0 <= token < size)
