"""Gives each request an id, and leaves one line in the log and a count in the metrics."""

import logging
import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vitpack.server.metrics import Metrics

log = logging.getLogger("vitpack.requests")

_CLIENT_GONE = 499
_PLAIN_ID = re.compile(r"[!#-~]{1,200}")  # visible ASCII without a quote: one word of a line


class Recorder:
    def __init__(self, app: ASGIApp, metrics: Metrics, routes: set[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        start, sent = time.perf_counter(), 0
        status = promised = _CLIENT_GONE

        async def noting(message: Message) -> None:
            nonlocal status, promised, sent
            if "status" in message:
                promised = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            elif not message.get("more_body"):
                status = promised
            sent += len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            seconds = time.perf_counter() - start
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(seconds)
            fields = {
                "id": request_id,
                "client": _word((scope.get("client") or "-")[0]),  # a proxy's header can set it
                "method": _word(scope["method"]),
                "path": _word(scope["path"]),  # without the query, where people put keys
                "status": status,
                "seconds": round(seconds, 4),
                "bytes_sent": sent,
            }
            log.info("request", extra={"fields": fields})


def _word(text: str) -> str:
    return quote(text[:200], safe="/:", errors="replace")
