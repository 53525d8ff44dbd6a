"""A process that holds copies of some models, and calls the functions that it is sent."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from signal import strsignal
from typing import IO, Any

from PIL import Image

from vitpack.engine import Engine, Recipe
from vitpack.errors import VitpackError
from vitpack.parallel.pool import WorkerDied
from vitpack.parallel.watchdog import STALL_SECONDS, wait_for_stall
from vitpack.system import cancelling, hardware
from vitpack.system.processes import ignore_interrupts, is_broken_pipe

_CANCEL = "cancel"  # the last call, if it is still running


class WorkerProcess:
    def __init__(self, recipes: Sequence[Recipe], device: str, index: int, count: int) -> None:
        self._name = f"worker {index} on {device}"
        self._setup = [recipe.changed(device=device) for recipe in recipes], index, count
        self._lock = threading.Lock()  # so that no process starts after `stop`
        self._sending = threading.Lock()
        self._signal: cancelling.Signal | None = None  # of the call that is running
        self._is_busy = self.stopped = False
        self._start()

    def cause_of_death(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        if self._hung is self._process:
            return f"{self._name} made no progress for {STALL_SECONDS} seconds"
        if status < 0:
            return f"{self._name} died with status {status} ({strsignal(-status)})"
        return f"{self._name} died with status {status if status < 256 else hex(status)}"

    def restart(self) -> None:
        with self._lock:
            if not self.stopped:
                self._kill()
                self._start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        process, self._is_busy = self._process, True
        assert process.stdin and process.stdout
        try:
            with self._sending:
                _send(process.stdin, (self._setup, function, arguments))
                self._signal = cancelling.current_signal()
            if self._signal:
                self._signal.add_done_callback(self._pass_on)
            result = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            raise WorkerDied(self.cause_of_death() or f"{self._name} broke off") from error
        finally:
            self._is_busy, self._signal = False, None
        if isinstance(result, Exception):
            raise result
        return result

    def _pass_on(self, signal: cancelling.Signal) -> None:
        with self._sending, suppress(OSError, ValueError):  # `call` will notice a death
            if signal is self._signal and self._process.stdin:
                _send(self._process.stdin, _CANCEL)

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            self._kill()

    def _start(self) -> None:
        self._hung: object = None
        # Not multiprocessing, which would run the caller's script again in the child.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            # Ctrl-C is for the parent.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        threading.Thread(target=self._end_if_hung, args=[self._process], daemon=True).start()

    def _end_if_hung(self, process: "subprocess.Popen[bytes]") -> None:
        """To the pool it is then a worker that has died."""
        if wait_for_stall(process.pid, lambda: self._is_busy):
            self._hung = process
            process.kill()

    def _kill(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # which closes the pipes, and waits
            pass


@contextmanager
def worker_processes(
    recipes: Sequence[Recipe], devices: Sequence[str]
) -> Iterator[list[WorkerProcess]]:
    workers = [WorkerProcess(recipes, name, at, len(devices)) for at, name in enumerate(devices)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.stop()


def _send(pipe: IO[bytes], value: object) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def serve() -> None:
    """The child's main function."""
    ignore_interrupts()
    asked, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # On Windows a library that loads looks at standard input, and would wait behind our read.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # a decoder may print
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(asked, requests), daemon=True).start()
    Image.MAX_IMAGE_PIXELS = None  # the decoder has its own limit
    engines: list[Engine] = []
    try:
        while True:
            signal, (setup, function, arguments) = requests.get()
            try:
                engines = engines or _open_engines(*setup)
                with cancelling.cancelled_by(signal):
                    result = function(engines, *arguments)
            except VitpackError as error:
                result = error
            _send(answers, result)
    except BaseException as error:
        if not (isinstance(error, OSError) and is_broken_pipe(error)):
            sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)  # an ordinary exit would wait for the listener's read


def _listen(pipe: IO[bytes], requests: "queue.SimpleQueue[Any]") -> None:
    """Ends the child as soon as its parent has ended."""
    signal = cancelling.Signal()
    try:
        while True:
            if (message := pickle.load(pipe)) == _CANCEL:
                signal.cancel()
            else:
                requests.put((signal := cancelling.Signal(), message))
    finally:
        os._exit(1)


def _open_engines(recipes: Sequence[Recipe], index: int, count: int) -> list[Engine]:
    if count > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(1, hardware.compute_threads() // count))
        if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) >= count:
            share = cores[len(cores) * index // count : len(cores) * (index + 1) // count]
            os.sched_setaffinity(0, share)
        hardware.reset_cpu_cache()
    return [recipe.open() for recipe in recipes]
