"""What the narrow precisions cost: drift on photographs, and zero-shot Fashion-MNIST."""

import gzip
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import vitpack
from benchmarks import material
from benchmarks.harness import SIGLIP, cosines, mean_and_worst, table
from vitpack.backends.pytorch.portable import PortableBackend

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
CLASSES = "t-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot"
SIMULATED = ("int8, simulated", "fp8, simulated")


def load(name: str, precision: str) -> vitpack.Model:
    """The portable back end simulates fp8, and int8 as the builds with VNNI round it."""
    if not precision.endswith("simulated"):
        return vitpack.load(name, device="cpu", precision=precision)
    simulated = PortableBackend(torch.device("cpu"), precision.split(",")[0])
    with mock.patch("vitpack.engine.loading.choose_backend", return_value=(simulated, "")):
        return vitpack.load(name)


def drift() -> None:
    images, texts, rows = material.photographs(32), material.captions(32), []
    for name in (SIGLIP, "google/siglip2-base-patch16-224"):
        found = {}
        for precision in ("float32", "int16", "bfloat16", "int8", *SIMULATED):
            model = load(name, precision)
            patches = torch.cat(model.image_features(images[:12]))
            found[precision] = model.embed_images(images), model.embed_texts(texts), patches
        exact = found.pop("float32")
        for precision, results in found.items():
            cells = [mean_and_worst(cosines(*pair)) for pair in zip(results, exact, strict=True)]
            rows.append([name.split("/")[1], precision, *cells])
    header = ["Model", "Precision", "Images", "Texts", "Single patch tokens"]
    table("Cosine against float32, mean / worst", header, rows)


def fashion(count: int = 1000) -> None:
    if not FASHION.exists():
        print("\nFashion-MNIST is left out: install Debian's dataset-fashion-mnist.")
        return

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header
        )

    images = list(read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:count])
    truth, rows = read("t10k-labels-idx1-ubyte.gz", 8)[:count], []
    for precision in ("float32", "int8"):
        model = vitpack.load(SIGLIP, device="cpu", precision=precision)
        scores = model.classify(images, CLASSES.split(","), template="a photo of a {}")
        rows.append([precision, f"{(scores.argmax(1) == truth).mean():.2%}"])
    table(f"Zero-shot top-1 on {count} Fashion-MNIST test images", ["Precision", "Top-1"], rows)


for part in sys.argv[1:] or ("drift", "fashion"):
    {"drift": drift, "fashion": fashion}[part]()
