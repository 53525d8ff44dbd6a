"""On real weights, a description finds its moment, however the clip is stored."""

import pytest
from PIL import Image
from support.clips import ENCODERS, held, write_clip
from support.pictures import PHOTOGRAPH_FOLDER

import vitpack

SCENES = {"an astronaut": "astronaut.png", "a cat": "chelsea.png", "a cup of coffee": "coffee.png"}
SECONDS = 2.5


@pytest.mark.real_weights
def test_a_description_finds_its_moment(tmp_path):
    scenes = [Image.open(PHOTOGRAPH_FOLDER / name).resize((320, 240)) for name in SCENES.values()]
    (clips := tmp_path / "clips").mkdir()
    for codec in ENCODERS:  # each with one key frame
        write_clip(clips / f"{codec}.mp4", held(scenes, SECONDS), codec)
    uneven = [frame for n, frame in enumerate(held(scenes, SECONDS)) if n % 25 in (0, 1, 9)]
    write_clip(clips / "variable.mp4", uneven)
    sideways = [scene.rotate(-90, expand=True) for scene in scenes]
    write_clip(clips / "turned.mov", held(sideways, SECONDS), turn=90)
    write_clip(clips / "edited.mp4", held([scenes[2], *scenes], SECONDS, start=-SECONDS))

    model = vitpack.load("google/siglip-base-patch16-224", precision="int8")
    vitpack.embed_to_store(model, clips, tmp_path / "store", include=["video"])
    store = vitpack.open_store(tmp_path / "store", model=model)
    for number, description in enumerate(SCENES):
        found = {match.source: match.seconds for match in store.search(description)}
        assert found.keys() == set(map(str, clips.iterdir()))
        assert all(0 <= at - number * SECONDS <= 1 for at in found.values()), (description, found)
