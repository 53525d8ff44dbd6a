"""Chroma's embedding function, for documents and images."""

import json
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from chromadb.api.types import Embeddable, EmbeddingFunction, Embeddings, Space
from chromadb.utils.embedding_functions import register_embedding_function

from vitpack.model.loading import load
from vitpack.model.model import Model
from vitpack.spec import DEFAULT_MODEL


@register_embedding_function
class VitpackEmbeddingFunction(EmbeddingFunction[Embeddable]):
    """Takes the arguments of `vitpack.load`. A collection stores them, so they must suit JSON."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        self._config = {"model": os.fspath(model), **options}

    def __call__(self, input: Embeddable) -> Embeddings:
        model = _loaded(json.dumps(self._config, sort_keys=True))
        are_texts = all(isinstance(item, str) for item in input)
        embed: Callable[[Any], Any] = model.embed_texts if are_texts else model.embed_images
        return list(embed(input))

    @staticmethod
    def name() -> str:
        return "vitpack"

    def default_space(self) -> Space:
        return "cosine"

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)

    @staticmethod
    def build_from_config(config: dict[str, Any]) -> "VitpackEmbeddingFunction":
        return VitpackEmbeddingFunction(**config)


@lru_cache(maxsize=4)  # Chroma builds the function anew from its config, again and again
def _loaded(config: str) -> Model:
    return load(**json.loads(config))
