"""`vitpack search`."""

import json
import warnings
from pathlib import Path
from typing import Annotated

import typer

from vitpack.cli import options
from vitpack.cli.output import printable, say
from vitpack.errors import VitpackError


def search(
    store: Annotated[str, typer.Argument(help="A store that `vitpack embed` wrote.")],
    text: Annotated[str | None, typer.Argument(help="What to look for.")] = None,
    image: Annotated[str | None, typer.Option(help="Look for images like this one.")] = None,
    k: Annotated[int, typer.Option("-k", min=1, help="How many matches.")] = 10,
    as_json: options.AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Also write a contact sheet.")] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="Where the store's model is, if it moved.")
    ] = None,
    precision: options.PrecisionName = "auto",
    device: options.Device = "auto",
) -> None:
    """Find a store's best matches for a text or an image."""
    if (text is None) == (image is None):
        raise typer.BadParameter("give either a text or --image")
    from vitpack.bulk.contact_sheet import contact_sheet
    from vitpack.bulk.search import open_store
    from vitpack.bulk.store.manifest import required_manifest
    from vitpack.model.columns import names_an_image

    if names_an_image(text):
        say("warning: the query is searched for as words; for the picture, put --image before it")
        warnings.filterwarnings("ignore", "the query is searched for as words")
    keywords = required_manifest(store).keywords()
    own = keywords.pop("model")
    loaded = options.load_model(model or own, precision=precision, device=device, **keywords)
    opened = open_store(store, model=loaded)
    matches = opened.search(text, image=image, k=k)
    if as_json:
        print(json.dumps(list(map(vars, matches)), indent=2, default=str))
    else:
        for match in matches:
            cells = [f"{match.score:.4f}", match.id, *map(str, match.columns.values())]
            print("\t".join(map(printable, cells)))
    if html is not None:
        try:
            page = contact_sheet(opened, printable(text or image or ""), matches)
            html.write_text(page, encoding="utf-8")
        except OSError as error:
            raise VitpackError(f"{html} cannot be written: {error.strerror}") from error
