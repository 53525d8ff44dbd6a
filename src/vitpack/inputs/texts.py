"""From a text, or a caller's token ids, to what a text tower takes."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from vitpack.errors import InputError
from vitpack.inputs.tensors import as_array, integer_rows, leading_ones, per_item
from vitpack.inputs.tokenizing import Tokenizer
from vitpack.interop import are_finite
from vitpack.nn.text_tower import Tokens
from vitpack.spec import TextTowerSpec


@dataclass(frozen=True)
class TokenIds:
    """A text as the tokenizer would give it: with no padding."""

    ids: Sequence[int]


@dataclass(frozen=True)
class TextPreparer:
    spec: TextTowerSpec
    tokenizer: Callable[[], Tokenizer]

    def __call__(self, source: object, pooled_only: bool) -> tuple[Tokens, int]:
        """With the number of tokens that are the text's own."""
        if isinstance(source, Tokens):
            text, own = source, len(source.ids)
        elif isinstance(source, TokenIds):
            (ids,) = integer_rows([source.ids], "token ids", self.spec.vocabulary)
            # CLIP may pad with its end token, which must not stand in for a missing one.
            padded = ids if self.spec.causal and self.spec.pooling != "last" else self.pad(ids)
            text, own = self.from_ids(padded, 0, pooled_only), len(ids)
        else:
            ids = self.tokenize(source)
            text, own = self.from_ids(self.pad(ids), 0, pooled_only), len(ids)
        return text.up_to_pooled() if pooled_only and self.spec.causal else text, own

    def tokenize(self, text: object) -> list[int]:
        """The ids of one text, without padding."""
        if not isinstance(text, str):
            raise InputError(f"a text is a str, not {type(text).__name__}; {_cure(text)}")
        ids, cut = self.tokenizer().encode(text, self.spec.positions)
        if cut:
            warnings.warn(f"a text was cut to the model's {len(ids)} tokens", stacklevel=2)
        if max(ids) >= self.spec.vocabulary:
            raise InputError(
                f"the tokenizer gave the id {max(ids)}, but the model has {self.spec.vocabulary} "
                "tokens: the two belong to different checkpoints"
            )
        return ids

    def pad(self, ids: list[int]) -> list[int]:
        return ids + [self.tokenizer().pad] * (self.spec.positions - len(ids))

    def from_ids(self, ids: list[int], index: int, pooled_only: bool) -> Tokens:
        if len(ids) > self.spec.positions:
            limit = self.spec.positions
            raise InputError(f"{len(ids)} token ids are more than the model's {limit}", index)
        return Tokens(ids, len(ids), self._pooled_at(ids, index, pooled_only), range(len(ids)))

    def from_tensors(
        self,
        input_ids: Any,
        attention_mask: Any,
        position_ids: Any,
        inputs_embeds: Any,
        pooled_only: bool,
    ) -> list[Tokens]:
        rows = integer_rows(input_ids, "input_ids", self.spec.vocabulary)
        texts = [self.from_ids(ids, index, pooled_only) for index, ids in enumerate(rows)]
        changes: dict[str, Sequence[Any]] = {}
        if attention_mask is not None:
            masks = per_item(attention_mask, "attention_mask", len(rows))
            _match(masks, rows, "attention_mask")
            changes["visible"] = [leading_ones(m, "attention_mask", i) for i, m in enumerate(masks)]
        if position_ids is not None:
            places = integer_rows(position_ids, "position_ids", self.spec.positions)
            changes["positions"] = places * len(rows) if len(places) == 1 else places
            _match(changes["positions"], rows, "position_ids")
        if inputs_embeds is not None:
            edited, width = as_array(inputs_embeds, "inputs_embeds"), self.spec.transformer.width
            edited = edited[None] if edited.ndim == 2 else edited
            if edited.ndim != 3 or edited.shape[2] != width or not all(are_finite([edited])):
                raise InputError(f"inputs_embeds must be finite, and shaped [n, length, {width}]")
            changes["embeddings"] = list(edited)
            _match(changes["embeddings"], rows, "inputs_embeds")
        return [
            replace(text, **{name: values[index] for name, values in changes.items()})
            for index, text in enumerate(texts)
        ]

    def _pooled_at(self, ids: list[int], index: int, required: bool) -> int:
        if self.spec.pooling == "last":
            return len(ids) - 1
        end = max(ids) if self.spec.pooling == "largest_id" else self.spec.end_token
        if end is not None and end in ids:
            return ids.index(end)
        problem = f"the token ids lack the config's end token {end}, where CLIP pools a text"
        if required:
            raise InputError(f"{problem}; append it", index)
        warnings.warn(f"{problem}, so `pooled` says nothing about the text", stacklevel=2)
        return 0


def _cure(value: object) -> str:
    """For what was given in place of a text."""
    if value is None or isinstance(value, float) or type(value).__name__ == "NAType":
        return "drop or fill the missing values"
    if isinstance(value, os.PathLike | Image.Image):
        return "images go to embed_images, and a text file must be read first"
    if isinstance(value, bytes):
        return "decode it"
    return "pass a flat list of texts, or token ids as input_ids="


def _match(values: Sequence[Any], ids: list[list[int]], name: str) -> None:
    if [len(row) for row in values] != [len(row) for row in ids]:
        raise InputError(f"{name} must have as many rows and positions as input_ids")
