"""A store in a bucket, whose writer holds a lease."""

import time

import pytest
from pyarrow import fs, parquet
from support.buckets import put
from support.pictures import encode, fill_folder, picture

import vitpack
from vitpack import embed_to_store
from vitpack.sources.locations import Location
from vitpack.store import lock


def contents(system):
    files = system.get_file_info(fs.FileSelector("bucket/store"))
    return {
        f.base_name: system.open_input_file(f.path).read() for f in files if "_lock" not in f.path
    }


@pytest.mark.parametrize("at", [1, 3], ids=["amid its inputs", "before it prunes"])
def test_a_paused_writer_changes_nothing_more(model, s3, tmp_path, monkeypatch, at):
    system, query = s3
    store, left = f"s3://bucket/store{query}", {}
    photos = fill_folder(tmp_path / "photos", 3)[0].parent
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 999)  # a stopped process renews nothing
    monkeypatch.setattr(model._engine.ops, "token_budget", 1)

    def pause(report):
        if report.embedded == at and not left:
            with monkeypatch.context() as patch:
                patch.setattr(lock, "_EXPIRY_SECONDS", -1)
                patch.setattr(lock._Lease, "_has_lapsed", lambda self: False)
                (Location.parse(store) / "_running").delete()  # else it would start a child
                embed_to_store(model, fill_folder(photos, 5), store)
            left.update(contents(system))

    with pytest.raises(vitpack.VitpackError, match="lost its lease"):
        embed_to_store(model, photos, store, prune=True, on_progress=pause)
    assert contents(system) == left
    assert parquet.read_table("bucket/store", filesystem=system).num_rows == 5


@pytest.mark.parametrize("clock", ["monotonic", "time"])
def test_a_lapsed_lease_is_never_renewed(s3, monkeypatch, clock):
    note = Location.parse(f"s3://bucket/store/_lock-x{s3[1]}")
    lease, real = lock._Lease(note), getattr(time, clock)
    lease.renew()
    monkeypatch.setattr(time, clock, lambda: real() + 121)
    for call in (lease.renew, lease.require_held):
        with pytest.raises(vitpack.VitpackError, match="lost its lease"):
            call()


@pytest.mark.parametrize("given", ["ph", "ph/2024"])
def test_an_empty_object_hides_no_folder(model, s3, store, given):
    put(s3[0], {"ph/2024": b"", "ph/2024/a.png": encode(picture())})
    report = embed_to_store(model, f"s3://bucket/{given}{s3[1]}", store)
    assert (report.embedded, report.failed) == (1, 0)


def test_a_prefix_that_denies_listing_costs_only_itself(model, s3, store, monkeypatch):
    put(s3[0], {f"ph/{name}/a.png": encode(picture()) for name in "abc"})
    place = Location.parse(f"s3://bucket/ph{s3[1]}")
    embed_to_store(model, f"s3://bucket/ph{s3[1]}", store)
    real = type(place).listing

    def denying(folder):
        if folder.name == "b":
            raise OSError("AWS Error ACCESS_DENIED")
        return real(folder)

    monkeypatch.setattr(type(place), "listing", denying)
    report = embed_to_store(model, f"s3://bucket/ph{s3[1]}", store, prune=True)
    assert (report.unchanged, report.failed, report.pruned) == (2, 1, 0)


def test_an_object_has_one_time_in_a_listing_and_alone():
    place = Location.parse("s3://bucket/a")
    times = (
        fs.FileInfo("a", fs.FileType.File, size=1, mtime_ns=ns) for ns in (5 * 10**9, 5_123_000_000)
    )
    assert len(set(map(place._status_of, times))) == 1


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("gs://anonymous@bucket/a/b", "bucket/a/b"),
        ("abfs://account.blob.core.windows.net/container/a", "container/a"),
        ("abfs://container@account.dfs.core.windows.net/a", "container/a"),
    ],
)
def test_other_providers_forms_give_pyarrows_own_path(uri, path):
    with Location.parse(uri)._system() as (_, found):  # which sends no request
        assert found == path == fs.FileSystem.from_uri(uri)[1]
