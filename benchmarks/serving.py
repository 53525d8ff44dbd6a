"""Starts servers, and sends them requests with as little work as a client can do."""

import asyncio
import base64
import io
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
from PIL import Image

SERVE = [sys.executable, "-m", "vitpack", "serve", "--device=cpu", "--cache-mb=0"]


class Server(NamedTuple):
    port: int
    pid: int


class Answer(NamedTuple):
    status: int
    content: bytes
    seconds: float


@contextmanager
def started(*command: str) -> Iterator[Server]:
    """The command ends with its flag for the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [*command, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.2)
            yield Server(port, process.pid)
        finally:
            process.kill()


def image_part(image: Image.Image, kind: str) -> dict[str, object]:
    """As in a chat message."""
    image.save(file := io.BytesIO(), kind)
    uri = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": uri}}


def head(path: str, length: int) -> bytes:
    """HTTP/1.0, so that an answer is not chunked, and ends with its connection."""
    lines = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return f"{lines}\r\n\r\n".encode()


async def post(server: Server, content: bytes, path: str = "/v1/embeddings") -> Answer:
    """Not with httpx, whose own work would take a share of the cores from the server."""
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        writer.write(head(path, len(content)) + content)
        status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
        return Answer(status, await reader.read(), time.perf_counter() - start)
    finally:
        writer.close()
