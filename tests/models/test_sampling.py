"""The sampler on given logits, against transformers' logits processors and OpenAI's formula."""

import collections
import math

import pytest
import torch
import transformers

from models.support import DEVICES
from turnout._serve.interface import Sampling
from turnout._serve.request_state import Request
from turnout._serve.sampling import Draw

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 1.5
ORDER = LOGITS.argsort(descending=True).tolist()
PROMPT, ANSWER = [ORDER[0], ORDER[-1], ORDER[0]], [ORDER[1], ORDER[2], ORDER[1], ORDER[1], ORDER[-2]]
CASES = [
    {"temperature": 0.0, "repetition_penalty": 3.0},
    {"temperature": 1.0},
    {"temperature": 0.5, "seed": 3},
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 2.0, "top_k": 2**40, "top_p": 0.6},
    {"temperature": 2.0, "top_k": 8, "top_p": 0.6},
    {"temperature": 2.0, "top_p": 0.0},
    {"temperature": 2.0, "min_p": 0.4},
    {"temperature": 1.0, "repetition_penalty": 0.5},
    {"temperature": 1.0, "presence_penalty": 1.5},
    {"temperature": 1.0, "frequency_penalty": -0.5, "repetition_penalty": 1.5, "top_k": 9, "min_p": 0.1},
    {"temperature": 1.0, "logit_bias": {ORDER[0]: -100, ORDER[9]: 3}, "top_p": 0.8},
]


def request(grammar=None, **options):
    made = Request(0, PROMPT, Sampling(10**6, **options), print, grammar, frozenset())
    made.tokens.extend(ANSWER)
    return made


def draw(requests, logits, device):
    logits = logits.to(device, copy=True).repeat(len(requests), 1)
    return Draw(requests, logits, torch.Generator(device).manual_seed(0))


def probabilities(sampling):
    history, scores = torch.tensor([PROMPT + ANSWER]), LOGITS[None].clone()
    scores = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(history, scores)
    for token, count in collections.Counter(ANSWER).items():
        scores[0, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    for step in (
        transformers.TemperatureLogitsWarper(sampling.temperature or 1e-6),
        transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = step(history, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cases", [CASES, CASES[3:4] + CASES[5:6]], ids=["all", "no-sort"])
def test_each_row_is_drawn_by_its_own_probabilities(cases, device):
    count, requests = 3000, [request(**case) for case in cases]
    drawn = draw(requests * count, LOGITS, device).tokens.cpu().view(count, -1)
    for each, tokens in zip(requests, drawn.T, strict=True):
        expected, seen = probabilities(each.sampling), tokens.bincount(minlength=len(LOGITS)) / count
        deviations = (expected * (1 - expected) / count).sqrt()
        assert ((seen - expected).abs() <= 4.5 * deviations + (expected > 0) / count).all(), each.sampling


@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_are_the_models_own(device):
    options = {"temperature": 0.3, "logit_bias": {ORDER[5]: 100}, "top_k": 1}
    requests = [request(logprobs=count, **options) for count in (2, None, 0)]
    two, none, zero = (output.logprobs for _, output in draw(requests, LOGITS, device).finish())
    expected = LOGITS.log_softmax(0).tolist()
    assert two.logprob == zero.logprob == pytest.approx(expected[ORDER[5]], abs=1e-5)
    assert two.top == [(token, pytest.approx(expected[token], abs=1e-5)) for token in ORDER[:2]]
    assert (none, zero.top) == (None, [])


class Only:
    def __init__(self, *words):
        self.mask, self.accept = lambda: torch.tensor(words, dtype=torch.int32), lambda _: None


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_may_be_shorter_or_longer_than_the_vocabulary(device):
    masks = Only(-(2**31)), Only(0, 4, -1), None, Only(0)
    outputs = [output for _, output in draw(list(map(request, masks)), LOGITS, device).finish()]
    assert [output.token for output in outputs] == [31, 34, ORDER[0], None]
    assert "no token is allowed" in outputs[3].error


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_no_option_hides_a_logit_that_is_not_finite(value, device):
    logits = LOGITS.clone().index_fill_(0, torch.tensor(ORDER[0]), value)
    requests = [request(), request(Only(1 << ORDER[0] % 30 + 1)), *(request(**case) for case in CASES)]
    reasons = [output.finish_reason for _, output in draw(requests, logits, device).finish()]
    assert reasons == ["error"] * len(requests)
