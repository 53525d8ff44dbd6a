"""The text side of a model: one packed batch at a time."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from vitpack.errors import InputError
from vitpack.inputs.tensors import as_tensor, integer_rows, leading_ones, per_item
from vitpack.inputs.tokenizing import Tokenizer, load_tokenizer
from vitpack.model.context import Context
from vitpack.model.results import Vectors
from vitpack.nn.text_tower import TextTower, Tokens


class TextEncoder:
    def __init__(self, context: Context) -> None:
        spec = context.checkpoint.architecture.spec.text
        assert spec is not None
        self.context = context
        self.spec = spec
        self.depth = spec.transformer.depth

    @property
    def tower(self) -> TextTower:
        blocks = self.context.blocks(self.depth)
        return self.context.part(
            "text", lambda build: TextTower(build, self.spec, blocks), self.depth
        )

    @property
    def tokenizer(self) -> Tokenizer:
        checkpoint = self.context.checkpoint
        return self.context.once(
            "tokenizer", lambda: load_tokenizer(checkpoint, self.spec.tokenizer)
        )

    @property
    def dim(self) -> int:
        return self.context.output_width("text", "projection") or self.spec.transformer.width

    def tokenize(self, text: object, index: int) -> list[int]:
        """The ids of one text, without padding."""
        if not isinstance(text, str):
            kind = type(text).__name__
            raise InputError(f"a text is a str, not {kind}; token ids go in input_ids=", index)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error.reason}", index) from None
        ids, cut = self.tokenizer.encode(text, self.spec.positions)
        if cut:
            warnings.warn(f"a text was cut to the model's {len(ids)} tokens", stacklevel=2)
        if max(ids) >= self.spec.vocabulary:
            raise InputError(
                f"the tokenizer gave the id {max(ids)}, but the model has {self.spec.vocabulary} "
                "tokens: the two belong to different checkpoints",
                index,
            )
        return ids

    def pad(self, ids: list[int]) -> list[int]:
        return ids + [self.tokenizer.pad] * (self.spec.positions - len(ids))

    def from_ids(self, ids: list[int], index: int, pooled_only: bool) -> Tokens:
        if len(ids) > self.spec.positions:
            limit = self.spec.positions
            raise InputError(f"{len(ids)} token ids are more than the model's {limit}", index)
        return Tokens(ids, len(ids), self._pooled_at(ids, index, pooled_only), range(len(ids)))

    def from_texts(self, texts: Iterable[object], pooled_only: bool) -> Iterator[Tokens]:
        for index, text in enumerate(texts):
            yield self.from_ids(self.pad(self.tokenize(text, index)), index, pooled_only)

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
            edited, width = as_tensor(inputs_embeds, "inputs_embeds"), self.spec.transformer.width
            edited = edited[None] if edited.ndim == 2 else edited
            if edited.ndim != 3 or edited.shape[2] != width or not edited.isfinite().all():
                raise InputError(f"inputs_embeds must be finite, and shaped [n, length, {width}]")
            changes["embeddings"] = list(edited)
            _match(changes["embeddings"], rows, "inputs_embeds")
        return [
            replace(text, **{name: values[index] for name, values in changes.items()})
            for index, text in enumerate(texts)
        ]

    def needed_for_pooling(self, text: Tokens) -> Tokens:
        return text.up_to_pooled() if self.spec.causal else text

    def cost(self, text: Tokens) -> int:
        return len(text.ids)

    def embed(self, texts: Sequence[Tokens]) -> Iterable[Vectors]:
        with self.context.computing():
            return self.context.ops.download(self.tower.pooled(texts))

    def features(
        self, texts: Sequence[Tokens], layers: Sequence[int], final_norm: bool
    ) -> list[tuple[Tensor, Tensor | None]]:
        """For each text, its hidden states and its pooled vector."""
        whole = self.context.blocks(self.depth) == self.depth
        with self.context.computing():
            states, pooled = self.tower.hidden_states(texts, layers, final_norm, pool=whole)
        dtype = self.context.ops.dtype
        hidden = states.to(dtype).split([len(text.ids) for text in texts])
        vectors = [None] * len(texts) if pooled is None else pooled.to(dtype)
        return list(zip(hidden, vectors, strict=True))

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


def _match(values: Sequence[Any], ids: list[list[int]], name: str) -> None:
    if [len(row) for row in values] != [len(row) for row in ids]:
        raise InputError(f"{name} must have as many rows and positions as input_ids")
