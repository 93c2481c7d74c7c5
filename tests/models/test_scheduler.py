"""The scheduler and its pages, with no model: each slot of a made-up cache holds the text that led to it."""

import random

import pytest

from turnout._serve.interface import Sampling
from turnout._serve.pages import PagePool
from turnout._serve.request_state import Request
from turnout._serve.scheduler import Scheduler

CONTEXT = 30


@pytest.mark.parametrize("seed", range(40))
def test_every_query_finds_its_own_keys_and_every_request_ends(seed):
    draw = random.Random(seed)
    windows = draw.choice([[None], [1], [4], [5, None], [6, 6, None]])
    page_size, step_tokens, runs_ahead = draw.choice([1, 2, 3]), draw.choice([5, 9, 64]), seed % 2
    pages = len(windows) * CONTEXT // page_size
    pool = PagePool(pages, page_size, windows)
    scheduler, cache, scored, in_flight, requests = Scheduler(pool, step_tokens), {}, {}, [], []
    for number in range(30):
        # Two words make many equal pages, after equal and unequal prefixes.
        prompt = draw.choices([0, 1], [4, 1], k=draw.randint(1, CONTEXT - 1))
        count, logprobs = draw.randint(1, CONTEXT - len(prompt)), draw.choice([None, None, 0])
        requests.append(
            Request(number, prompt, Sampling(count, prompt_logprobs=logprobs), print, None, frozenset())
        )

    def collect():
        while in_flight:
            request = in_flight.pop()
            request.is_over |= request.add(draw.randrange(2), None).finish_reason is not None
            expected = 0 if request.sampling.prompt_logprobs is None else request.prompt_length - 1
            assert scored[request] == list(range(expected))

    def slots(chunk):
        for group, window in enumerate(windows):
            first = 0 if window is None else max(0, chunk.positions.start - window + 1)
            for position in range(first, chunk.positions.stop):
                page = chunk.table.pages[group, position // page_size]
                assert page >= 0
                yield position, (page, position % page_size), (group, chunk.request.tokens[: position + 1])

    for _ in range(30 * CONTEXT):
        oldest = [request for request in requests if not request.is_over][:5]
        chunks = scheduler.schedule(oldest, in_flight)
        assert chunks or in_flight or not oldest
        assert sum(len(chunk.positions) for chunk in chunks) <= step_tokens
        collect()
        for chunk in chunks:
            cache |= {slot: text for position, slot, text in slots(chunk) if position in chunk.positions}
        for chunk in chunks:
            assert all(cache[slot] == text for _, slot, text in slots(chunk))
            assert set(chunk.scored) <= set(chunk.positions)
            scored.setdefault(chunk.request, []).extend(chunk.scored)
            in_flight += [chunk.request] * chunk.draws
        if not runs_ahead:
            collect()
        if oldest and draw.random() < 0.03:
            draw.choice(oldest).is_over = True
    assert all(request.is_over for request in requests)
    assert pool.free == pages
