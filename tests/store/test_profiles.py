"""A store keeps the setting for colour profiles that it was made with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from support.colour import PROPHOTO, rgb_profile
from support.commands import files_in, rows_of, vitpack_command
from support.measures import assert_close
from support.pictures import picture

import vitpack
from vitpack import embed_to_store, open_store


def tagged(path, seed=0):
    picture(seed=seed).save(path, icc_profile=rgb_profile(PROPHOTO, 1.8))
    return path


def preprocessing_of(store):
    return json.loads((store / "_vitpack.json").read_text())["preprocessing"]


@pytest.mark.parametrize("devices", [(), ("cpu", "cpu")])
def test_a_store_from_before_profiles_goes_on_without_them(tmp_path, devices):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    store, image = tmp_path / "store", tagged(tmp_path / "a.png")
    model, before = vitpack.load(tmp_path / "model", precision="float32"), preprocessing_of(store)
    pandas.DataFrame({"image": ["a.png"], "label": [1]}).to_parquet(tmp_path / "a.parquet")
    embed_to_store(model, tmp_path / "a.parquet", store, keep_columns="label", devices=devices)
    plain = model.embed_images(picture())
    assert abs(plain - model.embed_images(image)).max() > 1e-3
    assert_close(rows_of(store).embedding[str(image)].copy(), plain)
    best = open_store(store, model=model).search(image=image, k=1)[0]
    assert best.score == pytest.approx(1, abs=1e-6) and preprocessing_of(store) == before


@pytest.mark.parametrize("profiles", [True, False])
def test_the_command_keeps_the_setting(zoo, model, store, tmp_path, profiles):
    images = [tagged(tmp_path / f"{seed}.png", seed) for seed in range(3)]
    named, flag = ["-m", zoo("clip").path], [] if profiles else ["--no-color-profiles"]
    for image, options in zip(images, [named + flag, [], named], strict=True):
        result = vitpack_command("embed", image, "-o", store, "--precision", "float32", *options)
        assert result.status == 0
    expected = model.embed_images(images if profiles else [picture(seed=n) for n in range(3)])
    assert_close(np.stack(rows_of(store).embedding), expected)
    assert preprocessing_of(store).get("color_profiles") is (profiles or None)
    found = vitpack_command("search", store, "--image", images[0], "--precision", "float32")
    assert found.output.startswith(f"1.0000\t{images[0]}")


@pytest.mark.parametrize("profiles", [True, False])
def test_a_conflicting_choice_is_refused(zoo, store, tmp_path, profiles):
    image = tagged(tmp_path / "a.png")
    embed_to_store(vitpack.load(zoo("clip").path, color_profiles=profiles), image, store)
    other, before = vitpack.load(zoo("clip").path, color_profiles=not profiles), files_in(store)
    cause = f"made {'with' if profiles else 'without'} colour profiles; leave"
    with pytest.raises(vitpack.VitpackError, match=cause):
        embed_to_store(other, image, store)
    with pytest.raises(vitpack.VitpackError, match=cause):
        open_store(store, model=other).search(image=image)
    assert open_store(store, model=other).search("a cat") and files_in(store) == before


@pytest.mark.parametrize("made_with_it", [True, False])
@pytest.mark.parametrize(
    ("name", "option"),
    [("clip", {"image_size": 64}), ("clip", {"fast_decode": True}), ("naflex", {"max_patches": 4})],
)
def test_a_query_model_with_other_preprocessing_is_refused(
    zoo, store, tmp_path, name, option, made_with_it
):
    models = [vitpack.load(zoo(name).path, **option), vitpack.load(zoo(name).path)]
    own, other = models if made_with_it else models[::-1]
    embed_to_store(own, tagged(tmp_path / "a.png"), store)
    with pytest.raises(vitpack.VitpackError, match="made with other preprocessing"):
        open_store(store, model=other)
    assert open_store(store, model=own).search(image=tmp_path / "a.png")[0].score > 0.9999
