"""Paths and URIs, without opening any."""

import pickle

import pytest

from vitpack.bulk.locations import Location


@pytest.mark.parametrize(
    ("folder", "written", "address"),
    [
        ("/lists", "../a.png", "/a.png"),
        ("/lists", "file:///b/a.png", "/b/a.png"),
        ("/lists", "s3://one/a.png", "s3://one/a.png"),
        ("s3://one/lists?region=x", "../a.png", "s3://one/a.png?region=x"),
        ("s3://one/lists?region=x", "s3://one/a.png", "s3://one/a.png?region=x"),
        ("s3://one/lists?region=x", "s3://one/a.png?region=y", "s3://one/a.png?region=y"),
        ("s3://one/lists?region=x", "s3://two/a.png", "s3://two/a.png"),
        ("s3://one/lists?region=x", "/a.png", "/a.png"),
    ],
)
def test_a_listed_path_inherits_options_within_its_bucket(folder, written, address):
    place = Location.parse(folder).resolve(written)
    assert (place.address(), str(place)) == (address, address.partition("?")[0])
    assert {place, pickle.loads(pickle.dumps(place)), place.parent / place.name} == {
        Location.parse(address)
    }
