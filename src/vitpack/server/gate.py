"""What every request passes first: its host, its key, and the bounds of queue, memory and time."""

import asyncio
import gc
import hmac
import io
import logging

from prometheus_client import Gauge
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vitpack.server import hosts
from vitpack.server.failure import Failure, busy
from vitpack.server.memory import Ledger, MemoryReservation
from vitpack.server.metrics import Metrics
from vitpack.server.settings import Settings

log = logging.getLogger("uvicorn.error")

_TRANSFER_SECONDS = 120
_SLOWEST_READER = 100_000  # bytes a second, after that time
_WORTH_COLLECTING = 8_000_000  # bytes


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings = app, settings
        self._queue: set[MemoryReservation] = set()
        self._ledger = Ledger(settings.memory_mb * 1e6)
        metrics.in_progress.set_function(lambda: len(self._queue))
        held = Gauge("vitpack_bytes_in_progress", "Held by requests.", registry=metrics.registry)
        held.set_function(lambda: self._ledger.held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        reservation, status = MemoryReservation(self._ledger), None

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            self._queue.discard(reservation)  # a slow reader holds only memory
            await send(message)

        try:
            self._check_host(scope)
            self._check_key(scope)
            if scope["method"] == "POST":
                await self._admit(scope, reservation, receive, watched)
            else:
                await self._app(scope, receive, watched)
        except Exception as error:  # Starlette would answer in plain text, and uvicorn then hang up
            if status is not None:
                raise  # the answer has begun
            if not isinstance(error, Failure):
                log.exception("a request failed")
                error = Failure(500, "the server failed; see its log")
            await error.response()(scope, receive, watched)
        finally:
            self._queue.discard(reservation)
            reservation.close()
            if status != 200 and reservation.peak > _WORTH_COLLECTING:
                # An exception and its frames form a cycle, which would keep the request's items.
                asyncio.get_running_loop().call_soon(gc.collect)

    def _check_host(self, scope: Scope) -> None:
        names, header = self._settings.host_names, Headers(scope=scope).get("host")
        if names is None or header is None:  # a browser always sends one
            return
        if not hosts.is_own(header, [*names, scope["server"][0]]):
            message = (
                f"this server does not answer to the host {header!r:.200}; call it as localhost, "
                "or start it with --proxy-host and that name"
            )
            raise Failure(403, message, "foreign_host")

    def _check_key(self, scope: Scope) -> None:
        if self._settings.api_key is None or scope["path"] == "/health":
            return
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.encode("latin-1"), self._settings.api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            message = "send the server's key as 'Authorization: Bearer KEY'"
            raise Failure(401, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    async def _admit(
        self, scope: Scope, reservation: MemoryReservation, receive: Receive, send: Send
    ) -> None:
        """A request joins the queue once it has arrived, so slow senders cannot fill that."""
        self._check_queue()  # first too, so that most refused requests take no memory
        state = scope.setdefault("state", {})
        state.update(
            reservation=reservation, body=await self._read_body(scope, reservation, receive)
        )
        try:
            if state["body"] is not None:
                self._check_queue()
                self._queue.add(reservation)
                await self._run_while_connected(scope, receive, send)
        finally:
            del state["body"]  # an idle connection keeps its last scope

    def _check_queue(self) -> None:
        if len(self._queue) >= self._settings.max_queue:
            raise busy("the queue is full", "queue_full")

    async def _read_body(
        self, scope: Scope, reservation: MemoryReservation, receive: Receive
    ) -> bytes | None:
        limit, stall = self._settings.max_body_mb, self._settings.stall_seconds
        declared, body = int(Headers(scope=scope).get("content-length", 0)), io.BytesIO()
        try:
            async with asyncio.timeout(max(_TRANSFER_SECONDS, stall)):
                while max(declared, body.tell()) <= limit * 1e6:
                    async with asyncio.timeout(stall):
                        message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    reservation.take(body.write(message.get("body", b"")))
                    if not message.get("more_body") and body.tell() <= limit * 1e6:
                        return body.getvalue()
        except TimeoutError:
            reason = f"the body stalled for {stall:g} seconds, or took {_TRANSFER_SECONDS} in all"
            raise Failure(408, reason, headers={"Connection": "close"}) from None
        raise Failure(413, f"the body is over {limit:g} MB; split it, or raise --max-body-mb")

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, patience, ending = asyncio.get_running_loop(), float(_TRANSFER_SECONDS), False

        async def paced(message: Message) -> None:
            nonlocal patience, ending
            ending = "status" not in message and not message.get("more_body")
            start = loop.time()
            async with asyncio.timeout(patience):
                await send(message)
            patience += len(message.get("body", b"")) / _SLOWEST_READER - (loop.time() - start)

        work = asyncio.ensure_future(self._app(scope, receive, paced))
        gone = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or ending:
                await work
        except TimeoutError:  # uvicorn closes a connection whose answer is left unfinished
            log.warning("a client read its answer too slowly")
        finally:
            work.cancel()
            gone.cancel()
