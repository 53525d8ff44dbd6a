"""A real local Ray."""

import os
import signal
from functools import partial
from types import SimpleNamespace

import pandas
import pyarrow
import pytest
from pyarrow import parquet
from support.archives import tar_of
from support.colour import PROPHOTO, rgb_profile
from support.measures import assert_close
from support.pictures import encode, fill_folder, picture

import vitpack
from vitpack import embed_to_store
from vitpack.engine import Embed, Recipe
from vitpack.errors import Fault
from vitpack.jobs.planner import Read
from vitpack.ray import Embedder
from vitpack.sources.identity import RowKey
from vitpack.sources.records import Record
from vitpack.store.key_sets import KnownContents

ray = pytest.importorskip("ray", reason="Ray is not installed")


@pytest.fixture(scope="module")
def cluster():
    from vitpack.jobs.cluster import connected

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as the command has it
    with connected("local"):
        yield "auto"
    signal.signal(signal.SIGTERM, before)


def test_ray_leaves_the_handling_of_sigterm_alone(cluster):
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler


def test_an_input_that_kills_on_the_cluster_costs_only_itself(model, cluster):
    from vitpack.jobs.cluster import embed_on_cluster

    fatal = Record(RowKey("bomb.png", "", "1"), SimpleNamespace(read=partial(os._exit, 1)))
    tagged = encode(picture(), icc_profile=rgb_profile(PROPHOTO, 1.8))
    work = map(Read, [fatal, Record(RowKey("a.png", "", "2"), tagged)])
    recipe, task = Recipe.of(model._engine.info), Embed(ignore_profiles=True)
    done, failure = embed_on_cluster(cluster, recipe, task, work, KnownContents())
    assert failure.record.key.id == "bomb.png" and failure.error.kind is Fault.FATAL
    assert_close(done.vectors, model.embed_images([picture()]))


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
                if "ray::_Actor" in " ".join(child.cmdline()) and not killed:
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
