"""A job's progress on standard error: a bar on a terminal, else a line now and then."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from rich import progress
from rich.console import Console

from vitpack.cli.output import say
from vitpack.errors import VitpackError
from vitpack.jobs.report import JobReport
from vitpack.sources import Sources
from vitpack.sources.lists import ListOptions
from vitpack.sources.records import Container, Record

_SHOWN_ERRORS = 10
_LOG_SECONDS = 60


@contextmanager
def progress_bar(words: str) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a function that takes the amount done, and the total if that is known."""
    console, shown = Console(stderr=True), time.monotonic()
    counts = progress.MofNCompleteColumn(), progress.TextColumn(words)
    columns = progress.BarColumn(), *counts, progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=None)

    def show(done: int, total: int | None) -> None:
        nonlocal shown
        if time.monotonic() - shown > (0.2 if console.is_terminal else _LOG_SECONDS):
            shown = time.monotonic()
            bar.update(task, completed=done, total=total)
            if not console.is_terminal:
                say(f"{done} of {total} {words}" if total else f"{done} {words}")

    with bar if console.is_terminal else nullcontext():
        yield show


@contextmanager
def job_progress(inputs: list[str], exclude: list[str]) -> Iterator[Callable[[JobReport], None]]:
    total: list[int | None] = [None]
    errors = 0

    def show(report: JobReport) -> None:
        nonlocal errors
        if errors < report.failed <= _SHOWN_ERRORS:
            say(f"skipped: {report.last_error}")
        errors = report.failed
        update(report.embedded + report.unchanged + report.failed, total[-1])

    if sys.stderr.isatty():
        count = lambda: total.append(_count_files(inputs, exclude))  # noqa: E731
        threading.Thread(target=count, daemon=True).start()
    with progress_bar("inputs done") as update:
        yield show


def _count_files(inputs: list[str], exclude: list[str]) -> int | None:
    """An estimate. None where shards or lists would have to be read for it."""
    with suppress(VitpackError, OSError):  # the job itself reports these
        sources, total = Sources(inputs, None, ListOptions(), exclude), 0
        for entry in sources:
            if sources.lists or isinstance(entry, Container):
                return None
            total += isinstance(entry, Record) and not (entry.file and entry.file.is_doubtful)
        return total
    return None
