"""From logits to tokens. Each option costs launches only in a step where some request uses it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from turnout._serve.interface import Logprobs, Output
from turnout._serve.request_state import Request, failure
from turnout._serve.transfer import Download, upload

# Each of a prompt's tokens that is scored takes a row of logits.
MAX_SCORED_TOKENS = 512
_MIN_TEMPERATURE = 1e-5
# Finite, so that a grammar which allows only an end token overrules `min_tokens`.
_TOO_EARLY = -1e32
_NOT_FINITE = "The model's logits are not finite, or no token is allowed."


class PromptScores:
    """The logprobs of some tokens of a prompt, on their way to the host."""

    def __init__(self, request: Request, positions: range, logits: Tensor) -> None:
        self._request, self._count = request, request.sampling.prompt_logprobs or 0
        following = request.tokens[positions.start + 1 : positions.stop + 1].tolist()
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        self._download = Download(
            *_chosen_and_top(logprobs, upload(following, torch.int64, logits.device), self._count)
        )

    def finish(self) -> None:
        for chosen, values, tokens in zip(*self._download.lists(), strict=True):
            self._request.prompt_logprobs.append(Logprobs(chosen, list(zip(tokens, values, strict=True))))
            if math.isnan(chosen):
                self._request.error = _NOT_FINITE


class Draw:
    """One token for each request, on its way to the host."""

    def __init__(self, requests: Sequence[Request], logits: Tensor, generator: torch.Generator) -> None:
        """Overwrites `logits`, which are fp32 and contiguous. The requests' earlier tokens must be known."""
        self.rows = {request: row for row, request in enumerate(requests)}
        counts = [each.sampling.logprobs for each in requests if each.sampling.logprobs is not None]
        logprobs = logits.log_softmax(1) if counts else None
        _penalise(requests, logits)
        _constrain(requests, logits)
        if warm := {row: each for row, each in enumerate(requests) if _temperature(each)}:
            _truncate(warm, logits)
            _add_noise(requests, logits, generator)
        # A NaN anywhere in a row is its maximum.
        best, self.tokens = logits.max(1)
        details = () if logprobs is None else _chosen_and_top(logprobs, self.tokens, max(counts))
        self._download = Download(best, self.tokens, *details)

    def is_ready(self) -> bool:
        return self._download.is_ready()

    def finish(self) -> Iterator[tuple[Request, Output]]:
        """Waits for the tokens, and adds each to its request."""
        for request, best, token, *details in zip(self.rows, *self._download.lists(), strict=True):
            if request.is_over:
                continue
            if request.error or not math.isfinite(best):
                yield request, failure(request.error or _NOT_FINITE)
                continue
            logprobs = None
            if (count := request.sampling.logprobs) is not None:
                chosen, values, tokens = details
                logprobs = Logprobs(chosen, list(zip(tokens, values, strict=True))[:count])
            yield request, request.add(token, logprobs)


def _chosen_and_top(logprobs: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, ...]:
    return logprobs.gather(1, tokens[:, None])[:, 0], *logprobs.topk(min(count, logprobs.shape[1]))


def _temperature(request: Request) -> float:
    return request.sampling.temperature if request.sampling.temperature >= _MIN_TEMPERATURE else 0.0


def _penalise(requests: Sequence[Request], logits: Tensor) -> None:
    """Sparsely, from the tokens themselves, so that the device keeps no state for a request."""
    repeated: list[tuple[int, Any, Any]] = []
    present: list[tuple[int, Any, Any]] = []
    added: list[tuple[int, Any, Any]] = []
    for row, request in enumerate(requests):
        sampling = request.sampling
        if sampling.repetition_penalty != 1:
            repeated.append((row, request.tokens, sampling.repetition_penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            tokens, counts = np.unique(request.tokens[request.prompt_length :], return_counts=True)
            present.append((row, tokens, -sampling.presence_penalty - sampling.frequency_penalty * counts))
        is_early = request.new_tokens < sampling.min_tokens
        if biases := {
            **sampling.logit_bias,
            **dict.fromkeys(request.stop_tokens if is_early else (), _TOO_EARLY),
        }:
            added.append((row, list(biases), list(biases.values())))
    flat = logits.view(-1)
    if repeated:
        places, penalties = _sparse(repeated, logits)
        values = flat[places]
        flat[places] = torch.where(values > 0, values / penalties, values * penalties)
    for entries in filter(None, (present, added)):
        flat.index_add_(0, *_sparse(entries, logits))


def _sparse(entries: list[tuple[int, Any, Any]], logits: Tensor) -> tuple[Tensor, Tensor]:
    """From each (row, tokens, one value or one for each token) to places in the flat logits, and values."""
    places = [row * logits.shape[1] + np.array(tokens, np.int64) for row, tokens, _ in entries]
    values = [np.full(len(tokens), value, np.float32) for _, tokens, value in entries]
    return (
        upload(np.concatenate(places), torch.int64, logits.device),
        upload(np.concatenate(values), torch.float32, logits.device),
    )


def _constrain(requests: Sequence[Request], logits: Tensor) -> None:
    vocab_size, masks = logits.shape[1], {}
    for row, request in enumerate(requests):
        if request.grammar is not None and not request.is_over:
            try:
                if (mask := request.grammar.mask()) is not None:
                    words = np.zeros(math.ceil(vocab_size / 32), np.int32)
                    words[: len(mask)] = mask[: len(words)].numpy()
                    masks[row] = words
            except Exception as error:
                request.error = f"The grammar failed: {error}"
    if masks:
        packed = upload(np.stack(list(masks.values())), torch.int32, logits.device)
        bits = packed[..., None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
        # Adding log(0), unlike filling, keeps a NaN.
        logits.index_add_(
            0, upload(list(masks), torch.int64, logits.device), bits.flatten(1)[:, :vocab_size].float().log_()
        )


def _truncate(warm: dict[int, Request], logits: Tensor) -> None:
    """Each option gives a row a least logit. Only `top_p` without `top_k` sorts the vocabulary."""
    (rows, vocab_size), device = logits.shape, logits.device
    floors = []
    ranked = {
        row: (min(each.sampling.top_k or vocab_size, vocab_size), each.sampling.top_p, _temperature(each))
        for row, each in warm.items()
        if 0 < each.sampling.top_k < vocab_size or each.sampling.top_p < 1
    }
    if ranked:
        chosen, most = upload(list(ranked), torch.int64, device), max(k for k, _, _ in ranked.values())
        top_k, top_p, temperature = upload(list(ranked.values()), torch.float32, device).T[..., None]
        values = _largest(logits[chosen], most)
        beyond = torch.arange(most, device=device) >= top_k
        shares = ((values - values[:, :1]) / temperature).masked_fill_(beyond, -math.inf).softmax(1)
        # The sum may round to 1 before its end.
        beyond |= (shares.cumsum(1) - shares >= top_p) & (top_p < 1)
        least = values.masked_fill(beyond, math.inf).amin(1).minimum(values[:, 0])
        floors.append(logits.new_full((rows,), -math.inf).index_copy_(0, chosen, least))
    gaps = {
        row: _temperature(each) * math.log(each.sampling.min_p)
        for row, each in warm.items()
        if each.sampling.min_p
    }
    if gaps:
        floors.append(
            logits.amax(1) + upload([gaps.get(row, -math.inf) for row in range(rows)], torch.float32, device)
        )
    for floor in floors:
        logits.masked_fill_(logits < floor[:, None], -math.inf)


def _largest(logits: Tensor, count: int) -> Tensor:
    """Each row's, in descending order. NumPy's sort is many times as fast as PyTorch's on the CPU."""
    if logits.is_cpu:
        return torch.from_numpy(np.sort(logits.numpy())[:, ::-1][:, :count].copy())
    return logits.sort(descending=True)[0] if count == logits.shape[1] else logits.topk(count)[0]


def _fill_exponential(noise: Tensor, generator: torch.Generator) -> None:
    """On the CPU, `exponential_` takes its logarithms one at a time."""
    if noise.is_cpu:
        noise.uniform_(generator=generator).clamp_(min=torch.finfo(noise.dtype).tiny).log_().neg_()
    else:
        noise.exponential_(generator=generator)


def _add_noise(requests: Sequence[Request], logits: Tensor, generator: torch.Generator) -> None:
    """With Gumbel noise times the temperature, the largest logit is a sample of the softmax."""
    noise = torch.empty_like(logits)
    if any(request.sampling.seed is None or not _temperature(request) for request in requests):
        _fill_exponential(noise, generator)
    for row, request in enumerate(requests):
        if request.sampling.seed is not None and _temperature(request):
            if request.generator is None:
                request.generator = torch.Generator(logits.device).manual_seed(request.sampling.seed % 2**64)
            _fill_exponential(noise[row], request.generator)
    temperatures = upload([[_temperature(request)] for request in requests], torch.float32, logits.device)
    logits.addcmul_(noise.log_(), temperatures, value=-1)


def random_generator(device: torch.device) -> torch.Generator:
    """For the requests that have no seed."""
    generator = torch.Generator(device)
    generator.seed()
    return generator
