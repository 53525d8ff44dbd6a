"""A checkpoint's files, wherever they lie."""

import json
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from vitpack.errors import CheckpointError
from vitpack.system import paths

_LFS_POINTER = b"version https://git-lfs"


class Files(ABC):
    name: str
    revision: str | None = None  # the commit, on the hub
    follows_hub = False  # whether the commit is just the newest, and nobody's choice

    @abstractmethod
    def at_hand(self, name: str) -> Path | None:
        """The file, if it can be had without the network."""

    def fetch(self, name: str) -> Path | None:
        """The file, or None if the checkpoint has no such file."""
        return self.at_hand(name)

    def fetch_if_reachable(self, name: str) -> Path | None:
        """As `fetch`, for a file that a cached model can do without: None if it cannot be had."""
        return self.at_hand(name)

    def may_have(self, name: str) -> bool:
        """Without downloading it. False only if the file is known to be absent."""
        return self.at_hand(name) is not None

    def is_in_doubt(self, name: str) -> bool:
        """Whether nothing has told if the checkpoint has this file."""
        return False

    def lacks(self, name: str) -> str:
        """What to say when the checkpoint's first file is not there."""
        return (
            f"{self.name} has no {name}; vitpack reads checkpoints as transformers or open_clip "
            "saves them"
        )

    def first(
        self, names: Sequence[str], companions: Sequence[str] = ()
    ) -> tuple[str, Path] | None:
        """The first of `names` that exists; one at hand wins, so a cached model needs no network.

        `companions` are optional files that belong with it. They are fetched before it, so that
        afterwards `at_hand` tells whether they exist, even if a download was interrupted.
        """
        for name in names:
            if path := self.at_hand(name):
                for companion in companions:  # another program may have left them out
                    self.fetch_if_reachable(companion)
                self.require_known(companions)
                return name, path
        for name in companions:
            self.fetch(name)
        for name in names:
            if path := self.fetch(name):
                return name, path
        return None

    def require_known(self, names: Sequence[str]) -> None:
        """For files that would change the results, so that their absence cannot be assumed."""
        if doubtful := [name for name in names if self.is_in_doubt(name)]:
            raise CheckpointError(
                f"the hub does not tell whether {self.name} has {' or '.join(doubtful)}, which "
                "would change the results. Load again when it answers, or set HF_HUB_OFFLINE=1 "
                "to use the cached files alone"
            )

    def require(self, *names: str) -> Path:
        if found := self.first(names):
            return found[1]
        raise CheckpointError(f"{self.name} is incomplete: it has no {' or '.join(names)}")


class Folder(Files):
    def __init__(self, path: Path) -> None:
        self.root = path.resolve()
        self.name = str(self.root)

    def at_hand(self, name: str) -> Path | None:
        path = self.root / name
        try:  # not `is_file`, which in Python 3.14 takes a file that is locked away for absent
            return path if stat.S_ISREG(path.stat().st_mode) else None
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise unreadable(path, error) from error


def is_inner_path(name: object) -> bool:
    """Whether a name stays within the checkpoint."""
    if not isinstance(name, str):
        return False
    path = PureWindowsPath(name) if paths.WINDOWS else PurePosixPath(name)
    return not path.anchor and ".." not in path.parts


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, f"it is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def damaged(path: Path, detail: str) -> CheckpointError:
    """The error for a file that did not load."""
    try:  # safetensors calls any file that it cannot open missing
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        return unreadable(path, error)
    if start == _LFS_POINTER:
        return CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull` beside it")
    # The hub's cache would put a deleted link back to the same damaged file.
    target = path.resolve() if path.is_symlink() else "it"
    return CheckpointError(
        f"{path} is cut off or damaged ({detail}); delete {target} and fetch it again"
    )


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read: {error.strerror}")
