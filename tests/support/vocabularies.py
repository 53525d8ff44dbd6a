"""Small tokenizers of each family's kind, saved by transformers."""

import json

import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import pre_tokenizers

from vitpack.inputs.texts import gemma_vocabulary as gemma_files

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


def add_twin(folder, monkeypatch):
    """Writes a tokenizer.model for the tokenizer.json of `gemma`, and vouches for the pair."""
    content = json.loads((folder / "tokenizer.json").read_text())
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = "BPE", True
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    kinds = {token["content"]: "CONTROL" for token in content["added_tokens"]} | {
        "<unk>": "UNKNOWN"
    }
    for token, index in sorted(content["model"]["vocab"].items(), key=lambda entry: entry[1]):
        kind = "BYTE" if token.startswith("<0x") else kinds.get(token, "NORMAL")
        model.pieces.add(piece=token, score=-index, type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    digests = (gemma_files._digest(folder / f"tokenizer.{kind}") for kind in ("json", "model"))
    monkeypatch.setitem(gemma_files._TWINS, *digests)
