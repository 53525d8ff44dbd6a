"""Photographs, captions and models of real shapes."""

import itertools
import random
import struct
from pathlib import Path
from typing import Any

import skimage
import torch
import transformers as hf
from PIL import Image, ImageCms
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

_NAMES = (
    "astronaut.png camera.png chelsea.png coffee.png coins.png hubble_deep_field.jpg "
    "motorcycle_left.png rocket.jpg retina.jpg grass.png brick.png ihc.png"
)
_QWEN_TOWER = {"hidden_size": 1280, "out_hidden_size": 2048}  # the 3B model's; the rest is default
PHOTOGRAPHS = [Path(skimage.__file__).parent / "data" / name for name in _NAMES.split()]


def photographs(count: int) -> list[Image.Image]:
    """Those that scikit-image ships, and then random crops of them."""
    originals = [Image.open(path).convert("RGB") for path in PHOTOGRAPHS]
    for image in originals:
        image.info.clear()  # vitpack would heed a colour profile, and its peers would not
    chance, images = random.Random(0), originals[:count]
    for image in itertools.islice(itertools.cycle(originals), count - len(images)):
        width, height = (int(side * chance.uniform(0.4, 0.9)) for side in image.size)
        left, top = chance.randrange(image.width - width), chance.randrange(image.height - height)
        images.append(image.crop((left, top, left + width, top + height)))
    return images


def display_p3() -> bytes:
    """The profile of a phone's photographs: sRGB's curve with wider primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (place,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, place + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def captions(count: int) -> list[str]:
    things = ["an astronaut", "a tabby cat", "a cup of coffee", "a red motorcycle", "a rocket"]
    places = ["at night", "on a table", "in the rain", "seen from above", "far away"]
    styles = ["a photo of", "a drawing of", "a blurry picture of", "a close-up of"]
    return [f"{s} {t} {p}" for p, s, t in itertools.product(places, styles, things)][:count]


def _shape(width: int, depth: int, heads: int, mlp: int) -> dict[str, int]:
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (width, depth, heads, mlp), strict=True))


def random_tower(name: str, device: str = "cpu") -> Any:
    """With the weights that transformers starts training from."""
    base, large = _shape(768, 12, 12, 3072), _shape(1024, 24, 16, 4096)
    kind, settings = {
        "tiny": (hf.SiglipVisionModel, _shape(64, 1, 1, 64) | {"image_size": 16}),
        "tiny-wide": (
            hf.CLIPVisionModelWithProjection,
            _shape(64, 1, 1, 64) | {"image_size": 16, "patch_size": 16, "projection_dim": 768},
        ),
        "siglip": (hf.SiglipVisionModel, base),
        "naflex": (hf.Siglip2VisionModel, base),
        "clip-l": (hf.CLIPVisionModelWithProjection, large | {"patch_size": 14}),
        "so400m": (
            hf.SiglipVisionModel,
            _shape(1152, 27, 16, 4304) | {"patch_size": 14, "image_size": 384},
        ),
        "qwen2.5": (Qwen2_5_VisionTransformerPretrainedModel, _QWEN_TOWER),
        "pixtral": (hf.PixtralVisionModel, large | {"hidden_act": "silu"}),
    }[name]
    torch.manual_seed(0)
    with torch.device(device):
        return kind(kind.config_class(**settings)).eval()


class Pooled(torch.nn.Module):
    """A transformers tower as a function from one tensor to its vectors."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, inputs: torch.Tensor, **more: Any) -> torch.Tensor:
        outputs = self.tower(inputs, **more)
        return outputs.image_embeds if "image_embeds" in outputs else outputs.pooler_output
