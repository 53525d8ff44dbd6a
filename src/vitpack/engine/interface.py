"""An engine, and the one loop that takes inputs through it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vitpack.backends.hardware import usable_cores
from vitpack.engine.info import ModelInfo
from vitpack.engine.results import finish_vectors, require_finite
from vitpack.engine.tasks import EmbedImages, EmbedTexts, ImageFeatures, ImageTask, Item, Task
from vitpack.errors import InputError
from vitpack.inputs.batching import batches, map_ahead
from vitpack.inputs.decoding import snapshot
from vitpack.nn.patches import Patches

_MOST_WAITING_BYTES = 1 << 30

Entry = tuple[int, Item | InputError]  # with its input's index


class Done(NamedTuple):
    """One batch: the good inputs' indices and results, and the others' errors."""

    indices: list[int]
    results: Any
    errors: list[InputError]


class Engine(ABC):
    info: ModelInfo
    runs_ahead = False  # whether the next batch should be started before one is read

    @property
    @abstractmethod
    def token_budget(self) -> int:
        """The cost of a batch that suits this engine."""

    @abstractmethod
    def prepare(self, task: Task, source: object) -> Item:
        """Decodes or tokenizes one input, on any thread. A bad one raises InputError."""

    @abstractmethod
    def run(self, task: Task, items: list[Item]) -> Iterable[Any]:
        """Starts a batch. Reading the results, one for each item, waits for it."""

    def stream(self, task: Task, sources: Iterable[object], skip: bool = False) -> Iterator[Done]:
        """Results in input order. With `skip`, a bad input is reported instead of raised."""
        started: deque[tuple[list[Entry], Iterable[Any]]] = deque()
        for batch in batches(self._prepared(task, sources, skip), _cost, self.token_budget):
            started.append((batch, self._start(task, batch)))
            if len(started) > self.runs_ahead:
                yield self._finish(task, *started.popleft(), skip)
        for batch, results in started:
            yield self._finish(task, batch, results, skip)

    def _prepared(self, task: Task, sources: Iterable[object], skip: bool) -> Iterator[Entry]:
        def prepare(entry: tuple[int, object]) -> Entry:
            try:
                return entry[0], self.prepare(task, entry[1])
            except InputError as error:
                if not skip:
                    raise InputError(error.reason, entry[0]) from None
                return entry[0], InputError(error.reason, entry[0])

        if not isinstance(task, ImageTask):
            return map(prepare, enumerate(sources))
        rest = enumerate(sources if isinstance(sources, list | tuple) else map(snapshot, sources))
        first = list(islice(rest, 2))
        if len(first) < 2 or isinstance(first[0][1], Patches):
            return map(prepare, chain(first, rest))
        workers = usable_cores()
        window = 2 * max(workers, self.token_budget // self.info.images.most_patches)

        def share(entry: tuple[int, object]) -> float:
            return max(1 / window, _held_bytes(entry[1]) / _MOST_WAITING_BYTES)

        return map_ahead(prepare, chain(first, rest), workers, share)

    def _start(self, task: Task, batch: list[Entry]) -> Iterable[Any]:
        items = [item for _, item in batch if isinstance(item, Item)]
        return self.run(task, items) if items else []

    def _finish(self, task: Task, batch: list[Entry], results: Iterable[Any], skip: bool) -> Done:
        computed, indices, good, errors = iter(results), [], [], []
        for index, item in batch:
            if isinstance(result := next(computed) if isinstance(item, Item) else item, InputError):
                errors.append(InputError(result.reason, index))
            else:
                indices.append(index)
                good.append(result)
        if errors and not skip:
            raise errors[0]
        if isinstance(task, EmbedImages | EmbedTexts):
            vectors = np.array(good, np.float32).reshape(len(good), self.info.dim_of(task))
            return Done(indices, finish_vectors(vectors, indices, task.normalize), errors)
        if isinstance(task, ImageFeatures):
            require_finite(good, indices)
        return Done(indices, good, errors)


def _cost(entry: Entry) -> int:
    return entry[1].cost if isinstance(entry[1], Item) else 1


def _held_bytes(source: object) -> int:
    if isinstance(source, Image.Image):
        return 4 * source.width * source.height
    return len(source) if isinstance(source, bytes) else getattr(source, "nbytes", 0)
