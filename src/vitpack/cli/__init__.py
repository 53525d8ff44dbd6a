"""The `vitpack` command. Each command imports what it needs when it runs, so help is instant."""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

from vitpack.cli import (
    bench,
    browse,
    check,
    classify,
    duplicates,
    embed,
    export,
    features,
    info,
    merge,
    search,
    serve,
    update,
)
from vitpack.cli.loading import Command
from vitpack.cli.output import FAILED, prepare_streams, say
from vitpack.errors import VitpackError
from vitpack.system.installation import distribution
from vitpack.system.processes import interrupt_when_asked_to_stop, is_broken_pipe

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long words short
    context_settings={"help_option_names": ["-h", "--help"]},
)
_EXAMPLES: dict[Command, str] = {
    embed.embed: "embed photos -o photos.store",
    update.update: "update photos.store --prune",
    search.search: 'search photos.store "a red bicycle" -k 5',
    duplicates.duplicates: "duplicates photos.store",
    browse.browse: "browse photos.store",
    classify.classify: 'classify photos -l "a cat" -l "a dog"',
    export.export: "export photos.store -o vectors.npy",
    merge.merge: "merge photos.store scans.store -o all.store",
    features.features: "features cat.jpg -o features -m facebook/dinov2-small",
    check.check: "check photos --precision int8",
    info.info: "info photos.store",
    bench.bench: "bench --precision int8",
    serve.serve: "serve -m google/siglip2-base-patch16-224 --port 8000",
}
for _command, _example in _EXAMPLES.items():
    _settings = {"auto_envvar_prefix": "VITPACK"} if _command is serve.serve else {}
    app.command(epilog=f"Example: vitpack {_example}", context_settings=_settings)(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"vitpack {distribution()[1]}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Fast image and text encoders: CLIP, SigLIP, DINO, and the towers of VLMs."""


def main() -> None:
    gc.disable()  # until a model is loaded: collecting among the imports is slow
    prepare_streams()
    status = run()
    # An ordinary exit would wait for decoder threads and take every module apart, which is slow.
    atexit._run_exitfuncs()  # noqa: SLF001 (no public call runs them)
    sys.stderr.flush()
    os._exit(status)


def _flag(keyword: str) -> str:
    singular = {"keep_columns": "keep_column", "allow_hosts": "allow_host"}.get(keyword, keyword)
    return f"--{singular.replace('_', '-')}"


def run() -> int:
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    interrupt_when_asked_to_stop()
    try:
        try:
            app(windows_expand_args=False)  # it would expand --exclude and queries too
        finally:
            sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except VitpackError as error:
        say(f"error: {error.spelt(_flag)}")
    except OSError as error:
        if not is_broken_pipe(error):  # as under `| head`
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return FAILED
