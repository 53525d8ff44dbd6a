"""The zoo's Gemma 4 models, and what transformers makes of EmbeddingGemma 2's items."""

import json

import torch
import transformers as hf

from support import vocabularies
from support.saved import LANGUAGE, SHAPE

MARKS = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
PROMPTS = {"query": "search for: ", "document": "the text: "}
_VISION = {**SHAPE, "patch_size": 4, "head_dim": 40, "position_embedding_size": 900}
_TEXT = {
    "hidden_size": 72,
    "intermediate_size": 130,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "global_head_dim": 40,
    "sliding_window": 9,
    "hidden_size_per_layer_input": 20,
    "embedding_dim": 300,
    "max_position_embeddings": 400,
    "vocab_size": 400,
}


def _processor():
    return hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)


def _fill_buffers(model):
    """They are no parameters, so `randomise` passes them over."""
    generator = torch.Generator().manual_seed(0)
    sizes = {"_min": -2, "_max": 2.5, "std_bias": 3, "std_scale": 1, "layer_scalar": 0.8}
    for name, buffer in model.named_buffers():
        for size in (size for ending, size in sizes.items() if name.endswith(ending)):
            buffer.copy_(size * (0.7 + 0.6 * torch.rand(buffer.shape, generator=generator)))
    return model


def _vlm(path):
    vision = {**_VISION, "num_key_value_heads": 1, "use_clipped_linears": True, "standardize": True}
    text = {**LANGUAGE, "vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8}
    ids = {"image_token_id": 399, "boi_token_id": 398, "eoi_token_id": 397}
    config = hf.Gemma4Config(vision_config=vision, text_config=text, audio_config=None, **ids)
    return _fill_buffers(hf.Gemma4ForConditionalGeneration(config)), _processor()


def _embedding(path):
    marks = {f"{name}_token": mark for name, mark in MARKS.items()}
    tokenizer = vocabularies.gemma(
        hf.GemmaTokenizer, extra_special_tokens=marks, add_bos_token=True
    )
    config = hf.EmbeddingGemma2Config(
        vision_config=hf.Gemma4VisionConfig(**_VISION, num_key_value_heads=2),
        text_config=_TEXT,
        audio_config=None,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
    )
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    files = {
        "modules.json": [
            {"path": at, "type": f"sentence_transformers.models.{kind}"}
            for at, kind in kinds.items()
        ],
        "1_Pooling/config.json": {"pooling_mode": "mean"},
        "config_sentence_transformers.json": {"prompts": PROMPTS},
    }
    (path / "1_Pooling").mkdir()
    for name, content in files.items():
        (path / name).write_text(json.dumps(content))
    return _fill_buffers(hf.EmbeddingGemma2Model(config)), _processor(), tokenizer


VLMS, EMBEDDERS = {"gemma4": _vlm}, {"embedding-gemma": _embedding}


@torch.no_grad()
def vector(saved, text, images=()):
    """`text` has a mark for each image."""
    pixels = dict(saved.processor(list(images), return_tensors="pt")) if images else {}
    first, *rest = text.split(MARKS["image"]) if images else [text]
    for count, words in zip(pixels.pop("num_soft_tokens_per_image", ()), rest, strict=True):
        first += MARKS["boi"] + MARKS["image"] * int(count) + MARKS["eoi"] + words
    ids = saved.tokenizer(first, return_tensors="pt").input_ids
    return saved.model(input_ids=ids, **pixels).last_hidden_state[0].float().mean(0)
