"""The zoo's VLMs that cut images into tiles."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from support.saved import FIXED, IMAGE_TOKEN, LANGUAGE, SHAPE, SQUARE

_EVEN = {**SHAPE, "image_size": 56, "patch_size": 14}
_TEXT = {**LANGUAGE, "model_type": "llama", "pad_token_id": 0}
CANVASES = [[59 * down, 59 * across] for down, across in [(1, 1), (1, 2), (2, 1), (3, 3), (1, 4)]]


def _bytes(markers, **options):
    """A byte-level tokenizer in which, as in Idefics3's, the tags of tiles are plain text."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ro"]
    tokens += [f"unused{n}" for n in range(IMAGE_TOKEN + 1 - len(tokens) - len(markers))] + markers
    bpe = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [("Ċ", "Ċ"), ("r", "o")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.add_special_tokens(markers)
    return hf.PreTrainedTokenizerFast(tokenizer_object=bpe, **options)


def _idefics(name):
    config = getattr(hf, f"{name}Config")(
        vision_config=_EVEN, text_config=_TEXT, image_token_id=IMAGE_TOKEN
    )
    sizes = {"size": {"longest_edge": 150}, "max_image_size": {"longest_edge": 56}}
    return (
        getattr(hf, f"{name}ForConditionalGeneration")(config),
        getattr(hf, f"{name}ImageProcessorPil")(**sizes),
        _bytes(["<end_of_utterance>", "<fake_token_around_image>", "<image>"]),
    )


def _next(path):
    config = hf.LlavaNextConfig(
        vision_config=hf.CLIPVisionConfig(**FIXED),
        text_config=_TEXT,
        image_token_index=IMAGE_TOKEN,
        image_grid_pinpoints=CANVASES,
    )
    processor = hf.LlavaNextImageProcessorPil(
        size={"shortest_edge": 59}, crop_size=SQUARE, image_grid_pinpoints=CANVASES
    )
    return hf.LlavaNextForConditionalGeneration(config), processor


def _onevision(path):
    config = hf.LlavaOnevisionConfig(
        vision_config=hf.SiglipVisionConfig(**FIXED),
        text_config=_TEXT,
        image_token_index=IMAGE_TOKEN,
        image_grid_pinpoints=CANVASES,
        vision_aspect_ratio="anyres_max_3",
    )
    processor = hf.LlavaOnevisionImageProcessorPil(size=SQUARE, image_grid_pinpoints=CANVASES)
    return hf.LlavaOnevisionForConditionalGeneration(config), processor


def _internvl(**vision):
    config = hf.InternVLConfig(
        vision_config={**_EVEN, **vision}, text_config=_TEXT, image_token_id=IMAGE_TOKEN
    )
    tile = {"height": 56, "width": 56}
    names = {"video": "<video>", "start_image": "<img>", "end_image": "</img>"}
    markers = {f"{name}_token": t for name, t in {**names, "context_image": "<ctx>"}.items()}
    return (
        hf.InternVLForConditionalGeneration(config),
        hf.GotOcr2ImageProcessorPil(size=tile, crop_to_patches=True, max_patches=6),
        _bytes(list(markers.values()), extra_special_tokens=markers),
    )


MAKERS = {
    "idefics3": lambda _: _idefics("Idefics3"),
    "smolvlm": lambda _: _idefics("SmolVLM"),
    "llava-next": _next,
    "onevision": _onevision,
    "internvl": lambda _: _internvl(attention_bias=True, use_mean_pooling=False),
    "internvl-6b": lambda _: _internvl(norm_type="rms_norm", use_qk_norm=True),
}
