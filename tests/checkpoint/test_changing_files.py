"""A model whose files are saved again, replaced or deleted while it is loaded."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save
from support.editing import copy_of
from support.measures import assert_close
from support.pictures import AWKWARD
from support.vocabularies import TEXTS

import vitpack
from vitpack.checkpoint.tensors import FileTensors
from vitpack.nn import builder

IMAGE = AWKWARD[0]
LAYOUTS = ["model.safetensors", "pytorch_model.bin", "part.safetensors"]
OVERWRITTEN = "was overwritten after the model was loaded; load the model again"


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(builder, "_LARGEST_COPIED_TABLE", 0)


def write(saved, path, shift=0, dtype=torch.float32):
    """In place, as `cp` does."""
    state = {name: (value + shift).to(dtype) for name, value in saved.model.state_dict().items()}
    with path.open("wb") as file:
        torch.save(state, file) if path.suffix == ".bin" else file.write(save(state))


def weight_file(saved, tmp_path, name, dtype=torch.float32):
    folder = copy_of(saved, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    write(saved, folder / name, dtype=dtype)
    os.utime(folder / name, (0, 0))  # saved long ago, however coarse the file system's clock
    if name.startswith("part"):
        index = {"weight_map": dict.fromkeys(saved.model.state_dict(), name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder / name


def overwrite(saved, path, how):
    write(saved, path, shift=1) if how == "with other weights" else path.write_bytes(b"")


def load(path):
    return vitpack.load(path.parent, device="cpu", precision="float32")


def check_texts(model, saved):
    assert_close(model.embed_texts(TEXTS, normalize=False), saved.text_vectors(TEXTS))


def check_images(model, saved):
    assert_close(model.embed_images([IMAGE], normalize=False), [saved.vector(IMAGE)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_are_read_from_the_file(zoo, tmp_path, dtype, device):
    saved, ids = zoo("siglip"), [[399, 0, 7, 399, 8]]
    path = weight_file(saved, tmp_path, "model.safetensors", dtype)
    rows = vitpack.load(path.parent, device=device, precision="float32").token_embeddings(ids)
    table = saved.model.text_model.embeddings.token_embedding.weight
    assert torch.equal(rows.cpu(), table.to(dtype).float()[torch.tensor(ids)])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="mappings are listed on Linux")
@pytest.mark.parametrize("backend", ["", "torch"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_nothing_stays_mapped(zoo, tmp_path, monkeypatch, name, backend):
    monkeypatch.setenv("VITPACK_BACKEND", backend)
    path = weight_file(zoo("siglip"), tmp_path, name)
    model = load(path)
    check_images(model, zoo("siglip")), check_texts(model, zoo("siglip"))
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("how", ["renamed over", "deleted"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_replaced_or_deleted_file_keeps_working(zoo, tmp_path, name, how, used):
    saved = zoo("clip")
    model = load(path := weight_file(saved, tmp_path, name))
    expected = load(path).classify(IMAGE, TEXTS)
    if used:
        check_texts(model, saved)
    if how == "deleted":
        path.unlink()
    else:
        write(saved, tmp_path / name, shift=1)
        shutil.move(tmp_path / name, path)
    check_images(model, saved), check_texts(model, saved)
    assert np.array_equal(model.classify(IMAGE, TEXTS), expected)


@pytest.mark.parametrize("how", ["with other weights", "with nothing"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_what_is_unread_of_an_overwritten_file_is_refused(zoo, tmp_path, name, how):
    saved = zoo("clip")
    path = weight_file(saved, tmp_path, name)
    unused, measured, for_images, for_texts = (load(path) for _ in range(4))
    assert measured.dim == 40
    check_images(for_images, saved), check_texts(for_texts, saved)
    overwrite(saved, path, how)
    check_images(for_images, saved)
    refused = [(model.embed_images, IMAGE) for model in (unused, measured, for_texts)]
    refused.append((for_images.embed_texts, "a cat"))
    refused.append((for_texts.embed_texts, "a cat"))
    for method, argument in refused:
        with pytest.raises(vitpack.CheckpointError, match=f"{name} {OVERWRITTEN}"):
            method(argument)


def test_a_small_table_outlives_an_overwrite(zoo, tmp_path, monkeypatch):
    monkeypatch.undo()
    model = load(path := weight_file(zoo("clip"), tmp_path, "model.safetensors"))
    check_texts(model, zoo("clip"))
    overwrite(zoo("clip"), path, "with nothing")
    check_texts(model, zoo("clip"))


def test_an_overwrite_while_the_last_weight_is_copied(zoo, tmp_path, monkeypatch):
    model = load(path := weight_file(zoo("clip"), tmp_path, "model.safetensors"))
    assert model.dim == 40
    read = FileTensors.read

    def read_then_overwrite(self, name):
        array = read(self, name)
        if name == "visual_projection.weight":
            overwrite(zoo("clip"), path, "with other weights")
        return array

    monkeypatch.setattr(FileTensors, "read", read_then_overwrite)
    with pytest.raises(vitpack.CheckpointError, match=OVERWRITTEN):
        model.embed_images(IMAGE)
