"""`vitpack duplicates`."""

from typing import Annotated

import typer

from vitpack.cli import matches, options
from vitpack.cli.output import say
from vitpack.spec import DUPLICATE_SCORE


def duplicates(
    store: matches.StorePath,
    min_score: Annotated[
        float, typer.Option(min=-1, max=1, help="The least cosine between two copies.")
    ] = DUPLICATE_SCORE,
    under: matches.Under = None,
    where: matches.Where = None,
    as_json: options.AsJson = False,
    html: matches.Html = None,
) -> None:
    """List groups of images that are nearly the same. Nothing is deleted."""
    from vitpack.bulk.contact_sheet import Section
    from vitpack.bulk.search import open_store
    from vitpack.cli.progress import share_done

    opened = open_store(store)
    with share_done("of the pairs compared") as show:
        groups = opened.duplicates(min_score, under=under, where=where, on_progress=show)
    if as_json:
        matches.print_json(groups)
    else:
        for number, group in enumerate(groups, 1):
            matches.print_lines(group, str(number))
    say(f"{sum(map(len, groups))} rows in {len(groups)} groups, from a cosine of {min_score:g}")
    if html is not None:
        sections = [Section(f"Group {number}", group) for number, group in enumerate(groups, 1)]
        matches.write_sheet(html, opened, "Duplicates", sections)
