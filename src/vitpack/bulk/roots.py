"""A store has one root for its ids, which may move."""

from dataclasses import replace
from itertools import islice

from vitpack.bulk.locations import Location, unescape
from vitpack.bulk.sources.tracing import container_of
from vitpack.bulk.store import tidying
from vitpack.bulk.store.manifest import Manifest
from vitpack.bulk.store.parts import list_parts
from vitpack.errors import Keyword, Message, VitpackError

_SAMPLED_ROWS = 1000


def follow_root(store: Location, manifest: Manifest, root: Location | None) -> None:
    """Rewrites the sources if the files are now under `root`. Any other change is refused."""
    if root is None or manifest.root == str(root):
        return
    if manifest.root is None:
        raise VitpackError(
            Message(
                f"{store} was made without a root; leave ",
                Keyword("root"),
                " out, or use a new store",
            )
        )
    old, new = f"{manifest.root.rstrip('/')}/", str(root / "")
    rows = (row for part in list_parts(store) for row in part.labels() if row[1].startswith(old))
    sample = list(islice(rows, _SAMPLED_ROWS))
    if sample and not any(
        _is_at(root, source.removeprefix(old), mark) for _, source, mark in sample
    ):
        raise VitpackError(
            f"{store} has the root {manifest.root}, and its files are not under {root}; "
            "use that root, or another store"
        )
    tidying.move_sources(store, old, new)
    replace(manifest, root=str(root)).write(store)


def _is_at(root: Location, source: str, fingerprint: str) -> bool:
    status = (root / unescape(container_of(source))).respelt().status()
    size, is_file, _ = fingerprint.partition(":")  # a copy keeps a file's size, if not its time
    return status is not None and (not is_file or size == str(status.size))
