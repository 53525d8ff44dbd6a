"""The workers of one machine, for the bulk job and the server alike."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from vitpack.engine import Engine
from vitpack.errors import VitpackError
from vitpack.parallel.attempts import Attempts


class WorkerDied(VitpackError):
    pass


class Worker(Protocol):
    @property
    def alive(self) -> bool: ...

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(engines, *arguments)`, wherever the engines are. One call at a time."""


class ThisProcess:
    alive = True

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._engines, *arguments)


class Pool:
    def __init__(self, workers: Sequence[Worker], on_death: Callable[[str], None]) -> None:
        self.size = len(workers)
        self._members, self._idle, self._on_death = list(workers), list(workers), on_death
        self._changed = threading.Condition()

    @property
    def alive(self) -> int:
        return sum(worker.alive for worker in list(self._members))

    def call_each(self, function: Callable[..., Any]) -> list[Any]:
        """Before any other call."""
        return [worker.call(function) for worker in self._members]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """On the next free worker. Raises WorkerDied when it is given up."""
        attempts = Attempts()
        while True:
            worker = self._take()
            was_alive, died = worker.alive, False
            try:
                if was_alive and not attempts.allow(function):
                    break
                return worker.call(function, *arguments)
            except WorkerDied as error:
                died = True
                self._on_death(str(error))
            finally:
                self._release(worker, died)
        raise WorkerDied("replicas keep dying on the same work")

    def _take(self) -> Worker:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._members)
            if not self._members:
                raise WorkerDied("every replica died")
            return self._idle.pop(0)

    def _release(self, worker: Worker, died: bool) -> None:
        with self._changed:
            if died:
                self._members.remove(worker)
            else:
                self._idle.append(worker)
            self._changed.notify_all()
