"""Starts the server, and stops it once its requests are answered."""

import gc
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

import uvicorn
from PIL import Image

from vitpack.engine import Engine, Recipe
from vitpack.errors import VitpackError
from vitpack.parallel.pool import ThisProcess, Worker
from vitpack.parallel.worker import worker_processes
from vitpack.server.app import make_app
from vitpack.server.connections import KEEP_ALIVE_SECONDS, impatient_protocol
from vitpack.server.logs import announcement, logging_as
from vitpack.server.service import Service
from vitpack.server.settings import Settings
from vitpack.store.reader import Reader

_DRAIN_SECONDS = 60
# A batch asks for the GIL again after each operation, and Python's own 5 ms would add up.
_SWITCH_SECONDS = 0.0002
# Pillow clears a new image with the GIL held. From this size on, the kernel does that, lazily.
_PILLOW_BLOCK_BYTES = 1 << 26


def run(
    models: Mapping[str, Engine],
    devices: Sequence[str],
    settings: Settings,
    host: str,
    port: int,
    store: Reader | None = None,
) -> None:
    with ExitStack() as stack:
        # First, so that a port in use is reported before the weights are read.
        listener = stack.enter_context(_bind(host, port))
        stack.enter_context(logging_as(settings.log_format, settings.log_level))
        workers: Sequence[Worker] = [ThisProcess(list(models.values()))]
        if len(devices) > 1:
            recipes = [Recipe.of(engine.info) for engine in models.values()]
            workers = stack.enter_context(worker_processes(recipes, devices))
        app = make_app(Service(models, workers, settings), store)
        config = uvicorn.Config(
            app,
            http=impatient_protocol(settings.stall_seconds),
            ws="none",
            loop="asyncio",  # the one that is tested, whatever else is installed
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        listener.listen(config.backlog)
        address = f"[{host}]" if ":" in host else host
        line = f"serving {', '.join(models)} at http://{address}:{listener.getsockname()[1]}"
        print(announcement(settings.log_format, line), file=sys.stderr)
        sys.setswitchinterval(_SWITCH_SECONDS)
        Image.core.set_block_size(_PILLOW_BLOCK_BYTES)  # type: ignore[attr-defined]
        gc.freeze()  # a collection then has only requests' objects to visit
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again when it has drained
            uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        if sys.platform != "win32":  # where it would let a second server take a port in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise VitpackError(
            f"{host}:{port} cannot be used ({error.strerror}); choose another --host or --port"
        ) from error
    return listener
