"""Small tokenizers of each family's kind, saved by transformers."""

import json

import sentencepiece
import tokenizers
import transformers
from tokenizers import pre_tokenizers

TEXTS = [
    "a photo of a cat",
    "Two DOGS, running!",
    "",
    "it's the 42nd t-shirt/top",
    "café au lait ☕ 東京",
    "the quick brown fox jumps over the lazy dog",
]
_CORPUS = [text.lower() for text in TEXTS] * 4


def clip(pad="<|endoftext|>"):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(end_of_word_suffix="</w>"))
    steps = [pre_tokenizers.Whitespace(), pre_tokenizers.ByteLevel(False)]
    trained.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False)
    trained.train_from_iterator(_CORPUS, trainer)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    tokens = dict.fromkeys([*tokens, "<|startoftext|>", "<|endoftext|>"])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocabulary, merges, pad_token=pad, model_max_length=77)


def siglip(folder):
    folder.mkdir(exist_ok=True)
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_CORPUS),
            model_writer=file,
            vocab_size=310,
            hard_vocab_limit=False,
            byte_fallback=True,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            minloglevel=2,
        )
    return transformers.SiglipTokenizer(
        str(folder / "spiece.model"), model_input_names=["input_ids"]
    )


def gemma(kind=transformers.Siglip2Tokenizer, **options):
    merges = [("▁", "a"), ("t", "h"), ("th", "e"), ("a", "t"), ("\n", "\n"), ("\n\n", "\n")]
    merges.append(("\n\n", "\n\n"))
    tokens = [
        "<pad>",
        "<eos>",
        "<bos>",
        "<unk>",
        "<mask>",
        "▁",
        "\n",
        *"abcdefghijklmnopqrstuvwxyz",
    ]
    tokens += [*map("".join, merges), *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    settings = {"add_eos_token": True, "padding_side": "right", "model_input_names": ["input_ids"]}
    return kind(vocab=vocabulary, merges=merges, **settings | options)
