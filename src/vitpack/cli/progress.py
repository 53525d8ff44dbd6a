"""A job's progress on standard error: a bar on a terminal, else a line now and then."""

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
def job_progress(inputs: list[str], exclude: list[str]) -> Iterator[Callable[[JobReport], None]]:
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
    )
    task = bar.add_task("", total=None)
    started = shown = time.monotonic()
    errors = 0

    def show(report: JobReport) -> None:
        nonlocal shown, errors
        if errors < report.failed <= _SHOWN_ERRORS:
            say(f"skipped: {report.last_error}")
        errors, now = report.failed, time.monotonic()
        if now - shown > (0.2 if console.is_terminal else _LOG_SECONDS):
            shown, rate = now, f"{report.embedded / (now - started):.1f}/s"
            done = report.embedded + report.unchanged + report.failed
            bar.update(task, completed=done, description=rate)
            if not console.is_terminal:
                say(f"{done} inputs done, {rate}")

    if console.is_terminal:
        count = lambda: bar.update(task, total=_count_files(inputs, exclude))  # noqa: E731
        threading.Thread(target=count, daemon=True).start()
    with bar if console.is_terminal else nullcontext():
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


@contextmanager
def share_done(words: str) -> Iterator[Callable[[int, int], None]]:
    console, shown = Console(stderr=True), time.monotonic()
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=None)

    def show(done: int, total: int) -> None:
        nonlocal shown
        bar.update(task, completed=done, total=total)
        if not console.is_terminal and time.monotonic() - shown > _LOG_SECONDS:
            shown = time.monotonic()
            say(f"{done / max(1, total):.0%} {words}")

    with bar if console.is_terminal else nullcontext():
        yield show
