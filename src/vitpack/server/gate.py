"""What every request passes before its route: the key, the queue's bound and the body's limit."""

import asyncio
import hmac
import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vitpack.server.failure import Failure
from vitpack.server.metrics import Metrics
from vitpack.server.settings import Settings

log = logging.getLogger("uvicorn.error")

_UPLOAD_SECONDS = 120
_CLIENT_GONE = 499


class Gate:
    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: Metrics, routes: set[str]
    ) -> None:
        self._app, self._settings, self._metrics, self._routes = app, settings, metrics, routes
        self._admitted = 0
        metrics.in_progress.set_function(lambda: self._admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), _CLIENT_GONE

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(scope)
            handle = self._admit if scope["method"] == "POST" else self._app
            await handle(scope, receive, noting_status)
        except Failure as failure:
            await failure.response()(scope, receive, noting_status)
        except Exception:  # Starlette would answer in plain text, and uvicorn then hang up
            if status != _CLIENT_GONE:
                raise  # the answer has begun
            log.exception("a request failed")
            response = Failure(500, "the server failed; see its log").response()
            await response(scope, receive, noting_status)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start)

    def _check_key(self, scope: Scope) -> None:
        if self._settings.api_key is None or scope["path"] == "/health":
            return
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.encode("latin-1"), self._settings.api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            message = "send the server's key as 'Authorization: Bearer KEY'"
            raise Failure(401, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Before the body is read, so that refused requests take no memory.
        if self._admitted >= self._settings.max_queue:
            raise Failure(
                429, "the queue is full; try again shortly", "queue_full", {"Retry-After": "1"}
            )
        self._admitted += 1
        try:
            if (body := await self._read_body(scope, receive)) is not None:
                await self._run_while_connected(scope, body, receive, send)
        finally:
            self._admitted -= 1

    async def _read_body(self, scope: Scope, receive: Receive) -> Message | None:
        limit, body = self._settings.max_body_mb, bytearray()
        declared = int(Headers(scope=scope).get("content-length", 0))
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                while max(declared, len(body)) <= limit * 1e6:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limit * 1e6:
                        return {"type": "http.request", "body": bytes(body)}
        except TimeoutError:
            raise Failure(408, f"the body took over {_UPLOAD_SECONDS} seconds to arrive") from None
        raise Failure(413, f"the body is over {limit:g} MB; split it, or raise --max-body-mb")

    async def _run_while_connected(
        self, scope: Scope, body: Message, receive: Receive, send: Send
    ) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait(body)
        answering = False

        async def watched(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        work = asyncio.ensure_future(self._app(scope, replay.get, watched))
        gone = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or answering:
                await work
        finally:
            work.cancel()
            gone.cancel()
