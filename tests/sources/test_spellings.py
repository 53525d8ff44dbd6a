"""A path in another Unicode normal form, or as a file URI."""

import os
import subprocess
import sys
from pathlib import Path
from unicodedata import normalize

import pytest
from support.commands import rows_of
from support.pictures import encode, picture

from vitpack import embed_to_store
from vitpack.system.paths import local_path

NFC, NFD, MIXED = "\u00e9t\u00e9", "e\u0301te\u0301", "\u00e9te\u0301"
SPELLINGS = {
    "NFC": lambda path: normalize("NFC", str(path)),
    "NFD": lambda path: normalize("NFD", str(path)),
    "URI": Path.as_uri,
    "URI in NFC": lambda path: Path(normalize("NFC", str(path))).as_uri(),
    "URI with a host": lambda path: path.as_uri().replace("//", "//localhost", 1),
    "short URI": lambda path: path.as_uri().replace("//", "", 1),
    "scheme alone": lambda path: f"file://{path}",
}


@pytest.mark.parametrize("how", SPELLINGS)
def test_any_spelling_gives_the_ids_on_the_disk(model, store, tmp_path, holds, how):
    spell, root = SPELLINGS[how], tmp_path / NFD
    names = [f"{NFC}/a b%20{NFD}.png", f"{NFC}/{MIXED}.png"]
    (root / NFC).mkdir(parents=True)
    for seed, name in enumerate(names):
        picture(seed=seed).save(root / name)
    (root / "list.txt").write_text("\n".join(spell(root / name) for name in names))
    (root / "relative.txt").write_text("\n".join(normalize("NFD", name) for name in names))
    assert embed_to_store(model, spell(root / NFC), store, root=spell(root)).embedded == 2
    for given in ([root / name for name in names], [root / "list.txt"], [root / "relative.txt"]):
        report = embed_to_store(model, map(spell, given), spell(store), root=spell(root))
        assert (report.embedded, report.unchanged, report.failed) == (0, 2, 0)
    holds(store, {name: seed for seed, name in enumerate(names)})


def test_two_files_that_differ_only_in_form_stay_two(tmp_path):
    for name in (NFC, NFD):
        (tmp_path / name).write_text(name)
    if len(list(tmp_path.iterdir())) == 1:
        pytest.skip("this file system takes both forms for one name")
    assert [Path(local_path(tmp_path / name)).read_text() for name in (NFC, NFD)] == [NFC, NFD]


def test_a_copy_that_changed_the_form_of_names_doubles_no_row(model, store, tmp_path):
    (tmp_path / f"{NFD}.png").write_bytes(encode(picture()))
    embed_to_store(model, tmp_path, store, root=tmp_path)
    (tmp_path / f"{NFD}.png").rename(tmp_path / f"{NFC}.png")
    report = embed_to_store(model, tmp_path, store, prune=True)
    assert (report.embedded, report.unchanged, report.pruned) == (0, 1, 0)
    assert list(rows_of(store).index) == [f"{NFD}.png"]


def test_a_list_names_its_files_in_the_c_locale_too(tmp_path):
    (tmp_path / f"{NFC}.png").write_bytes(b"x")
    (tmp_path / "list.txt").write_text(f"{NFC}.png", "utf-8")
    program = (
        "import sys; from vitpack.cli.images import Images;"
        "print(ascii([name for name, _ in Images(sys.argv[1:])]))"
    )
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", program, tmp_path / "list.txt"]
    found = subprocess.check_output(command, env=locale, text=True)
    assert found.strip() == ascii([f"{tmp_path}/{NFC}.png"])
