"""What an engine takes and gives. It deals in tokens; text and HTTP are its callers' business."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

MAX_LOGPROBS = 20


class ParameterError(ValueError):
    """A request that is refused. `param` is "prompt" or a field of `Sampling`."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How one request's tokens are chosen. The defaults are greedy, and change no logit."""

    max_tokens: int
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two count the new tokens only."""
    repetition_penalty: float = 1.0
    """This counts the prompt too."""
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    seed: int | None = None
    """Any integer. None takes a random one."""
    min_tokens: int = 0
    """No end token or stop token is drawn until there are this many."""
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    logprobs: int | None = None
    """Asks for each new token's `Logprobs`, with this many of the likeliest."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. With it, `max_tokens` may be 0."""


class Logprobs(NamedTuple):
    """The model's own, before any penalty, bias, mask or temperature."""

    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens first."""


class Output(NamedTuple):
    """One for each new token, in order. The last has a `finish_reason`."""

    token: int | None
    """None after an error, or if `max_tokens` is 0."""
    finish_reason: Literal["stop", "length", "error"] | None = None
    """"stop" means that `token` is an end token or a stop token, even if it is the last allowed."""
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """In the first output only: one for each of the prompt's tokens but its first."""
    cached_tokens: int = 0
    """How many of the prompt's tokens were found in the cache."""
    error: str | None = None


class Grammar(Protocol):
    """One request's constraint. The engine's thread calls it, and an exception fails only that request."""

    def mask(self) -> Tensor | None:
        """The tokens that may come next, or None for all. Once the text is complete, only end tokens may.

        It is int32 on the CPU: bit `t % 32` of word `t // 32` allows token t. None past its end is allowed.
        """

    def accept(self, token: int) -> None:
        """Takes each new token but the last, before the next `mask`."""


Receiver = Callable[[Output], None]


class Engine(Protocol):
    """Any thread may use it."""

    context: int
    """The most tokens in a request's prompt and answer together."""
    vocab_size: int
    end_tokens: frozenset[int]
    total_pages: int

    def submit(
        self, prompt: Sequence[int], sampling: Sampling, receive: Receiver, grammar: Grammar | None = None
    ) -> int:
        """Queues a request and returns its id, or raises `ParameterError` (`RuntimeError` once stopped).

        The engine's thread calls `receive` between steps, so it must return at once.
        """

    def cancel(self, request: int) -> None:
        """Frees the request's pages. An output under way may still arrive. A finished request is ignored."""

    @property
    def free_pages(self) -> int:
        """Those that no request holds."""

    @property
    def waiting(self) -> int:
        """How many requests are queued and not running."""

    @property
    def stalled_seconds(self) -> float:
        """The time since the last progress: 0 while there is no work, and infinite once it has stopped."""

    def close(self) -> None:
        """Stops the thread. Each unfinished request gets an error."""
