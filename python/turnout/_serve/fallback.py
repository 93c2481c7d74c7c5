"""The engine for a model that cannot use Turnout's pages: `model.generate`, for one request at a time."""

import copy
import math
from typing import Any

import torch
import transformers
from torch import Tensor

from turnout._serve.request_state import Request
from turnout._serve.sampling import MAX_SCORED_TOKENS, Draw, PromptScores, random_generator
from turnout._serve.worker import Worker


class GenerateQueue(Worker):
    total_pages = free_pages = 0

    def __init__(self, model: Any, end_tokens: frozenset[int], context: int) -> None:
        super().__init__(model, end_tokens, context)
        # It shares the weights. The checkpoint's own settings would change the logits before `Draw` saw them.
        self._model = copy.copy(model)
        self._model.generation_config = transformers.GenerationConfig()
        self._generator = random_generator(self._device)
        self._current: list[Request] = []
        self._start()

    def _running(self) -> list[Request]:
        return self._current

    def _reset(self) -> None:
        self._current = []

    def _step(self) -> None:
        self._current = self._oldest(1)
        for request in self._current:
            prompt = torch.tensor([request.tokens.tolist()], device=self._device)
            if request.sampling.prompt_logprobs is not None:
                self._score(request, prompt)
            self._generate(request, prompt)
        self._reset()

    def _score(self, request: Request, prompt: Tensor) -> None:
        for start in range(0, request.prompt_length - 1, MAX_SCORED_TOKENS):
            if request.is_over or self._is_closed:
                return
            positions = range(start, min(start + MAX_SCORED_TOKENS, request.prompt_length - 1))
            result = self._model(prompt[:, : positions.stop], use_cache=False, logits_to_keep=len(positions))
            PromptScores(request, positions, result.logits[0, -len(positions) :]).finish()
            self._progress()

    def _generate(self, request: Request, prompt: Tensor) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            draw = Draw([request], logits.to(torch.float32, copy=True), self._generator)
            for _request, output in draw.finish():
                self._deliver(request, output)
            self._progress()
            return torch.full_like(logits, -math.inf).scatter_(1, draw.tokens[:, None], 0)

        def is_over(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([request.is_over or self._is_closed], device=self._device)

        if not (request.is_over or self._is_closed):
            self._model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=max(1, request.sampling.max_tokens),
                logits_processor=[choose],
                stopping_criteria=[is_over],
            )
