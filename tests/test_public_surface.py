"""What releases promise. Add to these lists; never take from them."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import vitpack
from vitpack.cli import app
from vitpack.model.loading import Options

MANUAL = "".join(path.read_text() for path in (Path(__file__).parent.parent / "docs").glob("*.md"))
NAMES = """CheckpointError EmbeddingBatch ExpandedPrompt InputError JobReport Match Model Size Store
TextFeatures VitpackError embed_to_store from_weights load open_store"""
MODEL = """classify count_image_tokens device dim dtype embed_images embed_texts expand_prompt
feature_width image_depth image_features image_size iter_image_embeddings largest_image_size
max_image_tokens patch_size precision text_depth text_features token_embeddings"""
LOAD = """device fast_decode group image_size max_file_bytes max_patches max_pixels num_layers
parallel precision towers"""
PARAMETERS = {
    "load": "model revision subfolder options",
    "from_weights": "config weights options",
    "embed_to_store": "model inputs store root column id_column keep_columns texts prune ray devices commit_seconds on_progress",
    "open_store": "store model",
    "Store.search": "self text image k",
    "Model.embed_images": "self images normalize tensors",
    "Model.iter_image_embeddings": "self images on_error normalize tensors",
    "Model.embed_texts": "self texts normalize tensors",
    "Model.classify": "self images labels template",
    "Model.image_features": "self images layers select final_norm tensors",
    "Model.text_features": "self texts layers final_norm tensors",
    "Model.expand_prompt": "self token_ids images image_token_id tokens_per_image",
}
COMMON = "device precision model"
FLAGS = {
    "embed": f"""{COMMON} revision subfolder output image-size max-patches fast-decode root column id-column
        keep-column texts prune ray commit-seconds max-megapixels max-file-mb""",
    "search": f"{COMMON} image json html",
    "classify": f"{COMMON} revision label template json",
    "features": f"{COMMON} revision subfolder output layers select final-norm image-size max-patches",
    "check": f"{COMMON} revision subfolder limit json",
    "info": "device precision revision subfolder",
    "serve": f"""{COMMON} revision subfolder served-model-name host port max-patches fast-decode api-key
        allow-host accept-token-ids max-body-mb max-answer-mb max-items max-queue max-megapixels max-fetch-mb
        fetch-seconds cache-mb""",
}


@pytest.mark.parametrize(
    ("promised", "actual"),
    [
        (NAMES, [name for name in vitpack.__all__ if getattr(vitpack, name)]),
        (MODEL, [name for name in vars(vitpack.Model) if not name.startswith("_")]),
        (LOAD, Options.__annotations__),
    ],
    ids=["package", "model", "load"],
)
def test_names_are_pinned_and_documented(promised, actual):
    assert sorted(actual) == promised.split()
    assert [name for name in actual if not re.search(rf"[`.]{name}\b", MANUAL)] == []


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    found = vitpack
    for part in name.split("."):
        found = getattr(found, part)
    assert list(inspect.signature(found).parameters) == PARAMETERS[name].split()


def test_flags():
    commands = typer.main.get_command(app).commands
    actual = {
        name: {o[2:] for p in c.params for o in p.opts if o.startswith("--")}
        for name, c in commands.items()
    }
    assert actual == {name: set(flags.split()) for name, flags in FLAGS.items()}
