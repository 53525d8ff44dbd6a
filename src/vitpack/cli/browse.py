"""`vitpack browse`."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from html import escape
from pathlib import Path
from typing import Annotated

import typer

from vitpack.cli import matches, options
from vitpack.cli.loading import (
    Loading,
    load_stored_engine,
    loading_options,
)
from vitpack.cli.output import say
from vitpack.errors import VitpackError


@loading_options()
def browse(
    loading: Loading,
    store: matches.StorePath,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default 8400, or any if that is taken.")
    ] = None,
    no_open: Annotated[bool, typer.Option("--no-open", help="Do not open a browser.")] = False,
    model: options.StoreModel = None,
    allow_host: options.AllowHost = None,
) -> None:
    """Look through a store and search it, on a page that only you can open."""
    from vitpack.browse.library import Library
    from vitpack.browse.server import serving
    from vitpack.store.reader import Reader

    reader = Reader(store, hosts=options.split_commas(allow_host))
    library = Library(reader)
    with serving(library, port) as address, ExitStack() as stack, suppress(KeyboardInterrupt):
        print(address, flush=True)
        say("press Ctrl-C to stop")
        if not no_open and sys.stdout.isatty():
            _open_browser(stack.enter_context(_redirect_to(address)))
        try:  # the page works meanwhile
            library.queries.load(lambda: load_stored_engine(reader, model, loading))
        except VitpackError as error:
            say(f"warning: browsing without the model, so without searches: {error}")
        while True:  # on Windows no key interrupts an endless wait
            time.sleep(0.5)


@contextmanager
def _redirect_to(address: str) -> Iterator[str]:
    """A page in a private folder. Other accounts could read the token on a command line."""
    with tempfile.TemporaryDirectory(prefix="vitpack-") as folder:
        page = Path(folder, "browse.html")
        page.write_text(f'<meta http-equiv="refresh" content="0; url={escape(address)}">', "utf-8")
        yield page.as_uri()


def _open_browser(address: str) -> None:
    import webbrowser

    # With no display it would start a text browser in this terminal.
    if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(os.environ):
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
