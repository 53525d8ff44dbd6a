"""The folder from which vLLM's file connector reads features. vLLM itself never deletes any."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from vitpack.arrays.dtypes import HostArray
from vitpack.arrays.tensor_files import safetensors_saved
from vitpack.errors import VitpackError
from vitpack.server.failure import Failure, busy

PREFIX = "vitpack-"  # of the entries that are ours to delete
_FILE = "encoder_cache.safetensors"
_HEADER_BYTES = 256
_ABORT_SECONDS = 10  # vLLM may still load the file of a request that has just been broken off


class EncoderCache:
    """For the event loop's thread alone."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._folder, self._most_bytes = folder.expanduser(), most_bytes
        self._users: Counter[str] = Counter()
        self._writing = asyncio.Lock()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(self._folder / ".vitpack.lock")
            self._lock.acquire(blocking=False)
            found = {
                path.parent.name: path.stat() for path in self._folder.glob(f"{PREFIX}*/{_FILE}")
            }
        except filelock.Timeout:
            raise VitpackError(f"another vitpack server uses {folder}; stop it first") from None
        except OSError as error:
            raise VitpackError(f"{folder} cannot be used: {error.strerror}") from error
        oldest_first = sorted(found, key=lambda name: found[name].st_mtime)
        self._sizes = {name: found[name].st_size for name in oldest_first}
        for unfinished in {path.name for path in self._folder.glob(f"{PREFIX}*")} - found.keys():
            self._delete(unfinished)

    @contextmanager
    def keeping(self, names: list[str]) -> Iterator[None]:
        self._users.update(names)
        try:
            yield
        except BaseException as error:
            was_sent = not isinstance(error, VitpackError) or getattr(error, "status", 0) >= 500
            loop = asyncio.get_running_loop()
            loop.call_later(_ABORT_SECONDS * was_sent, self._release, names)
            raise
        self._release(names)

    def has(self, name: str) -> bool:
        return name in self._sizes and (self._folder / name / _FILE).exists()

    async def add(self, name: str, features: HostArray, together_with: list[str]) -> None:
        """It is written whole even if the request is cancelled, so that it is always counted."""
        size = features.nbytes + _HEADER_BYTES
        if size + sum(self._sizes.get(n, 0) for n in {*together_with} - {name}) > self._most_bytes:
            raise Failure(413, "these images' features need more than --encoder-cache-mb")
        await asyncio.shield(self._add(name, features, size))

    async def _add(self, name: str, features: HostArray, size: int) -> None:
        async with self._writing:
            if self.has(name):
                return
            self._sizes.pop(name, None)
            held, unused = sum(self._sizes.values()), iter(list(self._sizes))
            while held + size > self._most_bytes:
                if (oldest := next((n for n in unused if not self._users[n]), None)) is None:
                    raise busy("other requests hold the encoder cache", "encoder_cache_full")
                held -= self._sizes.pop(oldest)
                self._delete(oldest)
            try:
                await asyncio.to_thread(self._write, name, features)
            except OSError as error:
                self._delete(name)
                message = f"the encoder cache cannot be written: {error.strerror}"
                raise Failure(507, message) from error
            self._sizes[name] = size

    def _write(self, name: str, features: HostArray) -> None:
        (folder := self._folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "unfinished").write_bytes(safetensors_saved({"ec_cache": features}, {}))
        (folder / "unfinished").replace(folder / _FILE)  # that it exists is vLLM's only test

    def _delete(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def _release(self, names: list[str]) -> None:
        self._users -= Counter(names)
        self._sizes |= {name: self._sizes.pop(name) for name in {*names} & self._sizes.keys()}
