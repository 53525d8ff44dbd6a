"""Each family's tokenizer, from the checkpoint's own files."""

import json
import re
import string
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitpack.checkpoint import Checkpoint
from vitpack.checkpoint.files import Files, read_json
from vitpack.errors import CheckpointError, InputError, VitpackError
from vitpack.inputs import gemma
from vitpack.inputs.truncation import leading_ids

_CLIP_START, _CLIP_END = "<|startoftext|>", "<|endoftext|>"
_CLIP_WORDS = "|".join(
    [
        re.escape(_CLIP_START),
        re.escape(_CLIP_END),
        "'(?:s|t|re|ve|m|ll|d)",
        r"\p{L}+",
        r"\p{N}",
        r"[^\s\p{L}\p{N}]+",
    ]
)
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_COMPANIONS = ("special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class Tokenizer:
    split: Callable[[str], list[int]]
    start: tuple[int, ...]
    end: int
    pad: int

    def encode(self, text: str, positions: int) -> tuple[list[int], bool]:
        """At most `positions` ids, always with the end token; and whether the text was cut."""
        ids = [*self.start, *leading_ids(self._split_composed, text, positions)]
        return [*ids[: positions - 1], self.end], len(ids) >= positions

    def _split_composed(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error.reason}") from None
        return self.split(unicodedata.normalize("NFC", text))


@dataclass(frozen=True)
class _Source:
    files: Files
    folder: str
    settings: dict[str, Any]

    def path(self, *names: str) -> Path:
        return self.files.require(*(self.folder + name for name in names))

    def token(self, role: str, default: str) -> str:
        entry = self.settings.get(f"{role}_token") or default
        return str(entry["content"] if isinstance(entry, dict) else entry)


def load_tokenizer(checkpoint: Checkpoint, kind: str) -> Tokenizer:
    source = _find(checkpoint)
    if source is None:
        raise CheckpointError(
            "this model has no tokenizer files (tokenizer_config.json and a vocabulary); "
            "add them to the checkpoint, or pass input_ids="
        )
    try:
        if kind == "clip":
            return _clip(source)
        if str(source.settings.get("tokenizer_class")).startswith(("Gemma", "Siglip2")):
            return _gemma(source)
        found = source.files.first([source.folder + n for n in ("spiece.model", "tokenizer.model")])
        return _siglip(source) if found and found[0].endswith("spiece.model") else _gemma(source)
    except VitpackError:
        raise
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise CheckpointError(
            f"the tokenizer of {source.files.name} does not load ({error!r}); fetch its files again"
        ) from error


def _find(checkpoint: Checkpoint) -> _Source | None:
    files, folders = checkpoint.files, checkpoint.tokenizer_folders()
    if files is None:
        return None
    companions = [folder + name for folder in folders for name in _COMPANIONS]
    found = files.first([f"{folder}tokenizer_config.json" for folder in folders], companions)
    settings = read_json(found[1]) if found else {}
    vocabularies = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
    found = found or files.first([folder + name for folder in folders for name in vocabularies])
    if found is None:
        return None
    folder = found[0].removesuffix(found[1].name)
    if "added_tokens_decoder" not in settings:  # older checkpoints keep these in files of their own
        special, added = (files.at_hand(folder + name) for name in _COMPANIONS)
        settings |= read_json(special) if special else {}
        by_text = read_json(added) if added else {}
        settings["added_tokens_decoder"] = {i: {"content": text} for text, i in by_text.items()}
    return _Source(files, folder, settings)


def _clip(source: _Source) -> Tokenizer:
    import tokenizers
    from tokenizers import normalizers, pre_tokenizers

    # As in the reference, only the vocabulary comes from the files: old ones split words otherwise.
    path = source.path("tokenizer.json", "vocab.json")
    added = {int(i): token for i, token in source.settings["added_tokens_decoder"].items()}
    if path.name == "tokenizer.json":
        content = json.loads(path.read_bytes())
        vocabulary, merges = content["model"]["vocab"], content["model"]["merges"]
        added = {token["id"]: token for token in content.get("added_tokens", [])} | added
    else:
        vocabulary = read_json(path)
        lines = source.path("merges.txt").read_text(encoding="utf-8").split("\n")
        merges = [line for line in lines if line.strip() and not line.startswith("#version")]
    pairs = [(a, b) for a, b in (m.split() if isinstance(m, str) else m for m in merges)]
    vocabulary |= {token["content"]: index for index, token in added.items()}
    unknown = source.token("unk", _CLIP_END)
    model = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, pairs, unk_token=unknown, end_of_word_suffix="</w>")
    )
    spaces = normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
    model.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
    words = pre_tokenizers.Split(tokenizers.Regex(_CLIP_WORDS), "removed", invert=True)
    model.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False)])

    start = source.token("bos", _CLIP_START)
    end, pad = source.token("eos", _CLIP_END), source.token("pad", _CLIP_END)
    model.add_special_tokens([start, end, pad, unknown])
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    model.add_tokens(
        [
            tokenizers.AddedToken(token["content"], **{f: token[f] for f in flags if f in token})
            for token in added.values()
        ]
    )
    return Tokenizer(_splitter(model), (vocabulary[start],), vocabulary[end], vocabulary[pad])


def _splitter(model: Any) -> Callable[[str], list[int]]:
    return lambda text: model.encode(text, add_special_tokens=False).ids


def _siglip(source: _Source) -> Tokenizer:
    import sentencepiece

    # Its tokenizer.json is not equivalent: that keeps some punctuation.
    model = sentencepiece.SentencePieceProcessor(model_file=str(source.path("spiece.model")))
    end, unknown = source.token("eos", "</s>"), source.token("unk", "<unk>")
    literal = re.compile(f"({re.escape(end)}|{re.escape(unknown)})")

    def split(text: str) -> list[int]:
        ids = []
        for index, part in enumerate(literal.split(text)):
            if part in (end, unknown):
                ids.append(model.piece_to_id(part))
            else:
                words = part.replace("\u2581", " ").lower().translate(_NO_PUNCTUATION).split()
                # What follows a literal token does not begin a word, so something must precede it.
                before = unknown if index else ""
                ids += model.encode(before + " ".join(words))[len(model.encode(before)) :]
        return ids[:-1] if ids[-1:] == [model.piece_to_id(end)] else ids

    return Tokenizer(split, (), *map(model.piece_to_id, (end, source.token("pad", end))))


def _gemma(source: _Source) -> Tokenizer:
    # SigLIP 2 was trained on lower-case text, whatever its tokenizer's class does.
    split, token_id = gemma.read_vocabulary(source.files, source.folder)
    end, pad = source.token("eos", "<eos>"), source.token("pad", "<pad>")
    return Tokenizer(split, (), int(token_id(end)), int(token_id(pad)))
