"""Paths and URIs, without opening any."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitpack.sources.locations import Location


@pytest.mark.parametrize(
    ("folder", "written", "name", "options"),
    [
        ("/lists", "../a.png", "/a.png", None),
        ("/lists", "file:///b/a.png", "/b/a.png", None),
        ("/lists", "s3://one/a.png?region=y", "s3://one/a.png?region=y", ""),
        ("s3://one/lists?region=x", "../a.png", "s3://one/a.png", "?region=x"),
        ("s3://one/lists?region=x", "s3://one/a.png", "s3://one/a.png", "?region=x"),
        ("s3://one/lists?region=x", "s3://one/a?region=y", "s3://one/a?region=y", "?region=x"),
        ("s3://one/lists?region=x", "s3://two/a.png", "s3://two/a.png", ""),
        ("s3://one/lists?endpoint_override=h", "s3://two/a", "s3://two/a", "?endpoint_override=h"),
        ("s3://one/lists?endpoint_override=h", "gs://two/a", "gs://two/a", ""),
        ("hdfs://host:1/lists", "hdfs://host:1/a.png", "hdfs://host:1/a.png", ""),
        ("s3://one/lists?region=x", "/a.png", "/a.png", None),
    ],
)
def test_a_listed_path_gets_options_only_from_its_list(folder, written, name, options):
    place = Location.parse(folder).resolve(written)
    assert (str(place), getattr(place, "options", None)) == (name, options)
    assert place == pickle.loads(pickle.dumps(place)) == place.parent / place.name


@given(st.text("ab=&?#%:@/. ", max_size=12))
def test_whatever_follows_a_listed_bucket_is_its_key(key):
    place = Location.parse("s3://one/lists?region=x").resolve(f"s3://one/{key}")
    assert (place.bucket, place.options) == ("s3://one", "?region=x")
    assert place.path == f"/{key}".rstrip("/")
