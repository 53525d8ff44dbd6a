"""What a terminal is sent."""

import os
import subprocess

import pytest
from support.commands import COMMAND
from support.pictures import picture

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
