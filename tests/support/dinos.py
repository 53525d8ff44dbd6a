"""The zoo's ViT, DINOv2 and DINOv3."""

import json

import numpy as np
import torch
import transformers as hf

from support.saved import FIXED, SQUARE

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_V2 = {"hidden_size": 144, "num_attention_heads": 2, "num_hidden_layers": 3, "patch_size": 14}


class FloatResizer:
    """transformers' only processor for DINOv3 needs torchvision. This takes the same steps."""

    def __call__(self, images, return_tensors):
        mean, std = (torch.tensor(values)[:, None, None] for values in _IMAGENET.values())
        planes = [torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255 for image in images]
        resized = [
            torch.nn.functional.interpolate(plane, (59, 73), mode="bilinear", antialias=True)
            for plane in planes
        ]
        return {"pixel_values": (torch.cat(resized) - mean) / std}

    def save_pretrained(self, path):
        settings = {"size": {"height": 59, "width": 73}, "do_center_crop": None, **_IMAGENET}
        settings["image_processor_type"] = "DINOv3ViTImageProcessorFast"
        (path / "preprocessor_config.json").write_text(json.dumps(settings))


def _bit():
    crop = {"height": 59, "width": 73}
    return hf.BitImageProcessorPil(size={"shortest_edge": 80}, crop_size=crop, **_IMAGENET)


def _dinov2(path):
    config = hf.Dinov2Config(**_V2, image_size=100, mlp_ratio=2)
    return hf.Dinov2ForImageClassification(config), _bit()


def _dinov2_registers(path):
    options = {"use_swiglu_ffn": True, "num_register_tokens": 3, "qkv_bias": False}
    config = hf.Dinov2WithRegistersConfig(**_V2, image_size=130, **options)
    return hf.Dinov2WithRegistersModel(config), _bit()


def _dinov3(**options):
    return hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**FIXED, **options)), FloatResizer()


def _vit(kind):
    return kind(hf.ViTConfig(**FIXED)), hf.ViTImageProcessorPil(size=SQUARE)


MAKERS = {
    "vit": lambda _: _vit(hf.ViTModel),
    "vit-classifier": lambda _: _vit(hf.ViTForImageClassification),
    "dinov2-classifier": _dinov2,
    "dinov2-registers": _dinov2_registers,
    "dinov3": lambda _: _dinov3(num_register_tokens=2),
    "dinov3-gated": lambda _: _dinov3(
        use_gated_mlp=True, hidden_act="silu", query_bias=False, value_bias=False, mlp_bias=False
    ),
}
