"""Clients that drop, stall, stop early and send nonsense, against a cache that is far too small."""

import collections
import concurrent.futures
import gc
import json
import random
import time

import psutil
import pytest
import torch

import turnout
from models.test_serve import SIZES, serving_model
from serve.support import CHAT, TEXT, byte_tokenizer, events, raw_request, raw_response, wait_until

CLIENTS, CACHE_TOKENS, IDLE_SECONDS = 12, 256, 1
NONSENSE = [
    b"{",
    b"[]",
    {"prompt": [10**9]},
    {"prompt": "a" * 300},
    {"prompt": "a", "n": -1},
    {"prompt": "a", "x": 1},
]
# Made once: glibc keeps what each client's thread frees, and that would count as the server's memory.
LARGE = [raw_request({"prompt": "a" * size}) for size in (100_000, 2_000_000)]


def visit(site, seed):
    """One client. Returns what it did and the status that it got."""
    draw = random.Random(seed)
    kind = draw.choice(
        ["whole", "stream", "chat", "json", "stop", "drop", "leave", "stall", "bad", "large"] * 3 + ["mute"]
    )
    # Half of the prompts start alike.
    prompt = [1] * draw.choice([0, 64]) + draw.choices(range(256), k=draw.randint(1, 100))
    count, n = draw.randint(1, 24), draw.choice([1, 1, 3])
    body = {"prompt": prompt, "max_tokens": count, "n": n, "ignore_eos": True, "temperature": 1, "seed": seed}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    path = TEXT

    if kind in ("drop", "leave"):
        with site.connect(raw_request(body | {"max_tokens": None, "stream": kind == "drop"})) as connection:
            connection.recv(1) if kind == "drop" else None
            time.sleep(draw.random() / 20)
        return kind, None
    if kind in ("stream", "stall"):
        body |= stream
    elif kind == "chat":
        path, body = (
            CHAT,
            body | stream | {"prompt": None, "messages": [{"role": "user", "content": "<|end|>" * 9}]},
        )
    elif kind == "json":
        body |= {"response_format": {"type": "json_object"}, "logprobs": 2, "echo": True}
    elif kind == "stop":
        letter = site.tokenizer.encode("a")[0]
        body |= {"max_tokens": None, "stop": "a" * count, "logit_bias": {letter: 100}}
    elif kind == "bad":
        body = draw.choice(NONSENSE)

    request = draw.choice(LARGE) if kind == "large" else raw_request(body, path=path)
    with site.connect(request[: draw.randrange(len(request))] if kind == "mute" else request) as connection:
        time.sleep(0.2 if kind == "stall" else 0)
        status, text = raw_response(connection)
    if status != 200:
        assert json.loads(text)["error"]["message"]
        assert status in {"bad": (400, 429), "large": (413, 429), "mute": (408,)}.get(kind, (429,)), text
        return kind, status
    assert kind not in ("bad", "large", "mute")
    answer = events(text)[-1] if body.get("stream") else json.loads(text)
    assert answer["usage"]["completion_tokens"] == n * count
    return kind, status


def live_objects():
    gc.collect()
    return len(gc.get_objects())


@pytest.mark.parametrize("visits", [100, pytest.param(600, marks=pytest.mark.slow)])
def test_soak(saved, visits, caplog, monkeypatch):
    # `turnout serve` bounds oneDNN's cache of kernels, which this process can no longer do.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = turnout.from_pretrained(saved("gpt_oss", **SIZES)[0], device="cpu")
    seen, objects, resident = collections.Counter(), [], []
    with (
        serving_model(model, byte_tokenizer(), CACHE_TOKENS, choices=16, idle_seconds=IDLE_SECONDS) as site,
        concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool,
    ):
        engine, state = site.engine, site.server.server_state
        for start in range(0, 3 * visits, visits):
            seen.update(pool.map(visit, [site] * visits, range(start, start + visits)))
            wait_until(lambda: engine.free_pages == engine.total_pages and not engine.waiting)
            wait_until(lambda: not state.connections and not state.tasks)
            # Nothing of the queue is still taken.
            assert (
                site.send(TEXT, {"prompt": "a", "max_tokens": 1, "n": 16})[0]
                == site.send("/health")[0]
                == 200
            )
            objects.append(live_objects())
            resident.append(psutil.Process().memory_info().rss >> 20)
        # The first round warms up. One object left by each later visit would be too many. asyncio holds up to
        # 100 cancelled timers, and what they refer to, until they are due.
        wait_until(lambda: live_objects() - objects[0] < 2 * visits)
    print(f"{sorted(seen.items(), key=str)}; objects {objects}; MiB {resident}")
    assert {kind for kind, status in seen if status == 200} == {
        "whole",
        "stream",
        "chat",
        "json",
        "stop",
        "stall",
    }
    assert {status for _, status in seen} == {None, 200, 400, 408, 413, 429}
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert resident[2] - resident[0] < 16
