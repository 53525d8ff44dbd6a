"""A product list, kept current."""

import email.utils
import time

import numpy as np
import pytest
from support.archives import tar_of
from support.commands import rows_of, vitpack_command
from support.pictures import encode, fill_folder, picture
from support.serving import data_uri, serving
from support.web import website

import vitpack
from vitpack import embed_to_store


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr("vitpack.sources.downloads._FIRST_PAUSE_SECONDS", 0.001)
    with website() as site:
        site.files = {f"/{seed}.png": encode(picture(seed=seed)) for seed in range(5)}
        yield site


@pytest.fixture
def save(site, tmp_path):
    def save(prices):
        """As a German spreadsheet does."""
        rows = "".join(
            f"s{n};http://{site.host}/{n}.png;{price}\r\n" for n, price in prices.items()
        )
        (tmp_path / "shop.csv").write_bytes(f"SKU;Image;Preis\r\n{rows}".encode("utf-8-sig"))
        return tmp_path / "shop.csv"

    return save


@pytest.fixture
def embed(model, site, store, save):
    options = {"id_column": "sku", "keep_columns": "preis", "allow_hosts": site.host}
    return lambda prices, **more: embed_to_store(model, save(prices), store, **options | more)


def test_a_shop_from_its_list_to_its_search(zoo, model, site, store, save, embed):
    embed({0: "9,99", 1: "24,50", 2: "120,00"})

    def update(*more):
        return vitpack_command("update", store, "--precision", "float32", *more)

    with serving(
        "--store", store, "--api-key", "k", headers={"Authorization": "Bearer k"}
    ) as server:

        def found(**body):
            response = server.post("/v1/search", **body)
            assert response.status_code == 200, response.text
            return [(match["id"], match["columns"]["preis"]) for match in response.json()["data"]]

        assert found(image=data_uri(picture(seed=1)), k=1) == [("s1", "24,50")]
        expected = vitpack.open_store(store, model=model).search("a cat", where="preis>10")
        answer = server.post("/v1/search", text="a cat", where="preis>10").json()["data"]
        assert [(m["id"], pytest.approx(m["score"], abs=1e-5)) for m in answer] == [
            (m.id, m.score) for m in expected
        ]

        save({0: "19,99", 1: "24,50", 2: "120,00"})
        assert (
            update("--allow-host", site.host).output
            == "0 embedded, 3 unchanged, 0 failed; of the unchanged, 1 relabelled\n"
        )
        vector = model.embed_images(picture(seed=0)).tolist()
        assert found(vector=vector, min_score=0.99999) == [("s0", "19,99")]

        save({0: "19,99", 2: "120,00", 3: "5,00"})
        assert (
            update("--allow-host", site.host, "--prune").output
            == "1 embedded, 2 unchanged, 0 failed, 1 pruned\n"
        )
        assert sorted(found(text="a", where={"id": ["s1", "s3"]})) == [("s3", "5,00")]

        del site.heard[:]
        result = update("--prune")  # the store does not grant the host
        assert result.status == 3 and "--allow-host" in result.errors and not site.heard
        assert len(found(text="a")) == 3

        bad = [{}, {"text": "a", "vector": vector}, {"vector": [1.0]}, {"text": "a", "k": 0}, {"text": "a", "k": 10**6}, {"text": "a", "where": "size>1"}, {"text": "a", "under": "/"}, {"image": f"http://{site.host}/0.png"}]  # fmt: skip
        assert [server.post("/v1/search", **body).status_code for body in bad] == [400] * len(bad)
        assert (
            server.http.post(
                "/v1/search", json={"text": "a"}, headers={"Authorization": ""}
            ).status_code
            == 401
        )
        assert server.metric('requests_total{route="/v1/search",status="200"}') == 5


@pytest.mark.parametrize("has_tags", [True, False])
def test_a_new_picture_at_the_same_address(site, store, embed, holds, has_tags):
    site.has_tags = has_tags
    embed({0: 1, 1: 1})
    site.files["/1.png"] = encode(picture(seed=9))
    assert embed({0: 1, 1: 1}).embedded == 1
    holds(store, {"s0": 0, "s1": 9})
    assert (304 in [status for _, status, _ in site.heard]) == has_tags


class InTwoSeconds:
    """A date that counts from when the header is sent, however long the job takes to ask."""

    def __str__(self):
        return email.utils.formatdate(time.time() + 2, usegmt=True)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(site, embed, as_date):
    after = InTwoSeconds() if as_date else "1"
    site.answers["/0.png"] = [(429, {"Retry-After": after})]
    assert embed({0: 1}).embedded == 1
    (_, _, first), (_, _, second) = site.heard
    assert second - first > 0.9  # a date has whole seconds


@pytest.mark.parametrize("answer", [(503, {}), (403, {}), (429, {"Retry-After": "3600"})])
def test_an_address_that_fails_keeps_its_row_and_one_that_is_gone_does_not(
    site, store, embed, answer
):
    embed({0: 1, 1: 1, 2: 1})
    site.answers["/0.png"] = [answer] * 9
    del site.files["/1.png"]
    report = embed({0: 2, 1: 2, 2: 2}, prune=True)
    assert (report.unchanged, report.failed, report.pruned) == (1, 2, 1)
    assert rows_of(store).preis.to_dict() == {"s0": "2", "s2": "2"}


def test_a_redirect_to_a_host_that_is_not_allowed(site, embed):
    with website() as other:
        site.answers["/0.png"] = [(302, {"Location": f"http://{other.host}/0.png"})]
        assert "is not allowed" in embed({0: 1}).last_error and not other.heard


def test_copies_among_addresses_need_their_host_again(site, store, embed):
    site.files["/1.png"] = site.files["/0.png"]
    embed({0: 1, 1: 1})
    assert vitpack.open_store(store).duplicates() == []
    (group,) = vitpack.open_store(store, allow_hosts=site.host).duplicates()
    assert {match.id for match in group} == {"s0", "s1"}


@pytest.fixture
def no_images(model, monkeypatch):
    return lambda: monkeypatch.setattr(type(model._engine.towers.image()), "pooled", None)


def test_columns_change_and_are_added_without_the_model(model, store, tmp_path, no_images):
    a, b = fill_folder(tmp_path / "in", 2)
    listed, shard = tmp_path / "a.csv", tmp_path / "a.tar"
    shard.write_bytes(
        tar_of([("x.png", encode(picture(seed=5))), ("x.txt", b"t"), ("x.cls", b"7")])
    )
    listed.write_text(f"image,price,cls,txt\n{a},1,3,a cat\n{b},2,4,a dog\n")
    embed_to_store(model, [listed, shard], store, keep_columns="price", caption_column="txt")
    before = rows_of(store)
    no_images()
    listed.write_text(f"image,price,cls,txt\n{a},5,3,a cat\n{b},2,4,a bird\n")
    embed_to_store(model, [listed, shard], store, keep_columns="cls")
    rows = rows_of(store)
    assert list(rows.columns[3:6]) == ["price", "cls", "caption_score"]
    assert (list(rows.price[1:]), list(rows.cls)) == (["5", "2"], ["7", "3", "4"])
    assert np.array_equal(np.stack(rows.embedding), np.stack(before.embedding))
    assert rows.caption_score[str(a)] == before.caption_score[str(a)]
    assert rows.caption_score[str(b)] == pytest.approx(
        rows.embedding[str(b)] @ model.embed_texts("a bird"), abs=1e-5
    )
    embed_to_store(model, a.parent, store)  # a folder says nothing of the columns
    assert rows_of(store).drop(columns="embedding").equals(rows.drop(columns="embedding"))


def test_prune_leaves_what_other_inputs_hold(model, store, tmp_path):
    (in_folder,), (in_both, only, stays) = (
        fill_folder(tmp_path / "f", 1),
        fill_folder(tmp_path / "g", 3, 1),
    )
    one, two = tmp_path / "one.txt", tmp_path / "two.txt"
    one.write_text(f"{in_folder}\n{in_both}\n{only}\n{stays}\n"), two.write_text(f"{in_both}\n")
    for given in (in_folder.parent, two, one):
        embed_to_store(model, given, store)
    one.write_text(f"{stays}\n")
    assert embed_to_store(model, one, store).gone == 1
    assert embed_to_store(model, one, store, prune=True).pruned == 1
    assert set(rows_of(store).index) == set(map(str, [in_folder, in_both, stays]))


def test_a_row_that_cannot_be_parsed_is_not_taken_for_removed(model, store, tmp_path):
    a, b = fill_folder(tmp_path, 2)
    (listed := tmp_path / "a.csv").write_text(f"id,image\na,{a}\nb,{b}\n")
    embed_to_store(model, listed, store, id_column="id")
    listed.write_text(f"id,image\na,{a}\nb,{b},oops\n")
    report = embed_to_store(model, listed, store, prune=True)
    assert (report.failed, report.pruned, report.unreachable) == (1, 0, {str(listed): 1})
