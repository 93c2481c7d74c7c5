"""Runs a request's choices on the engine, and brings their tokens over to the event loop."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator

from turnout._serve.choice import Choice, Step
from turnout._serve.errors import ApiError, invalid
from turnout._serve.interface import Engine, Output, ParameterError

# The two threads share the GIL. In this time the engine hands over a step's tokens and starts its next step.
_HANDOVER_SECONDS = 0.001


class Mailbox:
    """Wakes the event loop once for each step of the engine, however many requests that has."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._letters = collections.deque[tuple[Generation, int, Output]]()
        self._is_awake = False

    def put(self, generation: "Generation", index: int, output: Output) -> None:
        """From the engine's thread."""
        self._letters.append((generation, index, output))
        if not self._is_awake:
            self._is_awake = True
            with contextlib.suppress(RuntimeError):  # The event loop ends before the engine does.
                self._loop.call_soon_threadsafe(self._loop.call_later, _HANDOVER_SECONDS, self._deliver)

    def _deliver(self) -> None:
        self._is_awake = False
        while self._letters:
            generation, index, output = self._letters.popleft()
            generation.receive(index, output)


class Generation:
    def __init__(self, engine: Engine, choices: list[Choice], n: int) -> None:
        """Each prompt has `n` choices in a row."""
        self._engine, self.choices, self._n = engine, choices, n
        self._ids: list[int] = []
        self._outputs: list[tuple[int, Output]] = []
        self._arrived = asyncio.Event()

    def start(self, mailbox: Mailbox) -> None:
        for index, choice in enumerate(self.choices):
            job, sampling = choice.job, choice.job.sampling
            if sampling.seed is not None:
                sampling = dataclasses.replace(sampling, seed=sampling.seed + index % self._n)
            receive = functools.partial(mailbox.put, self, index)
            try:
                grammar = job.grammar.copy() if job.grammar else None
                self._ids.append(self._engine.submit(job.prompt, sampling, receive, grammar))
            except ParameterError as error:
                raise invalid(error.param, str(error)) from None
            except RuntimeError as error:
                raise ApiError(503, str(error), code="engine_stopped") from None

    def close(self) -> None:
        for request in self._ids:
            self._engine.cancel(request)

    def receive(self, index: int, output: Output) -> None:
        self._outputs.append((index, output))
        self._arrived.set()

    async def steps(self) -> AsyncIterator[list[tuple[int, Step]]]:
        """All that have come since the last, each with its choice's index."""
        running = len(self.choices)
        while running:
            await self._arrived.wait()
            self._arrived.clear()
            outputs, self._outputs, steps = self._outputs, [], []
            for index, output in outputs:
                if (choice := self.choices[index]).is_over:
                    continue
                steps.append((index, choice.take(output)))
                if choice.is_over:
                    running -= 1
                    self._engine.cancel(self._ids[index])
            yield steps

    def usage(self) -> dict[str, object]:
        firsts = self.choices[:: self._n]
        read = sum(len(choice.job.prompt) for choice in firsts)
        written = sum(choice.tokens for choice in self.choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }
