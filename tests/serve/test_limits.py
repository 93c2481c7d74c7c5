"""Who may connect, and what a client may take of the server."""

import contextlib
import json
import math
import select
import socket
from unittest import mock

import pytest

from serve.support import CHAT, CONTEXT, TEXT, USER, events, raw_request, raw_response, wait_until
from turnout._serve.interface import Output
from turnout._serve.limits import Limits

LIMITS = Limits(CONTEXT)
SMALL = {"prompt": "a"}


def refusal(response):
    return response[0], json.loads(response[1])["error"]["code"]


@contextlib.contextmanager
def nothing_is_tokenised(site):
    with mock.patch.object(site.tokenizer, "encode", side_effect=AssertionError):
        yield


def test_only_local_names_reach_a_server_on_loopback(scripted):
    site = scripted()
    for host in ("page.example", "localhost.page.example:80", "127.0.0.1.page.example", "192.0.2.1", ""):
        assert refusal(site.send("/v1/models", Host=host)) == (403, "invalid_host")
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]", "[::1]:8000"):
        assert site.send("/v1/models", Host=host)[0] == 200


def test_the_api_key_guards_all_but_health(scripted):
    site = scripted(api_key="secret")
    for headers in ({}, *({"Authorization": each} for each in ("Bearer other", "secret", "Bearer \xe9"))):
        for path, body in [("/v1/models", None), ("/v1/models/tiny", None), (TEXT, SMALL)]:
            assert refusal(site.send(path, body, **headers)) == (401, "invalid_api_key")
    assert site.send("/health")[0] == site.send(TEXT, SMALL, Authorization="Bearer secret")[0] == 200


def test_health_fails_without_progress(scripted):
    site = scripted()
    for site.engine.stalled_seconds, status in [(0, 200), (59, 200), (61, 503), (math.inf, 503)]:
        assert site.send("/health")[0] == status
        with site.connect(b"HEAD /health HTTP/1.0\r\n\r\n") as connection:
            assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_what_is_too_large_is_refused_before_it_is_tokenised(scripted):
    site, long = scripted(), "a" * (LIMITS.prompt_characters + 1)
    with nothing_is_tokenised(site):
        assert refusal(site.send(TEXT, {"prompt": "a" * 8 * LIMITS.body_bytes})) == (413, "request_too_large")
        with site.connect(raw_request(b"", LIMITS.body_bytes + 1)) as unsent:
            assert refusal(raw_response(unsent)) == (413, "request_too_large")
        head = raw_request(b"").replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
        with site.connect(head + (b"10000\r\n" + b" " * 0x10000 + b"\r\n") * 20) as endless:
            assert refusal(raw_response(endless)) == (413, "request_too_large")
        assert refusal(site.send(TEXT, {"prompt": long})) == (413, "context_length_exceeded")
        assert site.send(CHAT, {"messages": [{"role": "user", "content": long}]})[0] == 413
        assert refusal(site.send(TEXT, {"prompt": ["a"] * 9, "n": 128})) == (413, "request_too_large")
        deep = json.loads("[" * 150 + "0," * 2000 + "0" + "]" * 150)
        for body, words in [
            ({"messages": USER * 2049}, "at most 2048"),
            ({"messages": USER, "chat_template_kwargs": {"documents": deep}}, "nested values"),
            ({"messages": [{"role": "user", "content": "<|end|>" * 100_000}]}, "too many markers"),
        ]:
            status, answer = site.send(CHAT, body)
            assert (status, words in answer) == (400, True)
    with mock.patch.object(site.tokenizer, "encode", wraps=site.tokenizer.encode) as encode:
        assert refusal(site.send(TEXT, {"prompt": long[1:]})) == (400, "context_length_exceeded")
    assert [len(call.args[0]) for call in encode.call_args_list] == [1 << 16]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("limits", "body"), [({"choices": 4}, SMALL | {"n": 4}), ({}, {"prompt": [[1] * 2047] * 8, "n": 128})]
)
def test_a_full_queue_refuses_until_its_clients_leave(scripted, limits, body, stream):
    site = scripted("", **limits | {"choices": limits.get("choices", 2000)})
    site.engine.holds = True
    with site.connect(raw_request(body | {"stream": stream})):
        wait_until(lambda: len(site.engine.open) == body["n"] * len(body["prompt"]))
        with nothing_is_tokenised(site):
            assert refusal(site.send(TEXT, SMALL)) == (429, "rate_limit_exceeded")
        assert site.send("/health")[0] == 200
    wait_until(lambda: not site.engine.open)
    site.engine.holds = False
    assert site.send(TEXT, SMALL)[0] == 200


def test_unfinished_uploads_are_bounded_and_shut_out_no_small_request(scripted):
    site, megabyte = scripted(), json.dumps(SMALL).encode().ljust(1 << 20)
    with contextlib.ExitStack() as stack:
        unfinished = raw_request(megabyte[:-1], len(megabyte))
        uploads = [stack.enter_context(site.connect(unfinished)) for _ in range(80)]
        wait_until(lambda: len(select.select(uploads, [], [], 0)[0]) >= 8)
        assert {raw_response(each)[0] for each in select.select(uploads, [], [], 0)[0]} == {429}
        assert site.send(TEXT, SMALL)[0] == 200
    wait_until(lambda: site.send(TEXT, megabyte)[0] == 200)


def test_a_client_that_keeps_the_server_waiting_is_dropped(scripted):
    site = scripted("", idle_seconds=0.3)
    site.engine.holds = True
    with site.connect(raw_request(SMALL)) as patient:
        for sent in (b"", b"POST /v1/comp", raw_request(b"{", 10)):
            with site.connect(sent) as connection:
                assert refusal(raw_response(connection)) == (408, "request_timeout")
        site.engine.open[1](Output(5, "length"))
        assert raw_response(patient)[0] == 200


def test_a_client_that_stops_reading_is_dropped(scripted):
    site = scripted("a" * 3000, idle_seconds=0.3, name="n" * 2000)
    site.engine.holds = True
    with site.connect() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sendall(raw_request(SMALL | {"stream": True, "n": 2}))
        wait_until(lambda: site.engine.requests)
        wait_until(lambda: not site.engine.open)


def test_idle_connections_make_way_for_new_ones(scripted):
    site = scripted("", connections=8)
    site.engine.holds = True
    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(site.connect(raw_request(SMALL)))
        wait_until(lambda: site.engine.open)
        idle = [stack.enter_context(site.connect()) for _ in range(40)]
        assert site.send("/health")[0] == 200
        assert [raw_response(each)[0] for each in idle[:33]] == [429] * 33
        site.engine.open[1](Output(5, "length"))
        assert raw_response(busy)[0] == 200


def test_a_shutdown_ends_each_request_with_an_error_object(scripted):
    site = scripted("fine", shutdown_seconds=0.1)
    site.engine.holds = True
    with (
        site.connect(raw_request(b"{", 10)) as upload,
        site.connect(raw_request(SMALL)) as whole,
        site.connect(raw_request(SMALL | {"stream": True})) as stream,
    ):
        wait_until(lambda: len(site.engine.open) == 2)
        site.server.should_exit = True
        assert refusal(raw_response(whole)) == refusal(raw_response(upload)) == (503, "shutting_down")
        assert events(raw_response(stream)[1])[-1]["error"]["code"] == "shutting_down"
    assert not site.engine.open
