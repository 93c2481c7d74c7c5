"""The HTTP server: uvicorn, with limits on its connections. It needs the extra `serve`."""

import asyncio
import contextlib
import dataclasses
import functools
import resource
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from turnout._serve.errors import ApiError
from turnout._serve.guard import Access, Guard, UnderWay
from turnout._serve.interface import Engine
from turnout._serve.limits import Limits
from turnout._serve.routes import build_app

# For the model's own files, and for connections that are accepted and not yet counted.
_SPARE_FILES = 256
# asyncio accepts its whole backlog at once, and a few such batches pass before the first is counted.
_ACCEPT_BATCH = 32


class _Connection(H11Protocol):
    """Bounds the time that a client may keep the server waiting. uvicorn does so only between requests."""

    def __init__(self, limits: Limits, waiting: dict["_Connection", asyncio.TimerHandle], **own: Any) -> None:
        """`waiting` holds the connections on which it is the client's turn, the longest waiting first."""
        own["app_state"] = {"connection": self}
        super().__init__(**own)
        self._limits, self._waiting = limits, waiting
        self._answers = 0
        self._is_blocked = self._is_lost = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch()
        if len(self.connections) > self._limits.connections:
            next(iter(self._waiting))._drop(
                ApiError(429, "There are too many connections.", code="rate_limit_exceeded")
            )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._is_lost = True
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_blocked = True
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_blocked = False
        self._watch()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """The request is whole, and it is the server's turn."""
        self._answers += 1
        self._watch()
        try:
            yield
        finally:
            self._answers -= 1
            self._watch()

    def _watch(self) -> None:
        if timer := self._waiting.pop(self, None):
            timer.cancel()
        if not self._is_lost and (self._is_blocked or not self._answers):
            seconds = self._limits.idle_seconds
            late = ApiError(408, f"No whole request came in {seconds} seconds.", code="request_timeout")
            self._waiting[self] = self.loop.call_later(seconds, self._drop, late)

    def _drop(self, error: ApiError) -> None:
        if not self._is_blocked and not self.transport.is_closing():
            body = error.body()
            head = (
                b"HTTP/1.1 %d \r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: %d"
            )
            self.transport.write(head % (error.status, len(body)) + b"\r\n\r\n" + body)
        self.transport.abort()
        self._is_lost = True
        self._watch()


def _connections_allowed(wanted: int) -> int:
    """Each takes a file descriptor, of which a process often starts with 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = max(soft, min(2 * wanted + _SPARE_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return min(wanted, max(files - _SPARE_FILES, files // 2))


class Server(uvicorn.Server):
    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        generation_config: Any,
        name: str,
        access: Access,
        limits: Limits | None = None,
    ) -> None:
        """`name` is the model's id in requests and answers."""
        limits = limits or Limits(engine.context)
        self._limits = dataclasses.replace(limits, connections=_connections_allowed(limits.connections))
        app = build_app(engine, tokenizer, generation_config, name, limits)
        self._requests = UnderWay()
        app.add_middleware(Guard, limits, access, self._requests)
        protocol: Any = functools.partial(_Connection, self._limits, {})
        config = uvicorn.Config(
            app,
            http=protocol,
            loop="asyncio",
            backlog=_ACCEPT_BATCH,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=int(limits.shutdown_seconds) + 2,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._limits.shutdown_seconds, self._requests.interrupt_all)
        await super().shutdown(sockets)
