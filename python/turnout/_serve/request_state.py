"""One request inside an engine: its checks, its tokens so far, and when it ends."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Literal

import torch

from turnout._serve.interface import (
    MAX_LOGPROBS,
    Grammar,
    Logprobs,
    Output,
    ParameterError,
    Receiver,
    Sampling,
)

# Logits are fp32.
_HUGE = 1e30


def check(prompt: Sequence[int], sampling: Sampling, context: int, vocab_size: int) -> None:
    if not 0 < len(prompt) <= context:
        raise ParameterError("prompt", f"prompt has {len(prompt)} tokens; expected 1 to {context}.")
    if len(prompt) + sampling.max_tokens > context:
        raise ParameterError(
            "max_tokens",
            f"max_tokens is {sampling.max_tokens}, after a prompt of {len(prompt)} tokens; "
            f"expected at most {context - len(prompt)}, since the context is {context}.",
        )
    for name, least, most in (
        ("max_tokens", 1 if sampling.prompt_logprobs is None else 0, context),
        ("min_tokens", 0, sampling.max_tokens),
        ("temperature", 0, _HUGE),
        ("top_p", 0, 1),
        ("top_k", 0, math.inf),
        ("min_p", 0, 1),
        ("presence_penalty", -2, 2),
        ("frequency_penalty", -2, 2),
        ("repetition_penalty", 1e-3, 1e3),
        ("logprobs", 0, MAX_LOGPROBS),
        ("prompt_logprobs", 0, MAX_LOGPROBS),
    ):
        if (value := getattr(sampling, name)) is not None and not least <= value <= most:
            raise ParameterError(name, f"{name} is {value}; expected {least} to {most}.")
    _check_each("prompt", "token", prompt, 0, vocab_size - 1)
    _check_each("stop_token_ids", "token", sampling.stop_token_ids, 0, vocab_size - 1)
    _check_each("logit_bias", "token", sampling.logit_bias, 0, vocab_size - 1)
    _check_each("logit_bias", "bias", sampling.logit_bias.values(), -100, 100)


def _check_each(param: str, kind: str, values: Iterable[float], least: int, most: int) -> None:
    for value in values:
        if not least <= value <= most:
            raise ParameterError(param, f"{param} has the {kind} {value}; expected {least} to {most}.")


class Request:
    """Only the engine's thread changes it, but for `is_over`."""

    def __init__(
        self,
        number: int,
        prompt: Sequence[int],
        sampling: Sampling,
        receive: Receiver,
        grammar: Grammar | None,
        end_tokens: frozenset[int],
    ) -> None:
        self.id, self.sampling, self.receive, self.grammar = number, sampling, receive, grammar
        self.tokens, self.prompt_length = array("i", prompt), len(prompt)
        self.stop_tokens = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else end_tokens)}
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.generator: torch.Generator | None = None
        self.error: str | None = None
        """Ends the request in place of its next token."""
        self.is_over = False

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    def add(self, token: int, logprobs: Logprobs | None) -> Output:
        sampling = self.sampling
        has_prompt = sampling.prompt_logprobs is not None and not self.new_tokens
        prompt_logprobs = self.prompt_logprobs if has_prompt else None
        if not sampling.max_tokens:
            return Output(None, "length", None, prompt_logprobs, self.cached_tokens)
        self.tokens.append(token)
        reason: Literal["stop", "length"] | None = None
        if token in self.stop_tokens:
            reason = "stop"
        elif self.new_tokens == sampling.max_tokens:
            reason = "length"
        elif self.grammar is not None:
            try:
                self.grammar.accept(token)
            except Exception as error:
                return failure(f"The grammar failed: {error}")
        return Output(token, reason, logprobs, prompt_logprobs, self.cached_tokens)


def failure(message: str) -> Output:
    return Output(None, "error", error=message)
