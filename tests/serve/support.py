"""A server on loopback, a tokenizer of bytes, and an engine that writes what a test tells it to."""

import contextlib
import dataclasses
import functools
import http.client
import json
import random
import socket
import threading
import time
import types

import openai
import tokenizers
import transformers

from turnout._serve.calls import wide
from turnout._serve.guard import Access
from turnout._serve.interface import Logprobs, Output
from turnout._serve.limits import Limits
from turnout._serve.request_state import check
from turnout._serve.server import Server

CONTEXT = 4000
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
USER = [{"role": "user", "content": "Weather?"}]
PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
SPECIAL = [
    *(f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call", "assistant")),
    *(wide(f"<¦tool~{name}¦>") for name in ("calls~begin", "calls~end", "call~begin", "call~end", "sep")),
]


def byte_tokenizer(template=PLAIN, special=SPECIAL, added=()):
    """A token for each byte, so that characters and most markers arrive in pieces."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(list(special))
    bytewise.add_tokens(list(added))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<|eos|>")
    tokenizer.chat_template = template
    return tokenizer


def allowed(grammar):
    words = grammar.mask().tolist()
    return [token for token in range(32 * len(words)) if words[token // 32] >> token % 32 & 1]


class ScriptedEngine:
    """Writes `script`, a text or tokens, and an end token, all at once. What a grammar forbids is an error.

    With `script` None it writes any tokens that the grammar allows. With `holds` it never finishes.
    """

    context, stalled_seconds = CONTEXT, 0.0

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script, self.holds = tokenizer, script, False
        self.end_tokens = frozenset({tokenizer.eos_token_id, tokenizer.get_vocab().get("<|call|>")} - {None})
        self.vocab_size = max(320, len(tokenizer))
        self.requests, self.open = [], {}

    def submit(self, prompt, sampling, receive, grammar=None):
        check(prompt, sampling, self.context, self.vocab_size)
        self.requests.append(types.SimpleNamespace(prompt=prompt, sampling=sampling))
        self.open[len(self.requests)] = receive
        for output in self._outputs(prompt, sampling, grammar):
            if not (self.holds and output.finish_reason):
                receive(output)
        return len(self.requests)

    def cancel(self, request):
        self.open.pop(request, None)

    def _outputs(self, prompt, sampling, grammar):
        script = iter(
            self.script if isinstance(self.script, list) else self.tokenizer.encode(self.script or "")
        )
        draw = random.Random(sampling.seed)
        for count in range(1, sampling.max_tokens + 1):
            token = next(script, self.tokenizer.eos_token_id)
            if self.script is None:
                token = draw.choice(allowed(grammar))
            elif grammar and token not in allowed(grammar):
                yield Output(None, "error", error=f"The grammar forbids token {count}.")
                return
            is_end = token in self.end_tokens and not sampling.ignore_eos
            reason = "stop" if is_end else "length" if count == sampling.max_tokens else None
            top = [(token, -0.5), (5, -float("inf"))][: sampling.logprobs]
            yield Output(token, reason, None if sampling.logprobs is None else Logprobs(-0.5, top))
            if reason:
                return
            if grammar:
                grammar.accept(token)


@dataclasses.dataclass
class Site:
    engine: object
    tokenizer: object
    server: Server
    port: int

    @functools.cached_property
    def client(self):
        http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
        address = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=address, api_key="-", max_retries=0, http_client=http_client)

    def send(self, path, body=None, **headers):
        """The status and the text, for requests that the client would not send."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            headers = {"Content-Type": "application/json", "Connection": "close"} | headers
            connection.request("GET" if data is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection


def raw_request(body, length=None, path=TEXT):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length or len(data)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data


def raw_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


def events(text):
    *chunks, last = text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


@contextlib.contextmanager
def serving(engine, tokenizer, defaults=None, name="tiny", api_key=None, **limits):
    defaults = defaults or transformers.GenerationConfig()
    access = Access(api_key, "127.0.0.1")
    server = Server(engine, tokenizer, defaults, name, access, Limits(engine.context, **limits))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Site(engine, tokenizer, server, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def chat(client, stream, **options):
    """The reasoning, the content, the calls and the finish reason."""
    options = {"model": "tiny", "messages": USER, **options}
    if stream:
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **options)]
        parts, reason = [chunk.delta for chunk in chunks], chunks[-1].finish_reason
        assert not any(chunk.finish_reason for chunk in chunks[:-1])
    else:
        choice = client.chat.completions.create(**options).choices[0]
        parts, reason = [choice.message], choice.finish_reason
    calls = [call for part in parts for call in part.tool_calls or ()]
    assert len({call.id for call in calls}) == len(calls)
    assert not stream or [call.index for call in calls] == list(range(len(calls)))
    return (
        "".join(getattr(part, "reasoning_content", None) or "" for part in parts),
        "".join(part.content or "" for part in parts),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        reason,
    )


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
