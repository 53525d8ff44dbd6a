"""The errors that a user can cause. Each message names the cause and the cure."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Keyword:
    """An argument that a message names."""

    name: str


class Message(str):
    """Reads `root=` for a Python caller. It keeps its pieces, so a command can say `--root`."""

    _pieces: tuple[str | Keyword, ...]

    def __new__(cls, *pieces: str | Keyword) -> Self:
        text = "".join(f"{p.name}=" if isinstance(p, Keyword) else p for p in pieces)
        message = super().__new__(cls, text)
        message._pieces = pieces
        return message

    def spelt(self, spell: Callable[[str], str]) -> str:
        return "".join(spell(p.name) if isinstance(p, Keyword) else p for p in self._pieces)


class VitpackError(Exception):
    """The base of every error that vitpack raises on purpose."""


class CheckpointError(VitpackError):
    """A model cannot be found, read or run."""


class InputError(VitpackError):
    """An input is unusable. `index` is its place in the call, where one input is at fault."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason, index)
        self.reason = reason
        self.index = index

    def __str__(self) -> str:
        return self.reason if self.index is None else f"input {self.index}: {self.reason}"


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return str(error).strip().split("\n")[0] or type(error).__name__
