"""An input may be named like a page or a moment of another. No two rows then share an id."""

import pytest
from support.clips import held, write_clip, write_pdf
from support.commands import rows_of, vitpack_command
from support.pictures import picture

from vitpack import embed_to_store

ROWS = {
    "a.tif": ["D", "D#page=2"],
    "a.pdf": ["D#page=1", "D#page=2"],
    "a.mp4": ["D#t=0.0", "D#t=2.0"],
}


@pytest.fixture
def embed(model, store, tmp_path):
    """Runs a job on a list of these ids and files."""
    pages = [picture(seed=1), picture(seed=2)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    write_pdf(tmp_path / "a.pdf", pages)
    write_clip(tmp_path / "a.mp4", held(pages))
    for seed in (3, 4):
        picture(seed=seed).save(tmp_path / f"{seed}.png")

    def run(*rows, into=store, **keywords):
        listed = tmp_path / f"{into.name}.csv"
        listed.write_text("".join(f"{name},{file}\n" for name, file in [("id", "path"), *rows]))
        report = embed_to_store(
            model, listed, into, id_column="id", include=["video", "pdf"], **keywords
        )
        return report.embedded + report.unchanged, report.failed

    return run


@pytest.mark.parametrize("file", ROWS)
@pytest.mark.parametrize("is_file_first", [False, True])
@pytest.mark.parametrize("before", ["nothing", "the first input", "the later one's content"])
def test_the_later_input_fails(embed, store, errors_of, file, is_file_first, before):
    taken = ROWS[file][1]
    first, later = ("D", file), (taken, "3.png")
    wanted = ROWS[file] if is_file_first else [taken]
    if not is_file_first:
        first, later = later, first
    others = [("other", later[1])] if before == "the later one's content" else []
    if before != "nothing":
        embed(first, *others)
    for _ in range(2):
        counts, rows = embed(first, *others, later), rows_of(store)
        assert counts == (len(rows), 1)
        own = rows[rows.vitpack_input != "other"]
        assert list(own.index) == wanted and {*own.vitpack_input} == {first[0]}
        ((failed, reason),) = errors_of(store).items()
        assert failed == later[0] and f"{taken!r} names both" in reason


def test_ids_that_only_look_alike_are_all_kept(embed, store, holds):
    inputs = ("D", "a.tif"), ("D#page=3", "3.png"), ("E", "4.png"), ("E#page=2", "3.png")
    assert embed(*inputs) == (5, 0)
    holds(store, {"D": 1, "D#page=2": 2, "D#page=3": 3, "E": 4, "E#page=2": 3})


def test_an_input_that_fails_takes_no_id(embed, store, holds):
    assert embed(("D#page=1", "3.png"), ("D", "a.pdf"), ("D#page=2", "4.png")) == (2, 1)
    holds(store, {"D#page=1": 3, "D#page=2": 4})


def test_a_file_that_is_renamed_and_then_fails_keeps_its_rows(model, store, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    picture(seed=1).save(folder / "b.tif", save_all=True, append_images=[picture(seed=2)])
    picture(seed=3).save(folder / "a.tif#page=2", "PNG")
    assert embed_to_store(model, folder, store).embedded == 3
    before = list(rows_of(store).index)
    (folder / "b.tif").rename(folder / "a.tif")
    report = embed_to_store(model, folder, store)
    assert (report.failed, report.moved, report.copied, report.gone) == (1, 0, 0, 2)
    assert list(rows_of(store).index) == before


def test_an_input_that_gains_a_taken_page_keeps_no_stale_row(embed, store, holds):
    embed(("D", "4.png"), ("D#page=2", "3.png"))
    assert embed(("D", "a.tif"), ("D#page=2", "3.png")) == (1, 1)
    holds(store, {"D#page=2": 3})


def test_pages_replace_their_file_once_that_is_pruned(embed, store, holds):
    embed(("D", "a.pdf"))
    pages = ("D#page=1", "3.png"), ("D#page=2", "4.png")
    assert [embed(*pages, prune=True) for _ in range(2)] == [(0, 2), (2, 0)]
    holds(store, {"D#page=1": 3, "D#page=2": 4})


@pytest.mark.parametrize("output", ["joined", "pages", "picture"])
def test_a_merge_is_refused_and_changes_no_row(embed, tmp_path, holds, output):
    embed(("D", "a.tif"), into=tmp_path / "pages")
    embed(("D#page=2", "3.png"), into=tmp_path / "picture")
    stores = [tmp_path / name for name in ("pages", "picture") if name != output]
    result = vitpack_command("merge", *stores, "-o", tmp_path / output)
    assert result.status == 1 and "'D#page=2' names both" in result.errors
    holds(tmp_path / "pages", {"D": 1, "D#page=2": 2})
    holds(tmp_path / "picture", {"D#page=2": 3})
    assert not (tmp_path / "joined").exists()


def test_rows_that_a_merge_drops_take_no_id(embed, store, tmp_path, holds):
    embed(("D", "a.tif"), into=tmp_path / "old")
    embed(("D", "4.png"), ("D#page=2", "3.png"), into=tmp_path / "new")
    assert vitpack_command("merge", tmp_path / "old", tmp_path / "new", "-o", store).status == 0
    holds(store, {"D": 4, "D#page=2": 3})
