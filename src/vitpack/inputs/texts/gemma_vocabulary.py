"""Gemma's vocabulary, from either of its two files. SigLIP 2 uses it on lower-case text.

`tokenizer.json` defines the ids, but takes seconds to read. `tokenizer.model` takes a tenth of
one, and stands in for the texts on which the two agree.
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from vitpack.checkpoint.files import Files, damaged

# To compare two vocabularies takes longer than to read the slow one, so pairs that agree are known
# by their digests: from that of a tokenizer.json to that of its tokenizer.model.
_TWINS = {
    "0b6fa35e6281d10c14c02c931baf5da2": "86c4d2090cf5d4c71c1d105e8f035f8d",  # SigLIP 2
    "8be7c9b590e2c8670e893bcda8880aa8": "e50a528431dafb9e62a5ddbb81430059",  # EmbeddingGemma 2
}
# Where sentencepiece finds symbols whole that EmbeddingGemma 2's tokenizer.json builds by merges.
_WHOLE_SYMBOLS = re.compile("[<\\[\n\t]|\u2581\u2581")
_HEAD_BYTES = 2**17  # in those files, the added tokens end within this
_SPACE = "\u2581"

Split = Callable[[str], list[int]]
Vocabulary = tuple[Split, Callable[[str], int]]  # from a text to its ids; from a token to its id


def read_vocabulary(files: Files, folder: str, lower: bool) -> Vocabulary:
    # tokenizer.json is fetched even if no text needs it yet: a later one may, offline.
    path = files.require(f"{folder}tokenizer.json", f"{folder}tokenizer.model")
    if path.name == "tokenizer.model":
        pieces = read_pieces(path)
        return lambda text: pieces.encode(text.lower() if lower else text), pieces.piece_to_id
    if expected := _TWINS.get(_digest(path)):
        twin = files.fetch_if_reachable(f"{folder}tokenizer.model")
        if twin and _digest(twin) == expected:
            quick = _QuickStart(path, twin, lower)
            return quick.split, quick.token_id
    return _read_json(path, lower)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:  # a file that is needed will be reported when it is read
        return ""


def read_pieces(path: Path) -> Any:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def _read_json(path: Path, lower: bool) -> Vocabulary:
    from tokenizers import Tokenizer, normalizers

    model: Any = Tokenizer.from_file(str(path))
    model.no_padding()
    model.no_truncation()
    if lower:
        own = [model.normalizer] if model.normalizer is not None else []
        model.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    return lambda text: model.encode(text, add_special_tokens=False).ids, model.token_to_id


def _added_tokens(path: Path) -> dict[str, int]:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="ignore")
    tokens, _ = json.JSONDecoder().raw_decode(head, head.index("[", head.index('"added_tokens"')))
    return {token["content"]: token["id"] for token in tokens}


def _lower(text: str) -> str:
    """As `_read_json` does. `str.lower` has a final sigma, and Python's version of Unicode."""
    if text.isascii():
        return text.lower()
    from tokenizers import normalizers

    return normalizers.Lowercase().normalize_str(text)


class _QuickStart:
    """Reads tokenizer.json only when a text needs it."""

    def __init__(self, json_path: Path, model_path: Path, lower: bool) -> None:
        self._path, self._pieces, self._lower = json_path, read_pieces(model_path), lower
        self._added = _added_tokens(json_path)
        longest_first = sorted(self._added, key=len, reverse=True)
        self._literal = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._whole: Vocabulary | None = None
        self._lock = threading.Lock()

    def split(self, text: str) -> list[int]:
        ids = []
        for index, part in enumerate(self._literal.split(text)):
            if index % 2:
                ids.append(self._added[part])
                continue
            normalized = (_lower(part) if self._lower else part).replace(" ", _SPACE)
            # tokenizer.json finds added tokens before it normalizes, and sentencepiece after:
            # they may differ on `<B>`, or on a run of spaces.
            if (self._literal if self._lower else _WHOLE_SYMBOLS).search(normalized):
                return self._from_json()[0](text)
            ids += self._pieces.encode(normalized)
        return ids

    def token_id(self, token: str) -> int:
        return self._added[token] if token in self._added else self._from_json()[1](token)

    def _from_json(self) -> Vocabulary:
        with self._lock:
            try:
                self._whole = self._whole or _read_json(self._path, self._lower)
            except Exception as error:  # the tokenizers library raises plain exceptions
                raise damaged(self._path, str(error)) from error
            return self._whole
