"""Starts the server, and stops it once its requests are answered."""

import socket
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

import uvicorn

from vitpack.engine import Engine
from vitpack.errors import VitpackError
from vitpack.parallel.pool import ThisProcess, Worker
from vitpack.parallel.replicas import replicas_of
from vitpack.server.app import make_app
from vitpack.server.service import Service
from vitpack.server.settings import Settings

_DRAIN_SECONDS = 60


def run(
    models: Mapping[str, Engine], devices: Sequence[str], settings: Settings, host: str, port: int
) -> None:
    warnings.filterwarnings("once", "a text was cut")
    with ExitStack() as stack:
        # First, so that a port in use is reported before the weights are read.
        listener = stack.enter_context(_bind(host, port))
        workers: Sequence[Worker] = [ThisProcess(list(models.values()))]
        if len(devices) > 1:
            workers = stack.enter_context(replicas_of(list(models.values()), devices))
        app = make_app(Service(models, workers, settings))
        config = uvicorn.Config(
            app,
            log_level="warning",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        listener.listen(config.backlog)
        address = f"[{host}]" if ":" in host else host
        print(
            f"serving {', '.join(models)} at http://{address}:{listener.getsockname()[1]}",
            file=sys.stderr,
        )
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again when it has drained
            uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise VitpackError(
            f"{host}:{port} cannot be used ({error.strerror}); choose another --host or --port"
        ) from error
    return listener
