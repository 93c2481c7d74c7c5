"""Small engines for tests, and a client that gathers a request's outputs."""

import contextlib
import queue
import time
from unittest import mock

import torch

from turnout._layers.paged_batch import Batch
from turnout._serve import runner
from turnout._serve.fallback import GenerateQueue
from turnout._serve.interface import Sampling
from turnout._serve.loop import StepLoop
from turnout._serve.sampling import Draw


class Client:
    def __init__(self, engine, prompt, max_tokens=12, grammar=None, **options):
        self.prompt, self.outputs, self._queue = prompt, [], queue.SimpleQueue()
        self.id = engine.submit(prompt, Sampling(max_tokens, **options), self._queue.put, grammar)

    def next(self):
        self.outputs.append(self._queue.get(timeout=60))
        return self.outputs[-1]

    def wait(self):
        while not self.outputs or self.outputs[-1].finish_reason is None:
            self.next()
        return self

    @property
    def tokens(self):
        assert self.wait().outputs[-1].error is None
        return [output.token for output in self.outputs]


def stepped_logits(paged, ids, steps):
    """Of one request, in steps of these numbers of tokens. Each group of layers has one page for all."""
    ids, logits = ids.to(paged.model.device), []
    pages = torch.arange(len(paged.windows), dtype=torch.int32, device=ids.device)
    for positions in torch.arange(len(ids), device=ids.device).split(steps):
        starts = pages.new_tensor([0, len(positions)])
        batches = [Batch(page.view(1, 1), starts, positions[-1:].int() + 1) for page in pages]
        slots = [page * paged.page_size + positions for page in pages]
        logits.append(paged.logits(ids[positions], positions, batches, slots))
    return torch.cat(logits).cpu().float()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextlib.contextmanager
def running(model, mode="plain", end_tokens=(), cache_tokens=64, max_requests=6, step_tokens=16):
    """In the mode "ahead", each step is launched before the last is read, and decode is padded for graphs.

    Each page is filled with NaN whenever it is handed out, and all must be free in the end.
    """
    with contextlib.ExitStack() as stack:
        if mode == "queue":
            yield stack.enter_context(contextlib.closing(GenerateQueue(model, frozenset(end_tokens), 64)))
            return
        if mode == "ahead":
            stack.enter_context(mock.patch.object(runner, "_GRAPH_BATCHES", (1, 2, 4, 8)))
            stack.enter_context(mock.patch.object(Draw, "is_ready", return_value=False))
            if model.device.type == "cpu":
                stack.enter_context(
                    mock.patch.object(runner, "_capturer", return_value=lambda launch: launch)
                )
        context = min(cache_tokens, model.config.max_position_embeddings)
        engine = StepLoop(model, frozenset(end_tokens), context, cache_tokens, max_requests, 4, step_tokens)
        stack.callback(engine.close)
        take = engine._pool._take

        def take_poisoned():
            page = take()
            for pool in engine._model.pools:
                pool[:, page] = torch.nan
            return page

        for pool in engine._model.pools:
            pool.fill_(torch.nan)
        engine._pool._take = take_poisoned
        yield engine
        eventually(lambda: engine.free_pages == engine.total_pages and engine.stalled_seconds == 0)
        assert engine.waiting == 0


@contextlib.contextmanager
def at_once(engine):
    """Holds the engine back while several requests are submitted."""
    with engine._changed:
        yield
