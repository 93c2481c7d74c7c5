"""What clients may take of the server. docs/reference/limits.md states each figure."""

import contextlib
import dataclasses
from collections.abc import Iterator

from turnout._serve.errors import ApiError


@dataclasses.dataclass(frozen=True)
class Limits:
    context: int
    choices: int = 1024
    """Running or queued. A request has one for each of its prompts, times `n`."""
    connections: int = 2048
    idle_seconds: float = 30
    """To send a whole request, and to take more of an answer."""
    stall_seconds: float = 60
    """Without progress, before /health fails. One step of a large model on the CPU can take half of this."""
    shutdown_seconds: float = 5
    small_body_bytes: int = 1 << 16
    """This much of each body is outside `all_body_bytes`, so that large ones cannot shut others out."""

    @property
    def body_bytes(self) -> int:
        """A token of Cyrillic in JSON's escapes takes about 24 bytes."""
        return (1 << 20) + 32 * self.context

    @property
    def all_body_bytes(self) -> int:
        return max(1 << 26, 2 * self.body_bytes)

    @property
    def prompt_characters(self) -> int:
        """A token of prose or code has about 4."""
        return (1 << 16) + 12 * self.context

    @property
    def all_prompt_tokens(self) -> int:
        return max(1 << 21, 4 * self.context)


@dataclasses.dataclass
class Budget:
    """Something that the requests under way share."""

    what: str
    limit: int
    used: int = 0

    def check(self, amount: int) -> None:
        if amount > self.limit:
            message = f"The request has {amount} {self.what}; expected at most {self.limit}."
            raise ApiError(413, message, code="request_too_large")
        if self.used + amount > self.limit:
            message = f"The server holds {self.used} of at most {self.limit} {self.what}. Try again later."
            raise ApiError(429, message, code="rate_limit_exceeded")

    @contextlib.contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        self.check(amount)
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
