"""What each rank does under torchrun. It saves what it saw, for test_parallel.py to judge."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from support.pictures import AWKWARD, encode
from support.vocabularies import TEXTS
from torch import distributed

import vitpack
from vitpack.nn.image_tower import ImageTower

NAMES = ["clip", "siglip", "naflex", "blip", "blip2-no-bias", "pixtral", "mistral3", "hunyuan"]
NAMES += ["dinov3", "qwen2.5", "qwen3", "onevision", "internvl-6b"]
IN_A_SUBGROUP = ["siglip", "pixtral", "qwen2.5"]
SETTINGS = [
    ("", "float32"),
    ("torch", "float32"),
    ("", "bfloat16"),
    ("", "int8"),
    ("torch", "int8"),
]


def results(model):
    found = {
        "features": model.image_features(AWKWARD),
        "one": model.image_features(encode(AWKWARD[0])),
    }
    if model.dim:
        found["images"] = model.embed_images(iter(AWKWARD))
    if model.text_depth:
        features = model.text_features(TEXTS, layers=[-2])
        found |= {
            "texts": model.embed_texts(TEXTS),
            "hidden": features.hidden,
            "pooled": features.pooled,
        }
        found |= {
            "scores": model.classify(AWKWARD, TEXTS),
            "rows": model.token_embeddings([0, 150, 399]),
        }
    return found


def message_of(call):
    try:
        call()
    except vitpack.VitpackError as error:
        return type(error).__name__, str(error)
    return None


def failures(path, mode, group):
    rank = distributed.get_rank(group)
    options = {"parallel": mode, "group": group, "precision": "float32"}
    model, good, cut = vitpack.load(path, **options), AWKWARD[0], encode(AWKWARD[0])[:-200]
    calls = {
        "bad image": lambda: model.embed_images([good, b"junk" if rank == 1 else good]),
        "cut off": lambda: model.embed_images([good, cut]),
        "other image": lambda: model.embed_images([good.rotate(90 * rank)]),
        "other bad one": lambda: list(
            model.iter_image_embeddings([good, b"x"][:: 1 if rank else -1], on_error="skip")
        ),
        "other count": lambda: model.embed_texts(["a"] * rank),
        "other method": lambda: model.embed_texts("a") if rank else model.embed_images(good),
        "other option": lambda: model.image_features(good, layers=[rank]),
        "bad option": lambda: model.image_features(good, layers=[9 * rank]),
        "bad device": lambda: vitpack.load(path, device="cuda:99" if rank else "cpu", **options),
        "bad model": lambda: vitpack.load(path / "absent" if rank else path, **options),
    }
    found = {name: message_of(call) for name, call in calls.items()}
    (batch,) = model.iter_image_embeddings([good, cut, b"junk", good], on_error="skip")
    return found | {"skipped": (batch.indices, [error.index for error in batch.errors])}


def work_done(path, mode, group):
    """The images that this rank's tower saw, and the all-reduces that it took."""
    model, images, sums = vitpack.load(path, parallel=mode, group=group), [], []
    embed, all_reduce = ImageTower._embed, distributed.all_reduce
    ImageTower._embed = lambda self, batch, *a: (
        images.extend(i.grid.area for i in batch) or embed(self, batch, *a)
    )
    distributed.all_reduce = lambda *a, **k: sums.append(1) or all_reduce(*a, **k)
    model.image_features(pixel_values=[torch.zeros(3, 14, 14 * n) for n in (12, 6, 6, 4, 4, 4)])
    ImageTower._embed, distributed.all_reduce = embed, all_reduce
    return sum(images), len(sums)


def main(zoo, output, members):
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    group = distributed.new_group(members) if members else None
    if members and distributed.get_rank() not in members:
        found = message_of(lambda: vitpack.load(zoo / "clip", parallel="data", group=group))
    else:
        found = {}
        for mode in ("tensor", "data"):
            found[mode, "failures"] = failures(zoo / "clip", mode, group)
            found[mode, "work"] = work_done(zoo / "pixtral", mode, group)
            for name in IN_A_SUBGROUP if members else NAMES:
                for backend, precision in SETTINGS:
                    os.environ["VITPACK_BACKEND"] = backend
                    model = vitpack.load(
                        zoo / name, precision=precision, parallel=mode, group=group
                    )
                    found[mode, name, backend, precision] = results(model)
    torch.save(found, output / f"{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), list(map(int, sys.argv[3:])))
