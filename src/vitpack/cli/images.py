"""The images that a command's arguments name, for commands that write no store."""

from collections import Counter
from collections.abc import Iterator

from vitpack.bulk.embedding import image_source
from vitpack.bulk.sources import Sources, is_input
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.lists import ListOptions
from vitpack.bulk.sources.passing import PassedOver, describe_passed_over
from vitpack.bulk.sources.shards import Shard
from vitpack.cli.output import say
from vitpack.spec import DecodeSettings


def find_images(inputs: list[str]) -> Iterator[tuple[str, object]]:
    """Each image's id, and what the decoder takes for it. Wrong inputs are refused at once."""
    sources, settings = Sources(inputs, None, ListOptions()), DecodeSettings()
    sources.require_some()
    return ((item.id, image_source(item.content, settings)) for item in _items(sources, settings))


def _items(sources: Sources, settings: DecodeSettings) -> Iterator[Item]:
    passed: Counter[str] = Counter()
    for outer in sources:
        for entry in outer.entries(settings) if isinstance(outer, Shard) else [outer]:
            if isinstance(entry, PassedOver):
                passed[entry.kind] += 1
            elif is_input(entry):
                yield entry
            else:
                passed[PassedOver.by_suffix(entry.source).kind] += 1
    for line in describe_passed_over(passed):
        say(line)
