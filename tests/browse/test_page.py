"""The page of `vitpack browse`, in Chromium."""

import os
import re
import shutil
import threading
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright
from support.browsing import browsing
from support.pictures import fill_folder, picture

import vitpack
from vitpack.cli.browse import _redirect_to
from vitpack.store.query.duplicates import duplicates

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH; install it, or set CHROMIUM to a Chrome's path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1200, "height": 700}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert not faults


def card(page, path):
    return page.locator(".card").and_(page.get_by_title(str(path), exact=True))


def expect_first(page, ids):
    for index, item_id in enumerate(ids):
        expect(page.locator(".card").nth(index)).to_have_attribute("title", str(item_id))


def best(photos, model, **query):
    return [m.id for m in vitpack.open_store(photos.store, model=model).search(k=3, **query)]


def test_scrolling_loads_more_and_the_place_survives_back_and_reload(page, photos):
    page.goto(photos.address)
    expect(page.locator(".card")).to_have_count(60)
    page.locator(".card").last.scroll_into_view_if_needed()
    expect(page.locator(".card")).to_have_count(120)
    chosen = card(page, photos.paths[70])
    chosen.click()
    expect(page.get_by_role("dialog")).to_contain_text(photos.paths[70])
    place = page.evaluate("scrollY")
    page.get_by_text("More like this").click()
    expect(page.locator("h1")).to_contain_text("Like ")
    page.go_back()
    page.get_by_label("Close").click()
    expect(chosen).to_be_focused()
    assert page.evaluate("scrollY") == place > 1000
    page.reload()
    expect(chosen).to_be_focused()
    assert page.evaluate("scrollY") == place


def test_searching_by_keyboard_and_within_a_folder(page, photos, model):
    page.goto(photos.address)
    expect_first(page, photos.paths[:1])
    page.keyboard.type("/a cat\n")
    expect_first(page, found := best(photos, model, text="a cat"))
    for key in ("ArrowDown", "ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text(found[2])
    page.keyboard.press("Escape")
    expect(card(page, found[2])).to_be_focused()
    page.locator(".chip", has_text="few").press("Enter")
    expect(page.locator(".card")).to_have_count(4)
    page.reload()
    expect_first(page, best(photos, model, text="a cat", under=photos.top / "few"))
    expect(page.get_by_role("searchbox")).to_have_value("a cat")


def test_names_stay_text_and_a_missing_file_says_so_on_a_phone(page, photos):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(photos.address)
    expect(card(page, photos.gone)).to_contain_text("File missing")
    expect(card(page, photos.hostile)).to_contain_text(photos.hostile.name + photos.caption)
    expect(card(page, photos.hostile).locator("img")).to_have_js_property("naturalWidth", 64)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    card(page, photos.hostile).click()
    for text in (str(photos.hostile), photos.caption, "64 \u00d7 48"):
        expect(page.locator("#facts")).to_contain_text(text)
    expect(page.get_by_label("Close")).to_be_in_viewport(ratio=1)
    page.get_by_label("Close").click()
    card(page, photos.gone).click()
    expect(page.get_by_role("dialog")).to_contain_text("is gone")
    page.get_by_text("More like this").click()
    expect(page.locator("#count")).to_contain_text("133 closest")
    page.go_back()
    page.locator("#facts").get_by_role("link", name="few").click()
    expect(page.locator("#count")).to_have_text("4 images")


def test_a_chosen_or_dropped_image(page, photos):
    def drop(content):
        make = "b => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(b)], 'a')); return d }"
        page.dispatch_event(
            "main", "drop", {"dataTransfer": page.evaluate_handle(make, [*content])}
        )

    page.goto(photos.address)
    expect_first(page, photos.paths[:1])
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="By image").click()
    chooser.value.set_files(photos.paths[50])
    expect_first(page, [photos.paths[50]])
    drop(photos.hostile.read_bytes())
    expect_first(page, [photos.hostile])
    page.go_back()
    page.reload()
    expect_first(page, [photos.paths[50]])
    drop(b"words")
    expect(page.get_by_role("alert")).to_contain_text("is not an image")


def test_similar_rows_side_by_side(page, photos):
    page.goto(photos.address + "&view=similar")
    expect(page.locator("#count")).to_contain_text("group")
    page.get_by_role("slider").press("End")
    expect(page).to_have_url(re.compile("min=1$"))
    expect(page.locator(".card")).to_have_count(2)
    size = -(-photos.copy.stat().st_size // 1000)
    expect(card(page, photos.copy)).to_contain_text(f"64 \u00d7 48 · {size} kB")
    left, right = (each.bounding_box() for each in page.locator(".card").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    expect(page.locator(".best")).to_have_count(0)


def test_the_best_of_a_large_group_of_copies_is_marked(page, model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    original = picture(256, 192)
    original.save(folder / "z.png")
    for number in range(27):
        original.reduce(2).save(folder / f"{number}.jpg", quality=70 + number)
    vitpack.embed_to_store(model, folder, tmp_path / "store")
    (folder / "0.jpg").unlink()
    with browsing(tmp_path / "store") as (address, _):
        page.goto(address)
        page.get_by_role("link", name="Duplicates").click()
        expect(page.locator(".group h2")).to_have_text("The first 24 of 27 copies")
        expect_first(page, [folder / "z.png"])
        expect(page.locator(".card", has=page.locator(".best"))).to_contain_text(["z.png"])
        expect(page.locator("#count")).to_contain_text("1 row missing")
        expect(page.get_by_role("slider")).to_be_hidden()
        (folder / "z.png").unlink()
        page.get_by_role("button", name="Check again").click()
        expect(page.locator(".group h2")).to_have_text("The first 24 of 26 copies")


def test_the_token_is_needed_once_and_leaves_the_address(page, photos):
    plain = photos.address.partition("?")[0]
    page.goto(plain)
    expect(page.get_by_role("alert")).to_contain_text("with its token")
    with _redirect_to(photos.address) as address:
        page.goto(address)
        expect_first(page, photos.paths[:1])
    expect(page).to_have_url(plain)
    page.goto(plain + "?view=similar")
    expect(page.locator("#count")).to_contain_text("group")
    assert not page.context.cookies()


def test_duplicates_are_found_once_while_browsing_goes_on(page, photos):
    finish = threading.Event()

    def held_up(read, score, wanted, on_progress):
        on_progress(1, 4)
        finish.wait(60)
        return duplicates(read, score, wanted, on_progress)

    with (
        browsing(photos.store) as (address, _),
        mock.patch("vitpack.store.reader.duplicates", side_effect=held_up) as runs,
    ):
        page.goto(address + "&view=similar&min=1")
        expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.25)
        page.get_by_role("link", name="Library").click()
        expect_first(page, photos.paths[:1])
        finish.set()
        page.go_back()
        expect(page.locator("#count")).to_contain_text("1 group")
        assert runs.call_count == 1


def test_a_search_waits_for_the_model_and_a_late_answer_is_dropped(page, photos, model):
    with browsing(photos.store) as (address, library):
        page.goto(address + "&q=a+cat")
        expect(page.locator("#state")).to_contain_text("Loading the model")
        page.get_by_role("link", name="Library").click()
        expect_first(page, photos.paths[:3])
        with page.expect_response("**/api/store?*"):
            library.queries.load(lambda: model._engine)
        assert (
            page.eval_on_selector_all(".card", "all => all.map(c => c.title)") == photos.paths[:60]
        )
    page.get_by_role("link", name="Duplicates").click()
    expect(page.get_by_role("alert")).to_contain_text("Is it still running?")


def test_a_model_with_no_text_tower_and_an_empty_store(page, zoo, tmp_path):
    dino = vitpack.load(zoo("dinov3").path)
    vitpack.embed_to_store(dino, fill_folder(tmp_path / "in", 1), tmp_path / "store")
    for part in (tmp_path / "store").glob("part-*"):
        part.unlink()
    with browsing(tmp_path / "store", dino) as (address, _):
        page.goto(address)
        expect(page.get_by_role("note")).to_contain_text("Search by image")
        expect(page.locator("#state")).to_contain_text("This store is empty")
        page.keyboard.type("/a cat\n")
        expect(page.get_by_role("alert")).to_contain_text("no text tower")


def test_a_store_of_texts(page, model, tmp_path):
    (tmp_path / "texts.txt").write_text("a cat\n<b>a dog</b>\n")
    vitpack.embed_to_store(model, tmp_path / "texts.txt", tmp_path / "store", texts=True)
    with browsing(tmp_path / "store", model) as (address, _):
        page.goto(address + "&q=<b>a dog</b>")
        expect(page.locator(".card .text")).to_have_text(["<b>a dog</b>", "a cat"])
