"""The life of one HTTP request: who may send it, how large it may be, and how it ends."""

import asyncio
import contextlib
import dataclasses
import ipaddress
import logging
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnout._serve.errors import ApiError
from turnout._serve.limits import Budget, Limits
from turnout._serve.responses import event

_log = logging.getLogger("turnout.serve")


@dataclasses.dataclass(frozen=True)
class Access:
    api_key: str | None = None
    local_name: str | None = None
    """With it, the Host header must be this name, localhost or a loopback address.

    Otherwise a web page could reach a server on loopback, by pointing a name of its own at it.
    """

    def check(self, path: str, headers: Headers) -> None:
        if self.local_name is not None:
            host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").lower()
            if host not in ("localhost", self.local_name.lower()) and not _is_loopback(host):
                message = f"Host is {host!r}; expected localhost or a loopback address."
                raise ApiError(403, message, code="invalid_host")
        if self.api_key is not None and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong; expected the header 'Authorization: Bearer KEY'."
                raise ApiError(401, message, code="invalid_api_key")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class UnderWay(set[asyncio.Timeout]):
    """A deadline for each request. It has no time until the request is to be interrupted."""

    def interrupt(self, deadline: asyncio.Timeout) -> None:
        if deadline in self and not deadline.expired():
            deadline.reschedule(0)

    def interrupt_all(self) -> None:
        for deadline in self:
            self.interrupt(deadline)


class _Exchange:
    """A request's two channels, and how far each has come."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.has_more_body = True
        self._has_started = False

    async def receive(self) -> Message:
        message = await self._receive()
        self.has_more_body = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        self._has_started = True
        await self._send(message)

    async def fail(self, error: ApiError) -> None:
        body = error.body()
        if self._has_started:
            return await self._send({"type": "http.response.body", "body": event(body) + event(b"[DONE]")})
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers += {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}.get(
            error.status, []
        )
        await self._send({"type": "http.response.start", "status": error.status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
        # Closing in the middle of an upload would reset the connection before the client has read the reason.
        while self.has_more_body and error.status != 503:
            await self.receive()
        return await self._send({"type": "http.response.body"})


class Guard:
    """ASGI middleware. The app gets a whole body, and `state.cleanup` for what must end with the request."""

    def __init__(self, app: ASGIApp, limits: Limits, access: Access, under_way: UnderWay) -> None:
        self._app, self._limits, self._access = app, limits, access
        self._bodies = Budget("bytes of request bodies", limits.all_body_bytes)
        self._under_way = under_way

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(receive, send)
        try:
            with contextlib.ExitStack() as cleanup:
                scope["state"]["cleanup"] = cleanup
                async with asyncio.timeout(None) as deadline:
                    self._under_way.add(deadline)
                    cleanup.callback(self._under_way.remove, deadline)
                    await self._serve(scope, exchange, cleanup, deadline)
            return
        except ApiError as error:
            # A copy, so that what the traceback holds is freed before the wait for the client.
            failure = ApiError(error.status, str(error), error.param, error.code)
        except TimeoutError:
            failure = ApiError(503, "The server is shutting down.", code="shutting_down")
        except Exception as error:
            _log.exception("A request failed.")
            failure = ApiError(500, f"The server failed with {type(error).__name__}.", code="internal_error")
        await exchange.fail(failure)

    async def _serve(
        self, scope: Scope, exchange: _Exchange, cleanup: contextlib.ExitStack, deadline: asyncio.Timeout
    ) -> None:
        headers = Headers(scope=scope)
        self._access.check(scope["path"], headers)
        self._check_size(int(headers.get("content-length", 0)))
        body = bytearray()
        while exchange.has_more_body:
            message = await exchange.receive()
            if message["type"] == "http.disconnect":
                return
            body += message["body"]
            self._check_size(len(body))
            if len(body) > self._limits.small_body_bytes:
                cleanup.enter_context(self._bodies.hold(len(message["body"])))
        cleanup.enter_context(scope["state"]["connection"].answering())
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": bytes(body)})
        body.clear()

        # After the body, all that can come is the client's leaving.
        gone = asyncio.ensure_future(exchange.receive())
        gone.add_done_callback(lambda _: self._under_way.interrupt(deadline))
        cleanup.callback(gone.cancel)
        await self._app(scope, unread.get, exchange.send)

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            message = f"The body is over {self._limits.body_bytes} bytes, more than the context holds."
            raise ApiError(413, message, code="request_too_large")
