"""Follows each guide from top to bottom, and compares what its commands print."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image
from support.clips import held, write_clip
from support.commands import vitpack_command
from support.serving import serving

GUIDES = sorted((Path(__file__).parents[2] / "docs/guides").glob("*.md"))
PRINTED_BY_PYTHON = {
    "products": "Tabby poster",
    "labels-and-clusters": r"0 \w+.jpg\n1 \w+.jpg",
    "own-model": "cat'",
    "videos-and-documents": "0.0 None",
}


def assert_alike(printed, shown):
    """Scores vary a little with the processor."""
    (words, numbers), (shown_words, shown_numbers) = (
        (re.sub(score, "", text).split(), list(map(float, re.findall(score, text))))
        for score in [r"-?\b[01]\.\d{4,}"]
        for text in (printed, shown)
    )
    assert words == shown_words
    assert numbers == pytest.approx(shown_numbers, abs=0.02)


@pytest.mark.real_weights
@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide(guide, home, capsys):
    (home / "media").mkdir()
    for folder in (home, home / "photos"):
        (folder / "dog.jpg").rename(folder / "bike.jpg")
    cat, motorcycle = (Image.open(name).resize((448, 300)) for name in ("cat.jpg", "bike.jpg"))
    write_clip(home / "media/clip.mp4", held([cat, motorcycle]))
    cat.save(home / "media/report.pdf", save_all=True, append_images=[motorcycle])
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", guide.read_text(), re.M | re.S)
    with ExitStack() as servers:
        address = ""
        for language, text in blocks[1:]:  # the first is the install
            if language == "csv":
                Path("products.csv").write_text(text)
            elif language == "python":
                capsys.readouterr()
                exec(text.replace("http://127.0.0.1:8000", address), {})
                assert re.search(PRINTED_BY_PYTHON[guide.stem], capsys.readouterr().out)
            else:
                assert language == "console"
                for step in text.split("$ vitpack ")[1:]:
                    line, _, shown = step.partition("\n")
                    if line.startswith("serve"):
                        address = servers.enter_context(serving(*line.split()[1:])).url
                        continue
                    result = vitpack_command(*shlex.split(line))
                    assert result.status == 0, result.errors
                    assert_alike(result.output.replace(f"{home}/", "/home/you/"), shown)
