from functools import cache

import kinds
import pytest
from support.pictures import AWKWARD, picture


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return cache(lambda name: kinds.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The last four leave a 59-pixel crop an excess of 1, 2, 3 and 3 pixels."""
    folder = tmp_path_factory.mktemp("pictures")
    images = [*AWKWARD, picture(70, 61).convert("L")]
    images += [picture(*size) for size in [(120, 118), (118, 122), (124, 118), (118, 124)]]
    paths = [folder / f"{index}.{'jpg' if index % 2 else 'png'}" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths
