"""The files in deploy/ and their page name only commands, flags and files that exist."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from support.commands import vitpack_command

from vitpack.cli import app

ROOT = Path(__file__).parents[2]
CONTAINER = (ROOT / "deploy/Containerfile").read_text()
UNIT = (ROOT / "deploy/vitpack.service").read_text()
COMMANDS = {
    "container": json.loads(re.search(r"^ENTRYPOINT (.+)", CONTAINER, re.M)[1]),
    "unit": shlex.split(re.search(r"^ExecStart=(.+)", UNIT, re.M)[1]),
}


@pytest.mark.parametrize(
    ("name", "variable", "starts"),
    [
        ("unit", None, True),
        ("container", None, False),
        ("container", "VITPACK_API_KEY", True),
        ("container", "VITPACK_NO_AUTH", True),
    ],
)
def test_the_command_is_accepted_unless_it_is_open_to_all(name, variable, starts, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, "1")
    started = []
    monkeypatch.setattr("vitpack.cli.serve.load_engine", lambda path, **_: path)
    monkeypatch.setattr("vitpack.server.running.run", lambda *given, **_: started.append(given))
    program, *arguments = COMMANDS[name]
    result = vitpack_command(*arguments)
    assert (Path(program).name, result.status, len(started)) == (
        "vitpack",
        0 if starts else 2,
        starts,
    )


def test_the_flags_on_the_page_exist():
    serve = typer.main.get_command(app).commands["serve"]
    known = {flag for parameter in serve.params for flag in parameter.opts}
    named = set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs/deployment.md").read_text()))
    assert named and named <= known


def test_what_the_container_copies_exists():
    lines = re.findall(r"^COPY (?!--from)(.+) \S+$", CONTAINER, re.M)
    names = " ".join(lines).split()
    assert names and [name for name in names if not (ROOT / name).exists()] == []
