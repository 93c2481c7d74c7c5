"""The step loop. docs/internals/step-loop.md describes it."""

import math
from typing import Any

import torch

from turnout._serve.pages import PagePool
from turnout._serve.request_state import Request
from turnout._serve.runner import Runner
from turnout._serve.sampling import Draw, PromptScores, random_generator
from turnout._serve.scheduler import Scheduler
from turnout._serve.worker import Worker
from turnout.integrations.transformers.paged_model import PagedModel, layer_groups

# A step stalls every stream for as long as its prefill takes. On a GPU it must outlast its own launches.
_STEP_TOKENS = {"cpu": 512, "cuda": 4096}


class StepLoop(Worker):
    def __init__(
        self,
        model: Any,
        end_tokens: frozenset[int],
        context: int,
        cache_tokens: int,
        max_requests: int,
        page_size: int = 32,
        step_tokens: int | None = None,
    ) -> None:
        """The cache has room for `cache_tokens` in every layer, so a request that runs alone always fits."""
        super().__init__(model, end_tokens, context)
        self.total_pages = len(layer_groups(model.config)) * math.ceil(cache_tokens / page_size)
        self._model = PagedModel(model, self.total_pages, page_size, context)
        self._pool = PagePool(self.total_pages, page_size, self._model.windows)
        self._scheduler = Scheduler(self._pool, step_tokens or _STEP_TOKENS[self._device.type])
        self._max_requests = max_requests
        with torch.no_grad():
            self._runner = Runner(self._model, context, max_requests)
        self._generator = random_generator(self._device)
        self._draw: Draw | None = None
        self._scores: list[PromptScores] = []
        self._start()

    @property
    def free_pages(self) -> int:
        return self._pool.free

    def _running(self) -> list[Request]:
        return list(self._scheduler.running)

    def _step(self) -> None:
        """The last step's tokens are read between this step's forward pass and its sampling.

        The device then always has work, and penalties and grammars still see every token.
        """
        if self._draw is not None and self._draw.is_ready():
            self._collect()
        drawn = {} if self._draw is None else self._draw.rows
        chunks = self._scheduler.schedule(self._oldest(self._max_requests), drawn)
        if not chunks:
            self._collect()
            return
        logits, scored_logits = self._runner.run(chunks, drawn)
        self._collect()
        scored = (chunk for chunk in chunks if chunk.scored)
        self._scores = [
            PromptScores(chunk.request, chunk.scored, rows)
            for chunk, rows in zip(scored, scored_logits, strict=True)
        ]
        if len(logits):
            self._draw = Draw([chunk.request for chunk in chunks if chunk.draws], logits, self._generator)
            self._runner.keep_drawn(self._draw.tokens)
        self._progress()

    def _collect(self) -> None:
        draw, scores, self._draw, self._scores = self._draw, self._scores, None, []
        for each in scores:
            each.finish()
        for request, output in () if draw is None else draw.finish():
            if output.finish_reason is not None:
                self._scheduler.remove(request)
            self._deliver(request, output)

    def _reset(self) -> None:
        for request in self._running():
            self._scheduler.remove(request)
        # The failed step's pages were offered to others before it ran.
        self._pool.forget_prefixes()
