"""What a terminal is sent."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest
from support.commands import COMMAND
from support.pictures import fill_folder, picture
from support.serving import wait_until

from vitpack import embed_to_store
from vitpack.cli.output import printable


@pytest.mark.parametrize(
    "name", ["at 9.41.00\u202fAM.png", "a\xa0b", "写真\u3000一", "👩\u200d👧", "\uf8ff"]
)
def test_harmless_characters_stay(name):
    assert printable(name) == name


@pytest.mark.parametrize("character", "\x1b\x07\x9b\n\r\t\u2028\u202e\udc80")
def test_others_are_escaped(character):
    assert printable(f"a{character}b").isascii() and printable(f"a{character}b").isprintable()


def test_paths_cannot_steer_a_terminal(model, store, tmp_path):
    pty = pytest.importorskip("pty", reason="this system has no pseudo-terminals")
    picture().save(path := tmp_path / "a\x1b]0;x\x07.png")
    embed_to_store(model, path, store)
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, "search", store, "a", "--paths"], stdout=theirs, check=True)
    assert b"a\\x1b]0;x\\x07.png" in os.read(ours, 9999)
    os.close(ours), os.close(theirs)


# A quick job is over before its bar shows a count. This one goes on until its input is closed.
HELD_JOB = """
import select, sys
from vitpack.cli import progress, run

def hold(self, report, usual=progress.JobProgress.on_progress):
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        usual(self, report)

progress.JobProgress.on_progress = hold
sys.exit(run())
"""


def test_a_terminal_shows_a_progress_bar(zoo, tmp_path):
    pty = pytest.importorskip("pty", reason="this system has no pseudo-terminals")
    fill_folder(photos := tmp_path / "photos", 5)
    arguments = "embed", photos, "-o", tmp_path / "store", "-m", zoo("clip").path
    (ours, theirs), shown = pty.openpty(), bytearray()
    os.set_blocking(ours, False)

    def screen():
        with suppress(BlockingIOError):
            shown.extend(os.read(ours, 9999))
        return shown

    with subprocess.Popen(
        [sys.executable, "-c", HELD_JOB, *arguments],
        stdin=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    ) as job:
        try:
            wait_until(lambda: b"/5" in screen())
            job.stdin.close()
            wait_until(lambda: screen() and job.poll() is not None)  # a full terminal blocks it
        finally:
            job.kill()
    os.close(ours), os.close(theirs)
    assert job.returncode == 0
