"""A real local Ray, and a real local S3 server."""

import lzma
import os
import signal
import socket
from functools import partial
from types import SimpleNamespace

import pandas
import pyarrow
import pytest
from pyarrow import fs, parquet
from support.archives import tar_of
from support.colour import PROPHOTO, rgb_profile
from support.commands import vitpack_command
from support.measures import assert_close
from support.pictures import encode, fill_folder, picture

import vitpack
from vitpack import embed_to_store
from vitpack.bulk.sources import Sources
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.lists import ListOptions
from vitpack.engine import EmbedImages
from vitpack.ray import Embedder

ray = pytest.importorskip("ray", reason="Ray is not installed")


@pytest.fixture(scope="module")
def cluster():
    from vitpack.bulk.cluster import connected

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as the command has it
    with connected("local"):
        yield "auto"
    signal.signal(signal.SIGTERM, before)


@pytest.fixture
def s3(monkeypatch):
    moto = pytest.importorskip("moto.server", reason="moto is not installed")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    query = (
        f"?endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http&region=us-east-1"
    )
    system, _ = fs.FileSystem.from_uri(f"s3://bucket{query}&allow_bucket_creation=true")
    system.create_dir("bucket")
    yield system, query
    server.stop()


def test_a_store_and_shards_on_s3(model, s3, tmp_path, write_shard, holds):
    system, query = s3
    write_shard(tmp_path / "a.tar", range(3))
    for name, content in {
        "a.tar": (tmp_path / "a.tar").read_bytes(),
        "x/b.png": encode(picture(seed=5)),
        "bad.png": b"junk",
    }.items():
        with system.open_output_stream(f"bucket/in/{name}") as file:
            file.write(content)
    inputs, store = f"s3://bucket/in{query}", f"s3://bucket/store{query}"
    assert embed_to_store(model, inputs, store).embedded == 4

    def intrude(report):
        with pytest.raises(vitpack.VitpackError, match="another job is writing"):
            embed_to_store(model, inputs, store)

    # As a killed job leaves it: no process has an id this large.
    system.open_output_stream(f"bucket/store/_lock-{socket.gethostname()}-{2**30}-0").close()
    report = embed_to_store(model, inputs, store, on_progress=intrude)
    assert (report.embedded, report.unchanged, report.failed) == (0, 4, 1)
    parquet.write_table(
        parquet.read_table("bucket/store", filesystem=system), tmp_path / "copy.parquet"
    )
    holds(
        tmp_path / "copy.parquet",
        {f"s3://bucket/in/a.tar/s{n:04d}": n for n in range(3)} | {"s3://bucket/in/x/b.png": 5},
    )
    result = vitpack_command("search", store, "a cat", "--html", tmp_path / "page.html")
    assert result.status == 0 and (tmp_path / "page.html").read_text().count("data:image/jpeg") == 4


def test_what_a_folder_on_s3_holds(model, s3, store, holds):
    system, query = s3
    parts = [tar_of([(f"{seed}.png", encode(picture(seed=seed)))]) for seed in range(2)]
    files = dict.fromkeys(["#recycle/a.png", "raw/a.png", "s/_vitpack.json", "s/a.png"], b"junk")
    files["a.tar.xz"] = b"".join(map(lzma.compress, parts))
    for name, content in files.items():
        with system.open_output_stream(f"bucket/e\u0301/{name}", compression=None) as file:
            file.write(content)
    folder = f"s3://bucket/\u00e9{query}"
    report = embed_to_store(model, folder, store, root=folder, exclude="raw")
    assert report.passed_over_by_kind == {"system folder": 1, "excluded": 1, "store": 1}
    holds(store, {"a.tar.xz/0": 0, "a.tar.xz/1": 1})


def test_a_list_on_s3_is_fetched_in_large_pieces(s3, caplog):
    system, query = s3
    with system.open_output_stream("bucket/list.csv") as file:
        file.write(b"text\n" + (b"a" * 99 + b"\n") * 5000)
    with caplog.at_level("INFO", "werkzeug"):
        rows = list(Sources(f"s3://bucket/list.csv{query}", None, ListOptions(texts=True)))
    assert len(rows) == 5000 and 0 < caplog.text.count("GET /bucket/list.csv") < 10


def test_names_that_pyarrow_refuses_cost_only_themselves(model, s3, store, errors_of):
    system, query = s3
    names = b"s3://bucket/a//b.png\ncaf\xe9.png\ngood.png"
    for name, content in {"list.txt": names, "good.png": encode(picture())}.items():
        with system.open_output_stream(f"bucket/{name}") as file:
            file.write(content)
    assert embed_to_store(model, f"s3://bucket/list.txt{query}", store).embedded == 1
    assert list(errors_of(store)) == ["s3://bucket/a//b.png", r"s3://bucket/caf\xe9.png"]
    with pytest.raises(vitpack.VitpackError, match="a//b cannot be read"):
        vitpack.open_store(f"s3://bucket/a//b{query}")


def test_ray_leaves_the_handling_of_sigterm_alone(cluster):
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler


def test_an_input_that_kills_its_actor_costs_only_itself(model, cluster, monkeypatch):
    from vitpack.bulk.cluster import embed_on_cluster

    fatal = Item("bomb.png", "", "1", SimpleNamespace(read=partial(os._exit, 1)))
    monkeypatch.setattr("vitpack.bulk.cluster._MOST_ATTEMPTS", 1)
    tagged = encode(picture(), icc_profile=rgb_profile(PROPHOTO, 1.8))
    items, task = [fatal, Item("a.png", "", "1", tagged)], EmbedImages(ignore_profiles=True)
    outcomes = list(embed_on_cluster(cluster, model._engine, items, task))
    ((item, reason),) = [failure for outcome in outcomes for failure in outcome.failures]
    assert item.id == "bomb.png" and "kills the process" in reason
    vectors = [vector for outcome in outcomes for vector in outcome.vectors]
    assert_close(vectors, model.embed_images([picture()]))


def test_the_embedder_and_what_batches_hold(zoo, model):
    options = {"texts": True, "column": "text", "on_error": "skip", "precision": "float32"}
    embedder = Embedder(zoo("clip").path, **options)
    numbers = pandas.array([2**60 + 1, None, 3], "Int64")
    batch = pandas.DataFrame({"text": ["a cat", None, "a dog"], "n": numbers}, index=[2, 1, 0])
    result = embedder(batch)
    assert list(result["n"]) == [2**60 + 1, 3]
    assert_close(list(result["embedding"]), model.embed_texts(["a cat", "a dog"]))
    assert len(embedder(batch[1:2])) == 0
    assert embedder({"text": [None]})["embedding"].shape == (0, model.dim)
    with pytest.raises(vitpack.InputError, match="Arrow batches"):
        embedder(pyarrow.table({"text": ["a cat"]}))


def test_ray_writes_the_same_store_though_an_actor_is_killed(
    model, cluster, store, tmp_path, write_shard, holds, errors_of
):
    import psutil

    folder = tmp_path / "photos"
    seeds = {path: seed for seed, path in enumerate(fill_folder(folder, 1500))}
    seeds |= write_shard(folder / "a.tar", range(2000, 2050))
    (folder / "bad.png").write_text("junk")
    embed_to_store(model, list(seeds)[:10], store)
    killed = []

    def kill_an_actor(report):
        if report.embedded and not killed:
            for child in psutil.Process().children(recursive=True):
                if "MapWorker" in " ".join(child.cmdline()) and not killed:
                    os.kill(child.pid, signal.SIGKILL)
                    killed.append(child.pid)

    report = embed_to_store(model, folder, store, ray=cluster, on_progress=kill_an_actor)
    assert killed and (report.embedded, report.unchanged, report.failed) == (1540, 10, 1)
    assert report.passed_over_by_kind == {".json": 1}  # which an actor met in the shard
    holds(store, seeds)
    assert list(errors_of(store)) == [str(folder / "bad.png")]
    (folder / "bad.png").unlink()
    assert embed_to_store(model, folder, store, ray=cluster).unchanged == 1550


def test_captions_on_ray(model, cluster, store, tmp_path):
    shard = tmp_path / "a.tar"
    shard.write_bytes(tar_of([("a.png", encode(picture())), ("a.txt", b"a cat")]))
    embed_to_store(model, shard, store, ray=cluster, caption_column="txt", keep_columns="txt")
    (row,) = parquet.read_table(store).to_pylist()
    score = float(model.embed_images([picture()])[0] @ model.embed_texts(["a cat"])[0])
    assert (row["txt"], row["caption_score"]) == ("a cat", pytest.approx(score, abs=1e-5))


def test_the_embedder_in_a_pipeline_of_ones_own(zoo, model, cluster, tmp_path):
    paths = fill_folder(tmp_path, 6)
    paths[2].write_text("junk")
    options = {
        "model": zoo("clip").path,
        "column": "bytes",
        "on_error": "skip",
        "precision": "float32",
    }
    rows = (
        ray.data.from_items([{"n": n, "bytes": path.read_bytes()} for n, path in enumerate(paths)])
        .map_batches(
            Embedder,
            fn_constructor_kwargs=options,
            batch_size=4,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        .take_all()
    )
    assert sorted(row["n"] for row in rows) == [0, 1, 3, 4, 5]
    assert_close(
        [row["embedding"].copy() for row in rows],
        model.embed_images([paths[row["n"]] for row in rows]),
    )
