"""Drops the connections that uvicorn would keep for ever, which an application cannot reach.

uvicorn has no public hook for this, so the class below extends its private protocol.
tests/server/test_sharing.py shows whether a new uvicorn still works with it.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

KEEP_ALIVE_SECONDS = 75


def impatient_protocol(stall_seconds: float) -> type[asyncio.Protocol]:
    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _unread: asyncio.TimerHandle | None = None
        _idle: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # so that any unsent byte pauses writing
            self._expect_request(stall_seconds)

        def on_response_complete(self) -> None:
            self._expect_request(KEEP_ALIVE_SECONDS + stall_seconds)
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._unread = self.loop.call_later(stall_seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._unread)

        def connection_lost(self, error: Exception | None) -> None:
            _cancel(self._unread, self._idle)
            super().connection_lost(error)

        def _expect_request(self, seconds: float) -> None:
            _cancel(self._idle)
            self._idle = self.loop.call_later(seconds, self._close_if_idle)

        def _close_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return Protocol


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
