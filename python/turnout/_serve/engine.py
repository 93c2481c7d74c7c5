"""One model under transformers' continuous batching, with what its server leaves out in that mode.

That is each request's own temperature, top_p, seed and stop strings, and the end of work that nobody awaits.
"""

import asyncio
import dataclasses
import json
import math
import random
import types
import uuid
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cli.serving.utils import CBWorkerDeadError, _StreamError
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)

from turnout._serve.responses import Delta, Parser

_PAGE_SIZE = 256
# The scheduler asks for up to this many pages beyond a request's tokens.
_SPARE_PAGES = 2
# Each row of a batch sorts the vocabulary for top_p.
_MAX_REQUESTS_PER_STEP = 128
# A step stalls every stream for as long as its prefill takes.
_MAX_TOKENS_PER_STEP = {"cpu": 512, "cuda": 4096}
_CPU_CACHE_TOKENS = 32768
_MIN_TEMPERATURE = 1e-5


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    stop: Sequence[str]


class _SeededSampler(ContinuousBatchingLogitsProcessor):
    """Draws each row's token by its request's own seed, and makes it the best. With no seed it is greedy."""

    supported_kwargs = {"seed": int}  # noqa: RUF012
    ignored_kwargs = ()

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        def quantile(state: Any) -> float:
            seed = state.logit_processor_kwargs.get("seed")
            return 0.0 if seed is None else 1 - random.Random(f"{seed} {state.position_offset}").random()

        quantiles = [quantile(request.state) for request in requests_with_new_token]
        return torch.tensor(quantiles, dtype=torch.float32, device="cpu").view(torch.int32)

    def __call__(self, scores: Any, tensor_arg: Tensor) -> Any:
        quantiles = tensor_arg[: len(scores), None].view(torch.float32)
        cumulative = scores.softmax(-1).cumsum(-1)
        drawn = (cumulative < quantiles * cumulative[:, -1:]).sum(-1, keepdim=True)
        return scores.scatter_add(-1, drawn, torch.where(quantiles > 0, torch.inf, 0.0))


class Engine:
    def __init__(self, model: Any, tokenizer: Any, cache_tokens: int | None = None) -> None:
        """`cache_tokens` defaults to most of a GPU's free memory."""
        self.model, self.tokenizer = model, tokenizer
        device = model.device.type
        if cache_tokens is None and device == "cpu":
            cache_tokens = _CPU_CACHE_TOKENS
        self.manager = model.init_continuous_batching(
            transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(
                block_size=_PAGE_SIZE,
                num_blocks=cache_tokens and math.ceil(cache_tokens / _PAGE_SIZE) + _SPARE_PAGES,
                max_batch_tokens=_MAX_TOKENS_PER_STEP[device],
                max_requests_per_batch=_MAX_REQUESTS_PER_STEP,
                max_memory_percent=0.8,
            ),
        )
        self.manager.logit_processor = _sampler(model.generation_config)
        # Output that has no handler is that of a request whose cancellation overtook it.
        self.manager.output_router.output_queue = types.SimpleNamespace(put=self._cancel_unclaimed)
        self.manager.warmup()
        held = (self.manager.batch_processor.cache.num_blocks - _SPARE_PAGES) * _PAGE_SIZE
        self.context: int = min(model.config.max_position_embeddings, cache_tokens or held)
        self.end_tokens = _end_tokens(model, tokenizer)
        self.manager.start()

    def _cancel_unclaimed(self, output: Any) -> None:
        if not output.is_finished():
            self.manager.cancel_request(output.request_id)

    def is_alive(self) -> bool:
        return bool(self.manager.is_running())

    def close(self) -> None:
        self.manager.stop(hard_stop=True)


def _sampler(defaults: Any) -> ContinuousBatchingLogitsProcessorList:
    steps = [transformers.TemperatureLogitsWarper(1.0), transformers.TopPLogitsWarper(1.0), _SeededSampler()]
    if defaults.do_sample and defaults.top_k:
        steps.insert(1, transformers.TopKLogitsWarper(defaults.top_k))
    sampler = ContinuousBatchingLogitsProcessorList(transformers.LogitsProcessorList(steps), True)
    sampler.tensors_required = len(steps)
    return sampler


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    stated = model.generation_config.eos_token_id
    tokens = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    if model.config.model_type == "gpt_oss":
        # Its first published generation config left this out, and the model then makes up the tool's answer.
        tokens.append(tokenizer.get_vocab().get("<|call|>"))
    return [token for token in tokens if token is not None]


class Generation:
    """One request, on the event loop. Its queue gets the answer's deltas and then None, or an error."""

    def __init__(
        self, engine: Engine, prompt: list[int], sampling: Sampling, parser: Parser | None, continues: bool
    ) -> None:
        """With `continues`, the text follows the prompt's, as a word's leading space shows."""
        self.sampling = sampling
        self.prompt = prompt
        self.total_tokens = 0
        self.queue: asyncio.Queue[Delta | _StreamError | None] = asyncio.Queue()
        self._engine, self._parser, self._id = engine, parser, uuid.uuid4().hex
        self._text = _Text(
            engine.tokenizer, prompt[-4:] if continues else [], keep_special=parser is not None
        )
        self._held = ""
        self._is_over = False

        manager = engine.manager
        manager.register_result_handler(self._id, self._receive)
        options: dict[str, Any] = {}
        if sampling.temperature >= _MIN_TEMPERATURE:
            options = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed}
        taken = manager.add_request(
            prompt,
            self._id,
            sampling.max_new_tokens,
            streaming=True,
            eos_token_id=engine.end_tokens,
            **options,
        )
        if taken is None:
            self.cancel()
            raise CBWorkerDeadError(f"The model has stopped: {manager.background_thread_status.fatal_error}")

    def generate_streaming(self, *_: Any, **__: Any) -> tuple[asyncio.Queue[Any], "Generation"]:
        """What transformers' handlers ask of a manager: a queue, and something to count and cancel."""
        return self.queue, self

    def cancel(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._engine.manager.output_router.result_handlers.pop(self._id, None)
            self._engine.manager.cancel_request(self._id)

    def _receive(self, output: Any) -> None:
        if self._is_over:
            return
        self._is_over = output.is_finished()
        try:
            if output.error is not None:
                raise RuntimeError(output.error)
            self._take(output.generated_tokens[self.total_tokens :], self._is_over)
        except Exception as error:
            self.cancel()
            # transformers puts this between the quotes of a JSON string as it is.
            self.queue.put_nowait(_StreamError(json.dumps(str(error))[1:-1]))

    def _take(self, tokens: list[int], is_last: bool) -> None:
        ended = False
        for token in tokens:
            self.total_tokens += 1
            ended = token in self._engine.end_tokens
            if not ended and self._add(self._text.step(token)):
                self.cancel()
                return self._finish(whole=False)
        if is_last:
            self._held += self._text.rest()
            self._finish(whole=ended)
        return None

    def _add(self, text: str) -> bool:
        """Passes on what cannot be the start of a stop string, and says whether one came."""
        held, stops = self._held + text, self.sampling.stop
        if found := [held.index(stop) for stop in stops if stop in held]:
            self._held = held[: min(found)]
            return True
        starts = (start for start in range(len(held)) if any(stop.startswith(held[start:]) for stop in stops))
        safe = next(starts, len(held))
        self._held = held[safe:]
        self._emit(held[:safe])
        return False

    def _emit(self, text: str) -> None:
        for delta in [text] if self._parser is None else self._parser.feed(text):
            if delta:
                self.queue.put_nowait(delta)

    def _finish(self, whole: bool) -> None:
        self._emit(self._held)
        for delta in (*(self._parser.finish(whole) if self._parser else ()), None):
            self.queue.put_nowait(delta)


class _Text:
    """Decodes token by token, after those before it, and holds back a character until it is whole.

    tokenizers' DecodeStream would do, but a tokenizer of the checkpoint's own code has none.
    """

    def __init__(self, tokenizer: Any, before: list[int], keep_special: bool) -> None:
        self._tokenizer, self._keep_special = tokenizer, keep_special
        self._before, self._pending = before, list[int]()

    def step(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._before, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        known, whole = (
            self._tokenizer.decode(
                tokens, skip_special_tokens=not self._keep_special, clean_up_tokenization_spaces=False
            )
            for tokens in (self._before, self._before + self._pending)
        )
        return str(whole[len(known) :])
