"""Whatever happens to a library and to its jobs, the store ends equal to a fresh one."""

import itertools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from pyarrow import parquet
from support.commands import rows_of
from support.faults import stop_at
from support.pictures import picture

from vitpack import embed_to_store, open_store

NAMES = st.sampled_from([f"{folder}/{n}.bmp" for folder in "ab" for n in range(3)])
TIME = 1_600_000_001_234_567_891


class Killed(BaseException):
    """Nothing is written after it, as after a real kill."""


def die():
    raise Killed


class Library(RuleBasedStateMachine):
    """All pictures have one size and, until they are edited, one time."""

    def __init__(self, model):
        super().__init__()
        self.model, self.top, self.seeds = model, Path(tempfile.mkdtemp()), itertools.count()
        self.photos, self.store = self.top / "photos", self.top / "store"
        for name in ("a/0.bmp", "a/1.bmp", "b/0.bmp", "a/stays.bmp", "b/stays.bmp"):
            self.add(name)
        self.job(prune=False)

    def _file(self, name):
        return self.photos / name

    @rule(name=NAMES)
    def add(self, name):
        seed = next(self.seeds)
        picture(16, 16, seed).save(new := self.top / f"{seed}.bmp")
        os.utime(new, ns=(TIME, TIME))
        os.link(new, self.top / f"{seed}.kept")  # so that no inode is used again
        self._file(name).parent.mkdir(parents=True, exist_ok=True)
        new.replace(self._file(name))

    @rule(name=NAMES)
    def edit(self, name):
        if self._file(name).exists():
            picture(16, 16, seed := next(self.seeds)).save(self._file(name))
            os.utime(self._file(name), ns=(TIME, TIME + seed * 10**10))

    @rule(name=NAMES)
    def overwrite(self, name):
        """Only the change time shows it."""
        if self._file(name).exists():
            before = self._file(name).stat()
            picture(16, 16, next(self.seeds)).save(self._file(name))
            os.utime(self._file(name), ns=(TIME, before.st_mtime_ns))

    @rule(name=NAMES, other=NAMES)
    def rename(self, name, other):
        with suppress(FileNotFoundError):
            self._file(name).replace(self._file(other))

    @rule(name=NAMES, other=NAMES)
    def swap(self, name, other):
        if name != other and self._file(name).exists() and self._file(other).exists():
            spare = self._file(name).rename(self.top / "spare")
            self._file(other).rename(self._file(name))
            spare.rename(self._file(other))

    @rule(name=NAMES, other=NAMES)
    def link(self, name, other):
        with suppress(FileNotFoundError, FileExistsError):
            os.link(self._file(name), self._file(other))

    @rule(name=NAMES)
    def delete(self, name):
        self._file(name).unlink(missing_ok=True)

    @rule(prune=st.booleans())
    def job(self, prune):
        (self.store / "_running").unlink(missing_ok=True)  # else it would start a child
        report = embed_to_store(self.model, self.photos, self.store, prune=prune)
        assert report.embedded + report.unchanged == len(list(self.photos.glob("*/*")))

    @rule(step=st.integers(1, 9), prune=st.booleans())
    def kill(self, step, prune):
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            stop_at(step, die, patch.setattr)
            self.job(prune)
        ids = parquet.read_table(self.store)["id"].to_pylist()
        assert len(ids) == len(set(ids)) == len(open_store(self.store))

    def teardown(self):
        self.job(prune=True)
        embed_to_store(self.model, self.photos, self.top / "fresh")
        ours, fresh = rows_of(self.store), rows_of(self.top / "fresh")
        assert ours.source.equals(fresh.source)
        assert np.array_equal(np.stack(ours.embedding), np.stack(fresh.embedding))
        shutil.rmtree(self.top)


def test_any_history_ends_as_a_fresh_store(model, monkeypatch):
    monkeypatch.setattr("vitpack.system.disks.sync", lambda descriptor: None)
    monkeypatch.setattr("vitpack.store.parts._GROWING_BYTES", 0)  # so that there are many parts
    limits = settings(max_examples=40, stateful_step_count=25)
    run_state_machine_as_test(lambda: Library(model), settings=limits)
