"""Runs the server of `vitpack browse` in this process."""

from contextlib import contextmanager

import vitpack
from vitpack.browse.library import Library
from vitpack.browse.server import serving


@contextmanager
def browsing(store, model=None):
    """Gives the address and the library. With no model, it is still being loaded."""
    library = Library(vitpack.open_store(store))
    if model is not None:
        library.queries.load(lambda: vitpack.open_store(store, model=model))
    with serving(library, 0) as address:
        yield address, library
