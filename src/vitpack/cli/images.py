"""The images that a command's arguments name, for commands that write no store."""

from collections.abc import Iterator

from vitpack.bulk.embedding import image_source
from vitpack.bulk.sources import Sources, is_input
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.lists import ListOptions
from vitpack.spec import DecodeSettings


def find_images(inputs: list[str]) -> Iterator[tuple[str, object]]:
    """Each image's id, and what the decoder takes for it. Wrong inputs are refused at once."""
    sources, settings = Sources(inputs, None, ListOptions()), DecodeSettings()
    sources.require_some()
    groups = ([entry] if isinstance(entry, Item) else entry.items(settings) for entry in sources)
    items = (item for group in groups for item in group if is_input(item))
    return ((item.id, image_source(item.content, settings)) for item in items)
