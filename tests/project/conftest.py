import shutil

import pytest
from PIL import Image
from support.pictures import PHOTOGRAPH_FOLDER


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A reader's folder, with the files that the examples name."""
    for folder in ("photos", "Pictures"):
        (tmp_path / folder).mkdir()
        for name, sample in (("cat.jpg", "chelsea.png"), ("dog.jpg", "motorcycle_left.png")):
            Image.open(PHOTOGRAPH_FOLDER / sample).save(tmp_path / name)
            shutil.copy(tmp_path / name, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path
