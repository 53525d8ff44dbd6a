"""Tokenizers of single bytes, with each VLM's special tokens and a plain chat template."""

import tokenizers
import transformers as hf
from tokenizers import decoders, pre_tokenizers

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}assistant:"
)


def _of_bytes(image, **special):
    vocabulary = {letter: n for n, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=model,
        eos_token="<|end|>",
        pad_token="<|pad|>",
        extra_special_tokens=special,
        chat_template=_TEMPLATE.replace("IMAGE", image),
    )


def qwen_tokenizer():
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {name: name for name in ("vision_start", "vision_end")}
    special = {f"{name}_token": f"<|{token}|>" for name, token in names.items()}
    return _of_bytes("<|vision_start|><|image_pad|><|vision_end|>", **special)


def llava_tokenizer():
    return _of_bytes("<image>", image_token="<image>")
