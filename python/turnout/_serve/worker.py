"""The thread and the queue that both engines have."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from turnout import _native
from turnout._serve.interface import Grammar, Output, Receiver, Sampling
from turnout._serve.request_state import Request, check, failure

_log = logging.getLogger(__name__)


class Worker:
    """An `Engine`, given `_step`. A subclass calls `_start` once it is ready."""

    def __init__(self, model: Any, end_tokens: frozenset[int], context: int) -> None:
        self.context, self.end_tokens = context, end_tokens
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self._device: torch.device = model.device
        self._open: dict[int, Request] = {}
        """The unfinished requests, oldest first."""
        self._ids = itertools.count()
        self._changed = threading.Condition()
        self._is_closed = False
        self._last_progress: float | None = None
        """None while the thread waits for a request."""
        self._thread = threading.Thread(target=self._run, name="turnout-engine", daemon=True)

    def submit(
        self, prompt: Sequence[int], sampling: Sampling, receive: Receiver, grammar: Grammar | None = None
    ) -> int:
        check(prompt, sampling, self.context, self.vocab_size)
        with self._changed:
            if self._is_closed:
                raise RuntimeError("The engine has stopped.")
            request = Request(next(self._ids), prompt, sampling, receive, grammar, self.end_tokens)
            self._open[request.id] = request
            self._changed.notify()
        return request.id

    def cancel(self, request: int) -> None:
        with self._changed:
            if request in self._open:
                self._open.pop(request).is_over = True

    @property
    def waiting(self) -> int:
        with self._changed:
            return len(self._open) - sum(not request.is_over for request in self._running())

    @property
    def stalled_seconds(self) -> float:
        if self._is_closed:
            return math.inf
        last = self._last_progress
        return 0.0 if last is None else time.monotonic() - last

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start(self) -> None:
        # Beside the idle OpenMP team that loaded the model, the engine's own would sleep after every kernel.
        _native.release_team()
        self._thread.start()

    def _step(self) -> None:
        """Does some work, and calls `_progress` if that got anywhere."""
        raise NotImplementedError

    def _running(self) -> list[Request]:
        """Those that hold memory on the device. Any thread may ask."""
        raise NotImplementedError

    def _reset(self) -> None:
        """After a step has failed, forgets the running requests."""
        raise NotImplementedError

    def _oldest(self, count: int) -> list[Request]:
        with self._changed:
            return list(itertools.islice(self._open.values(), count))

    def _progress(self) -> None:
        self._last_progress = time.monotonic()

    def _deliver(self, request: Request, output: Output) -> None:
        if request.is_over:
            return
        if output.finish_reason is not None:
            self.cancel(request.id)
        try:
            request.receive(output)
        except Exception:
            _log.exception("A request's receiver failed, so the request is cancelled.")
            self.cancel(request.id)

    def _run(self) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            with torch.no_grad():
                while self._wait_for_work():
                    try:
                        self._step()
                    except Exception as error:
                        self._recover(error)
        finally:
            with self._changed:
                self._is_closed = True
            self._fail(self._oldest(len(self._open)), "The engine has stopped.")

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not (self._open or self._running() or self._is_closed):
                self._last_progress = None
                self._changed.wait()
            if self._last_progress is None:
                self._progress()
            return not self._is_closed

    def _recover(self, error: Exception) -> None:
        """A step that runs out of memory, say, costs only its own requests."""
        _log.error("A step failed, and so did its requests.", exc_info=error)
        self._fail(self._running() or self._oldest(1), f"The model failed: {type(error).__name__}: {error}")
        if self._device.type == "cuda":
            # After a kernel's fault this raises too, which stops the engine.
            torch.cuda.synchronize()

    def _fail(self, requests: list[Request], message: str) -> None:
        self._reset()
        for request in requests:
            self._deliver(request, failure(message))
