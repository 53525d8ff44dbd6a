"""A real `vitpack serve` process on loopback."""

import base64
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx

from support.commands import COMMAND
from support.pictures import encode


def data_uri(image):
    return (
        "data:image/png;base64,"
        + base64.b64encode(image if isinstance(image, bytes) else encode(image)).decode()
    )


def chat_about(*images, text="What is this?"):
    parts = [{"type": "image_url", "image_url": {"url": data_uri(image)}} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


class Server:
    def __init__(self, process, url, headers):
        self.process, self.url, self.log = process, url, []
        self.http = httpx.Client(base_url=url, timeout=120, headers=headers, trust_env=False)
        threading.Thread(target=lambda: self.log.extend(process.stderr), daemon=True).start()

    def post(self, path="/v1/embeddings", **body):
        return self.http.post(path, json=body)

    def vectors(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        data = response.json()["data"]
        assert [entry["index"] for entry in data] == list(range(len(data)))
        return [entry["embedding"] for entry in data]

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"vitpack_{name} "))


def open_request(server, body, complete=True, path="/v1/embeddings"):
    """A connection that has sent a request, or all of it but one byte, and reads nothing."""
    content = json.dumps(body).encode()
    headers = {
        **server.http.headers,
        "Content-Type": "application/json",
        "Content-Length": len(content),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{head}\r\n".encode()
        + content[: None if complete else -1]
    )
    return connection


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(*arguments, program=COMMAND, headers=None, **variables):
    command = [*program, "serve", "--port", "0", "--precision", "float32", *map(str, arguments)]
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    )
    try:
        lines = []
        while not (lines and (url := re.search(r"serving .* at (http://[^\s\"]+)", lines[-1]))):
            lines.append(process.stderr.readline())
            assert lines[-1], "".join(lines)
        yield Server(process, url[1], headers)
    finally:
        process.kill()
        process.wait()
