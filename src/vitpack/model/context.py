"""What the two sides of a loaded model share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from vitpack.backends.base import Backend
from vitpack.checkpoint import Checkpoint
from vitpack.model.running import Runner
from vitpack.nn.builder import Builder

Built = TypeVar("Built")


@dataclass(frozen=True)
class Context:
    checkpoint: Checkpoint
    runner: Runner
    num_layers: int | None
    _built: dict[str, Any] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def ops(self) -> Backend[Any]:
        return self.runner.ops

    def once(self, name: str, make: Callable[[], Built]) -> Built:
        """Makes a thing on first use, once, whichever threads ask."""
        if name not in self._built:
            with self._lock:
                if name not in self._built:
                    self._built[name] = make()
        built: Built = self._built[name]
        return built

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Shields a computation from the caller's autograd and autocast."""
        kind = self.ops.device.type
        autocasts = torch.amp.is_autocast_available(kind)
        plain = torch.autocast(kind, enabled=False) if autocasts else nullcontext()
        with torch.no_grad(), plain, self.ops.selected():
            yield

    def blocks(self, depth: int) -> int:
        return depth if self.num_layers is None else min(depth, self.num_layers)

    def part(self, name: str, make: Callable[[Builder], Built], depth: int = 0) -> Built:
        """A tower or projector, whose weights are read on first use."""

        def build() -> Built:
            parameters = self.checkpoint.parameters(name)
            with self.computing():
                built = make(Builder(parameters, self.ops))
            parameters.finish(unread_blocks=range(self.blocks(depth), depth))
            return built

        return self.once(name, build)

    def output_width(self, part: str, layer: str) -> int | None:
        """From a layer's weights, without building anything. None if there is no such layer."""

        def read() -> int | None:
            parameters, name = self.checkpoint.parameters(part), f"{layer}.weight"
            return len(parameters.take(name, None, None)) if parameters.has(name) else None

        return self.once(f"{part} {layer} width", read)
