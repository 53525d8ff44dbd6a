"""The bounds on photographs hold from large files, on published weights."""

import numpy as np
import pytest
from PIL import Image
from support.large_files import WALLPAPER_PACKAGES, as_from_a_phone, hard_pictures, wallpapers
from support.measures import cosines

import vitpack
from vitpack.inputs.images import half_scale

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]
NAMES = [
    "google/siglip2-base-patch16-224",
    "timm/vit_base_patch32_clip_224.openai",
    "facebook/dinov2-small",
]
# On average, and at worst.
BOUNDS = {"auto": (0.9998, 0.999), "bfloat16": (0.9998, 0.999), "int8": (0.999, 0.995)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The wallpapers are saved as a phone saves, since many are progressive or too small to halve."""
    if len(originals := wallpapers()) < 40:
        pytest.skip(f"install Debian's {WALLPAPER_PACKAGES}")
    folder, groups = tmp_path_factory.mktemp("large"), {"photographs": [], "hard": []}
    for index, original in enumerate(originals):
        image = as_from_a_phone(original)
        groups["photographs"].append(folder / f"{index}.jpg")
        image.save(groups["photographs"][-1], quality=93)
    assert sum(half_scale.decode(f.read_bytes()) is not None for f in groups["photographs"]) >= 30
    for name, image in hard_pictures(Image.open(groups["photographs"][0])):
        groups["hard"].append(folder / f"{name}.jpg")
        image.save(groups["hard"][-1], quality=92)
    return groups


@pytest.mark.parametrize("name", NAMES)
def test_from_the_file(name, files):
    """float32 decodes in full, and the families' tests compare it with the reference."""
    every = [*files["photographs"], *files["hard"]]
    exact = vitpack.load(name, precision="float32", towers=["image"]).embed_images(every)
    for precision, (mean, worst) in BOUNDS.items():
        model = vitpack.load(name, precision=precision, towers=["image"])
        found = np.asarray(cosines(model.embed_images(every), exact))
        for group, own in zip(files, np.split(found, [len(files["photographs"])]), strict=True):
            print(f"{name}, {precision}, {len(own)} {group}: {own.mean():.5f} / {own.min():.5f}")
            assert own.mean() >= mean and own.min() >= worst, (precision, every[found.argmin()])


@pytest.fixture(scope="module")
def sensitive_crops():
    """Of two wallpapers on which SigLIP 2 magnifies rounding, with their exact vectors."""
    chosen = [path for path in wallpapers() if path.name.startswith(("Fossa_", "umang_"))]
    if len(chosen) < 2:
        pytest.skip(f"install Debian's {WALLPAPER_PACKAGES}")
    crops = [
        image.resize((224, 224), Image.Resampling.BILINEAR, (1.3 * left, 1.3 * top, *image.size))
        for image in (as_from_a_phone(path).reduce(4) for path in chosen)
        for left in range(5)
        for top in range(5)
    ]
    return crops, vitpack.load(NAMES[0], precision="float32").embed_images(crops)


def test_int8_on_sensitive_pictures(sensitive_crops, core_device):
    """The error changes by chance with any change to the rounding, so one crop would prove little."""
    crops, exact = sensitive_crops
    found = cosines(
        vitpack.load(NAMES[0], device=core_device, precision="int8").embed_images(crops), exact
    )
    print(f"{found.mean():.5f} / {found.min():.5f}")
    assert found.mean() >= BOUNDS["int8"][0] and found.min() >= BOUNDS["int8"][1]
