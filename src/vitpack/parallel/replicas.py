"""Copies of a model in processes of their own, one for each device, with no launcher."""

import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from PIL import Image

from vitpack.backends import hardware
from vitpack.engine import Engine, open_engine
from vitpack.errors import CheckpointError, VitpackError
from vitpack.parallel.pool import WorkerDied
from vitpack.processes import ignore_interrupts


class Recipe(NamedTuple):
    keywords: dict[str, Any]
    revision: str

    def open(self, device: str) -> Engine:
        keywords: dict[str, Any] = self.keywords | {"device": device}
        engine = open_engine(**keywords)
        if engine.info.revision() != self.revision:  # its vectors would mix with the others'
            raise CheckpointError(f"{engine.info.name} has changed since it was first loaded")
        return engine


class Replica:
    def __init__(self, recipes: list[Recipe], device: str, index: int, count: int) -> None:
        self._name = f"replica {index} on {device}"
        self._arguments = recipes, device, index, count
        self._lock = threading.Lock()  # so that no process starts after `stop`
        self.stopped = False
        self._start()

    def cause_of_death(self) -> str | None:
        return None if self._process.is_alive() else self._death()

    def restart(self) -> None:
        with self._lock:
            if not self.stopped:
                self._kill()
                self._pipe.close()
                self._start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            # Plain pickle: the pipe's own would pass tensors through shared memory.
            self._pipe.send_bytes(pickle.dumps((function, arguments)))
            result = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError) as error:
            self._process.join(1)
            raise WorkerDied(self._death()) from error
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            self._kill()

    def _death(self) -> str:
        return f"{self._name} died with status {self._process.exitcode}"

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        with theirs:
            process.start()
        self._process = process

    def _kill(self) -> None:
        self._process.kill()
        self._process.join()


@contextmanager
def replicas_of(engines: Sequence[Engine], devices: Sequence[str]) -> Iterator[list[Replica]]:
    recipes = [Recipe(engine.info.recipe(), engine.info.revision()) for engine in engines]
    replicas = [
        Replica(recipes, device, index, len(devices)) for index, device in enumerate(devices)
    ]
    try:
        yield replicas
    finally:
        for replica in replicas:
            replica.stop()


def _serve(pipe: Connection, recipes: list[Recipe], device: str, index: int, count: int) -> None:
    ignore_interrupts()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _take_share_of_cores(index, count)
    Image.MAX_IMAGE_PIXELS = None  # the decoder has its own limit
    engines: list[Engine] = []
    while True:
        try:
            function, arguments = pickle.loads(pipe.recv_bytes())
        except (EOFError, OSError):
            return
        try:
            engines = engines or [recipe.open(device) for recipe in recipes]
            result = function(engines, *arguments)
        except VitpackError as error:
            result = error
        pipe.send_bytes(pickle.dumps(result))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _take_share_of_cores(index: int, count: int) -> None:
    threads = max(1, hardware.compute_threads() // count)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if torch := sys.modules.get("torch"):  # the main script has imported it
        torch.set_num_threads(threads)
    if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) >= count:
        os.sched_setaffinity(
            0, cores[len(cores) * index // count : len(cores) * (index + 1) // count]
        )
    hardware.look_again()
