"""Embeds in a child process, to find the inputs that kill one.

Only a death that the parent lives to see counts against an input. So none is blamed for a power
cut or a killed job, and nothing need be written down about the inputs in flight.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Self

from PIL import Image

from vitpack.bulk.embedding import (
    Outcome,
    ShardTally,
    decoding_of,
    embed_entries,
    emptied,
    items_of,
    work_units,
)
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store.manifest import Embedding
from vitpack.engine import EmbedTexts, Engine, open_engine
from vitpack.errors import VitpackError
from vitpack.processes import ignore_interrupts, is_broken_pipe
from vitpack.spec import DecodeSettings

KILLS = "it kills the process that embeds it"  # later jobs know such inputs by this in their errors


@dataclass(frozen=True)
class Plan:
    """What another process needs to make the same vectors."""

    recipe: dict[str, Any]
    revision: str
    task: Embedding
    settings: DecodeSettings

    @classmethod
    def of(cls, engine: Engine, task: Embedding, **options: Any) -> Self:
        info = engine.info
        return cls(info.recipe() | options, info.revision(), task, decoding_of(engine, task))


class _Died(VitpackError):
    pass


class Isolation:
    """Making one starts its child, and raises if that cannot embed at all."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.killers = 0
        self._start()

    def embed(self, entries: Iterable[Item | Shard]) -> Iterator[Outcome]:
        shards: list[ShardTally] = []
        items = items_of(entries, self._plan.settings, shards.append)
        for unit in work_units(items, self._unit_items):
            done = 0
            try:
                for outcome in self._run(unit):
                    done += len(outcome.items) + len(outcome.failures)
                    yield outcome
            except _Died:
                yield from self.embed_singly(unit[done:])
            yield Outcome(self._precision, shards=list(shards))
            shards.clear()
        yield Outcome(self._precision, shards=shards)

    def embed_singly(self, items: Iterable[Item]) -> Iterator[Outcome]:
        for item in items:
            try:
                yield from list(self._run([item]))
            except _Died as death:
                self.killers += 1
                reason = f"{KILLS} ({death}); save it anew, or if it is large, free some memory"
                yield Outcome(self._precision, failures=[(emptied(item), reason)])

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()

    def _start(self) -> None:
        # Not multiprocessing, which would run the caller's script again in the child.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            # Ctrl-C is for the parent.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            ((self._precision, device),) = self._ask(self._plan)
        except _Died as death:
            raise VitpackError(f"a process died as it started the model ({death})") from None
        except BaseException:
            self.close()
            raise
        self._unit_items = 256 if device == "cpu" else 2048

    def _run(self, items: list[Item]) -> Iterator[Outcome]:
        if self._child.poll() is not None:
            self.close()
            self._start()
        return self._ask(items)

    def _ask(self, request: object) -> Iterator[Any]:
        assert self._child.stdin and self._child.stdout
        try:
            _send(self._child.stdin, request)
            while (answer := pickle.load(self._child.stdout)) is not None:
                if isinstance(answer, VitpackError):
                    raise answer
                yield answer
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(5)
            self.close()
            raise _Died(_cause_of_death(self._child.returncode)) from None


def _cause_of_death(status: int) -> str | None:
    if status < 0:
        return signal.strsignal(-status)
    return f"exit status 0x{status:X}" if status > 255 else f"exit status {status}"


def _send(pipe: IO[bytes], value: object) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def serve() -> None:
    """The child. Its answers to each request end with None."""
    ignore_interrupts()
    asked, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # On Windows a library that loads looks at standard input, and would wait behind our read.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # a decoder may print
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(asked, requests), daemon=True).start()
    Image.MAX_IMAGE_PIXELS = None  # the decoder has its own limit
    try:
        plan = requests.get()
        engine = _proven_engine(plan)
        _send(answers, (engine.info.precision, engine.info.device))
        while True:
            _send(answers, None)
            for outcome in embed_entries(engine, requests.get(), plan.task):
                _send(answers, outcome)
    except VitpackError as error:
        _send(answers, error)
    except OSError as error:
        if not is_broken_pipe(error):
            raise
    os._exit(1)


def _listen(pipe: IO[bytes], requests: "queue.SimpleQueue[Any]") -> None:
    """Ends the child as soon as its parent has ended."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _proven_engine(plan: Plan) -> Engine:
    """It embeds something harmless, so that no input is blamed for a model that cannot run."""
    engine = open_engine(**plan.recipe)
    if engine.info.revision() != plan.revision:
        raise VitpackError(f"{engine.info.name} has changed since it was loaded; load it again")
    harmless = "a" if isinstance(plan.task, EmbedTexts) else Image.new("RGB", (64, 64))
    list(engine.stream(plan.task, [harmless], skip=True))
    return engine
