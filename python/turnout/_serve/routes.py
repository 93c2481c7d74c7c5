"""OpenAI's routes over one engine. They run behind `Guard`, which reads the body and reports errors."""

import asyncio
import concurrent.futures
import functools
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from turnout._serve import requests
from turnout._serve.choice import Choice
from turnout._serve.errors import ApiError
from turnout._serve.generation import Generation, Mailbox
from turnout._serve.interface import Engine
from turnout._serve.jobs import Job, Jobs
from turnout._serve.limits import Limits
from turnout._serve.responses import Writer
from turnout._serve.vocabulary import Vocabulary


class _EventStream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """`Guard` watches for the client's leaving."""
        await self.stream_response(send)


def build_app(engine: Engine, tokenizer: Any, generation_config: Any, name: str, limits: Limits) -> FastAPI:
    """`name` is the model's id in requests and answers."""
    vocabulary = Vocabulary(tokenizer)
    jobs = Jobs(engine, vocabulary, generation_config, name, limits)
    # One request at a time, which bounds the memory that parsing and tokenising take.
    reader = concurrent.futures.ThreadPoolExecutor(1, "turnout-requests")
    mailbox = functools.cache(Mailbox)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "turnout",
        "max_model_len": engine.context,
    }
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    @app.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> Response:
        refusal = ApiError(
            error.status_code, f"{error.detail}: {http.method} {http.url.path}", code="unknown_url"
        )
        return Response(refusal.body(), error.status_code, error.headers, "application/json")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if engine.stalled_seconds > limits.stall_seconds:
            message = f"The model has stopped, or has made no progress for {limits.stall_seconds} seconds."
            raise ApiError(503, message, code="engine_stopped")
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Response:
        jobs.check_model(wanted)
        return JSONResponse(card)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await answer(http, jobs.completion)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await answer(http, jobs.chat)

    async def answer(http: Request, read: Callable[[bytes], tuple[requests.Request, list[Job]]]) -> Response:
        # A web page can post any other type without the browser asking first.
        if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(
                400, "The body is not a JSON object sent as application/json.", code="invalid_json"
            )
        jobs.check_room()
        request, found = await asyncio.get_running_loop().run_in_executor(reader, read, await http.body())

        # Each of a prompt's log probabilities is held like one more token.
        held = sum(len(job.prompt) * (1 + (job.sampling.prompt_logprobs or 0)) for job in found)
        http.state.cleanup.enter_context(jobs.choices.hold(request.n * len(found)))
        http.state.cleanup.enter_context(jobs.tokens.hold(request.n * held))
        continues = isinstance(request, requests.Completion)
        choices = [
            Choice(job, request.stop, vocabulary, engine.end_tokens, continues)
            for job in found
            for _ in range(request.n)
        ]
        generation = Generation(engine, choices, request.n)
        http.state.cleanup.callback(generation.close)
        generation.start(mailbox())
        writer = Writer(request, generation, vocabulary, name)
        if request.stream:
            return _EventStream(writer.stream(), 200, {"cache-control": "no-cache"}, "text/event-stream")
        return Response(await writer.whole(), media_type="application/json")

    return app
