"""A checkpoint's files, wherever they lie."""

import json
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from huggingface_hub import constants

from vitpack.errors import CheckpointError
from vitpack.system import paths

TRAINER_STEP = re.compile(r"checkpoint-\d+")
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
            f"{self.name} has no {name}; vitpack reads checkpoints as transformers, timm or "
            "open_clip saves them"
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
                self.settle(companions)  # another program may have left them out
                return name, path
        for name in companions:
            self.fetch(name)
        for name in names:
            if path := self.fetch(name):
                return name, path
        return None

    def settle(self, names: Sequence[str]) -> None:
        """Afterwards, `at_hand` tells whether these exist."""
        for name in names:
            self.fetch_if_reachable(name)
        self.require_known(names)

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

    def lacks(self, name: str) -> str:
        folder = (self.root / name).parent
        steps = [path for path in folder.glob("checkpoint-*") if TRAINER_STEP.fullmatch(path.name)]
        if not steps:
            return super().lacks(name)
        *_, last = steps = sorted(steps, key=lambda path: (len(path.name), path.name))
        return (
            f"{folder} has no model of its own, but the Trainer's checkpoints "
            f"{', '.join(path.name for path in steps[-5:])}; load one of them, such as {last}"
        )


class Place(NamedTuple):
    """A folder within a checkpoint."""

    files: Files
    folder: str = ""  # empty, or ending in a slash

    def at_hand(self, name: str) -> Path | None:
        return self.files.at_hand(self.folder + name)

    def optional(self, name: str) -> Path | None:
        """For a file that would change the results. It raises rather than assume it absent."""
        self.files.settle([self.folder + name])
        return self.at_hand(name)

    def within(self, folder: str) -> "Place":
        return Place(self.files, self.folder + as_prefix(folder))

    def run_folder(self) -> "Place | None":
        """The folder above, if this is one of the Trainer's checkpoints."""
        if self.folder:
            above, slash, name = self.folder[:-1].rpartition("/")
            is_step = TRAINER_STEP.fullmatch(name) or name == "last-checkpoint"
            return Place(self.files, above + slash) if is_step else None
        if isinstance(self.files, Folder) and TRAINER_STEP.fullmatch(self.files.root.name):
            return Place(Folder(self.files.root.parent))
        return None

    def __str__(self) -> str:
        return f"{self.files.name}/{self.folder}".rstrip("/")


def as_prefix(subfolder: str | os.PathLike[str] | None) -> str:
    """In the one spelling under which the hub's cache, and a store, know it."""
    name = Path(subfolder).as_posix() if isinstance(subfolder, os.PathLike) else subfolder or ""
    if not isinstance(name, str) or not is_inner_path(name := paths.with_slashes(name).lstrip("/")):
        raise CheckpointError(f"subfolder must be a path within the checkpoint, not {subfolder!r}")
    return "".join(f"{part}/" for part in PurePosixPath(name).parts)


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
    cure = "restore it from a copy, or save it again"
    if path.resolve().is_relative_to(Path(constants.HF_HUB_CACHE).resolve()):
        # The cache would put a deleted link back to the same damaged file.
        cure = f"delete {path.resolve() if path.is_symlink() else 'it'} and fetch it again"
    return CheckpointError(f"{path} is cut off or damaged ({detail}); {cure}")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read: {error.strerror}")
