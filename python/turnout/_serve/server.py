"""transformers' OpenAI-compatible server, over one model. It needs the extra `serve`."""

import asyncio
import contextlib
import contextvars
import dataclasses
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import pydantic
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import ReasoningText, ToolCall, _StreamError

from turnout._serve import requests, responses
from turnout._serve.engine import Engine, Generation, Sampling

# transformers' other routes would let any client load or unload models.
_ROUTES = ("/health", "/v1/models", "/v1/completions", "/v1/chat/completions")
# Far more than a token takes in JSON, so that only a body that cannot fit is refused unread.
_BODY_BYTES_PER_TOKEN = 32
_SPARE_BODY_BYTES = 1 << 20

_Request = TypeVar("_Request", bound=requests.Request)
_request_end: contextvars.ContextVar[contextlib.ExitStack] = contextvars.ContextVar("request_end")


def build_app(engine: Engine, name: str) -> FastAPI:
    """`name` is the model's id in requests and answers."""
    served: Any = _Served(engine, name, int(time.time()))
    unused: Any = None
    app: FastAPI = build_server(served, _Chat(served), _Completions(served), unused, unused, served)
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) in _ROUTES]
    app.exception_handler(HTTPException)(lambda _, error: _error(error.status_code, error.detail))
    app.exception_handler(RequestValidationError)(
        lambda *_: _error(400, "The body is not a JSON object sent as application/json.")
    )
    app.add_middleware(_Lifetime, body_limit=_BODY_BYTES_PER_TOKEN * engine.context + _SPARE_BODY_BYTES)
    return app


def _error(status: int, message: str) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": None}})
    return Response(body, status, media_type="application/json")


@dataclasses.dataclass(frozen=True)
class _Lifetime:
    """Bounds a request's body, and ends its work when it ends, as it does if the client goes."""

    app: ASGIApp
    body_limit: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        body, message = bytearray(), dict[str, Any](more_body=True)
        while message.get("more_body"):
            message = dict(await receive())
            body += message.get("body", b"")
            if len(body) > self.body_limit:
                refusal = _error(
                    413, f"The body is over {self.body_limit} bytes, more than the context holds."
                )
                return await refusal(scope, receive, send)
        if message["type"] == "http.disconnect":
            return None

        # The app gets the body and then nothing: what comes next is watched for here.
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": bytes(body)})
        with contextlib.ExitStack() as end:
            _request_end.set(end)
            work = asyncio.ensure_future(self.app(scope, unread.get, send))
            gone = asyncio.ensure_future(receive())
            end.callback(work.cancel)
            end.callback(gone.cancel)
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() else None


@dataclasses.dataclass(frozen=True)
class _Served:
    """What `build_server` asks of its model manager and its generation state, and what the handlers share."""

    engine: Engine
    name: str
    created: int

    def get_gen_models(self) -> list[dict[str, Any]]:
        return [{"id": self.name, "object": "model", "created": self.created, "owned_by": "turnout"}]

    def is_cb_alive(self) -> bool:
        return self.engine.is_alive()

    def shutdown(self) -> None:
        """The engine belongs to whoever made it."""

    def read(self, kind: type[_Request], body: dict[str, Any]) -> _Request:
        try:
            request = kind.model_validate(body)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise HTTPException(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
        if request.model not in (None, self.name):
            raise HTTPException(
                404, f"model is {request.model!r}; expected {self.name!r}, the one served here."
            )
        return request

    def sampling(self, request: requests.Request, prompt: list[int], limit: int | None) -> Sampling:
        """What the request leaves out comes from the model's generation config."""
        model, context = self.engine.model, self.engine.context
        if not prompt:
            raise HTTPException(400, "The prompt has no tokens; expected at least one.")
        if len(prompt) + (limit or 1) > context:
            asked = f" and max_tokens is {limit}" if limit else ""
            raise HTTPException(
                400,
                f"The prompt has {len(prompt)} tokens{asked}; "
                f"expected room for the answer in a context of {context}.",
            )
        vocabulary = model.config.vocab_size
        if unknown := [token for token in prompt if not 0 <= token < vocabulary]:
            raise HTTPException(
                400, f"The prompt holds the token {unknown[0]}; expected 0 to {vocabulary - 1}."
            )
        defaults = model.generation_config
        temperature = _first(defaults.temperature, 1) if defaults.do_sample else 0
        return Sampling(
            max_new_tokens=limit or context - len(prompt),
            temperature=float(_first(request.temperature, temperature)),
            top_p=float(_first(request.top_p, defaults.top_p, 1)),
            seed=_first(request.seed, secrets.randbits(64)),
            stop=request.stop,
        )

    def start(
        self, prompt: list[int], sampling: Sampling, parser: responses.Parser | None, continues: bool
    ) -> Generation:
        generation = Generation(self.engine, prompt, sampling, parser, continues)
        _request_end.get().callback(generation.cancel)
        return generation

    def stream(self, handler: Any, request_id: str, generation: Generation) -> StreamingResponse:
        """transformers' own events, and the closing one that it leaves out."""
        engine, inputs = self.engine, {"input_ids": generation.prompt}
        stock = handler._streaming(
            request_id, engine.model, engine.tokenizer, self.name, inputs, generation.sampling, generation
        )

        async def events() -> AsyncIterator[str]:
            async for event in stock.body_iterator:
                yield event
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type=stock.media_type)

    async def whole(self, generation: Generation) -> tuple[list[responses.Delta], str, dict[str, int]]:
        """The answer's deltas, why it ended, and its usage."""
        deltas = []
        while (delta := await generation.queue.get()) is not None:
            if isinstance(delta, _StreamError):
                raise HTTPException(500, delta.msg)
            deltas.append(delta)
        read, written = len(generation.prompt), generation.total_tokens
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return deltas, "length" if written >= generation.sampling.max_new_tokens else "stop", usage


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


async def _encoded(encode: Any, *arguments: Any, **options: Any) -> list[int]:
    """Off the event loop. A chat template may raise anything at messages that it cannot lay out."""
    try:
        return list(await asyncio.to_thread(encode, *arguments, **options))
    except Exception as error:
        raise HTTPException(
            400, f"The model's tokenizer or chat template refused the input: {error}"
        ) from None


class _Completions(CompletionHandler):
    def __init__(self, served: _Served) -> None:
        self._served = served

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        served = self._served
        request = served.read(requests.Completion, body)
        prompt = request.prompt
        if isinstance(prompt, str):
            prompt = await _encoded(served.engine.tokenizer.encode, prompt)
        generation = served.start(prompt, served.sampling(request, prompt, request.max_tokens), None, True)
        if request.stream:
            return served.stream(self, request_id, generation)
        deltas, reason, usage = await served.whole(generation)
        choice = {"index": 0, "text": "".join(map(str, deltas)), "logprobs": None, "finish_reason": reason}
        heading = {"id": request_id, "object": "text_completion", "created": int(time.time())}
        return JSONResponse({**heading, "model": served.name, "choices": [choice], "usage": usage})


class _Chat(ChatCompletionHandler):
    def __init__(self, served: _Served) -> None:
        self._served = served

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        served, tokenizer = self._served, self._served.engine.tokenizer
        request = served.read(requests.Chat, body)
        if not tokenizer.chat_template:
            raise HTTPException(
                400, "The model has no chat template. Use /v1/completions, or serve it with --chat-template."
            )
        tools = request.offered_tools()
        prompt = await _encoded(
            tokenizer.apply_chat_template,
            [message.for_template() for message in request.messages],
            tools=tools or None,
            add_generation_prompt=True,
            return_dict=False,
            **request.template_variables(),
        )
        sampling = served.sampling(request, prompt, request.max_completion_tokens or request.max_tokens)
        text = tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        parser = responses.parser_for(tokenizer, served.engine.model, text, tools)
        generation = served.start(prompt, sampling, parser, False)
        if request.stream:
            return served.stream(self, request_id, generation)

        deltas, reason, usage = await served.whole(generation)
        calls: Any = [
            {
                "id": f"{request_id}_tool_call_{number}",
                "type": "function",
                "function": dataclasses.asdict(call),
            }
            for number, call in enumerate(delta for delta in deltas if isinstance(delta, ToolCall))
        ]
        content, reasoning = (
            "".join(str(delta) for delta in deltas if type(delta) is kind) for kind in (str, ReasoningText)
        )
        answer = self._build_completion(
            request_id,
            content,
            served.name,
            "tool_calls" if calls else reason,
            usage,  # type: ignore[arg-type]
            calls or None,
            reasoning or None,
        )
        return JSONResponse(answer)
