"""Which tokens of which requests the next step runs. The oldest request always comes first."""

import dataclasses
from collections.abc import Container, Sequence
from typing import NamedTuple

from turnout._serve.pages import PagePool, PageTable
from turnout._serve.request_state import Request
from turnout._serve.sampling import MAX_SCORED_TOKENS


class Chunk(NamedTuple):
    """One request's part of a step."""

    request: Request
    table: PageTable
    positions: range
    scored: range
    """The positions whose logits give the logprobs of the prompt's next tokens."""
    draws: bool
    """Whether it reaches the request's end, and so yields a token."""


@dataclasses.dataclass
class _State:
    table: PageTable
    unscored: range


class Scheduler:
    def __init__(self, pool: PagePool, step_tokens: int) -> None:
        self._pool, self._step_tokens = pool, step_tokens
        self._states: dict[Request, _State] = {}
        self.running: list[Request] = []
        """Those that hold pages, oldest first."""

    def schedule(self, oldest: Sequence[Request], in_flight: Container[Request]) -> list[Chunk]:
        """Only the `oldest` may run. Those `in_flight` have one more token than the host knows."""
        for request in [each for each in self._states if each.is_over]:
            self.remove(request)
        chunks: list[Chunk] = []
        budget, scoring_budget, may_admit = self._step_tokens, MAX_SCORED_TOKENS, True
        for request in oldest:
            is_in_flight = request in in_flight
            if request.is_over or (is_in_flight and request.new_tokens + 1 >= request.sampling.max_tokens):
                continue
            state = self._state(request)
            table, length = state.table, len(request.tokens) + is_in_flight
            if not table.length and not (may_admit and self._admit(request, state)):
                break
            start = table.length
            count = min(length - start, budget, scoring_budget if state.unscored else budget)
            while not self._pool.extend(table, request.tokens, count):
                # It resumes from whatever is still cached by then.
                newest, may_admit = self.running.pop(), False
                self._pool.release(self._states[newest].table)
                if newest is request:
                    return chunks
            scored = state.unscored[: max(0, start + count - state.unscored.start)]
            state.unscored = state.unscored[len(scored) :]
            chunks.append(Chunk(request, table, range(start, start + count), scored, table.length == length))
            budget, scoring_budget = budget - count, scoring_budget - len(scored)
            # An unfinished prompt ends the step, so only the newest running request still needs many pages.
            if table.length < length or not budget or not scoring_budget:
                break
        return chunks

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        if request in self._states:
            self._pool.release(self._states.pop(request).table)

    def _state(self, request: Request) -> _State:
        if request not in self._states:
            sampling = request.sampling
            self._states[request] = _State(
                self._pool.new_table(request.prompt_length + sampling.max_tokens),
                range(0 if sampling.prompt_logprobs is None else request.prompt_length - 1),
            )
        return self._states[request]

    def _admit(self, request: Request, state: _State) -> bool:
        """Only a token that is run has logits. Each running request is left a page to grow into."""
        most_cached = state.unscored.start if state.unscored else len(request.tokens) - 1
        if not self._pool.admit(
            state.table, request.tokens, most_cached, self._step_tokens, len(self.running)
        ):
            return False
        self.running.append(request)
        if not request.new_tokens:
            request.cached_tokens = state.table.length
        return True
