"""A real local Ray, and a real local S3 server."""

import os
import signal
import socket

import pytest
from pyarrow import fs, parquet
from support.commands import vitpack_command
from support.measures import assert_close
from support.pictures import encode, fill_folder, picture

import vitpack
from vitpack import embed_to_store

ray = pytest.importorskip("ray", reason="Ray is not installed")


@pytest.fixture(scope="module")
def cluster():
    from vitpack.bulk.cluster import connected

    with connected("local"):
        yield "auto"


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
    holds(store, seeds)
    assert list(errors_of(store)) == [str(folder / "bad.png")]
    (folder / "bad.png").unlink()
    assert embed_to_store(model, folder, store, ray=cluster).unchanged == 1550


def test_the_embedder_in_a_pipeline_of_ones_own(zoo, model, cluster, tmp_path):
    from vitpack.ray import Embedder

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
