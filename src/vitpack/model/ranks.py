"""A model that all ranks of a process group share."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from vitpack.errors import VitpackError
from vitpack.model.model import Model
from vitpack.parallel.engines import RankEngine


def _together(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def wrapped(self: "RankModel", *arguments: Any, **keywords: Any) -> Any:
        with self._engine.ranks.together():
            return method(self, *arguments, **keywords)

    return wrapped


class RankModel(Model):
    """A bad argument on one rank is raised on the others too."""

    _engine: RankEngine

    embed = _together(Model.embed)
    video_features = _together(Model.video_features)
    embed_images = _together(Model.embed_images)
    iter_image_embeddings = _together(Model.iter_image_embeddings)
    embed_texts = _together(Model.embed_texts)
    classify = _together(Model.classify)
    image_features = _together(Model.image_features)
    text_features = _together(Model.text_features)
    token_embeddings = _together(Model.token_embeddings)

    def __reduce__(self) -> NoReturn:
        raise VitpackError("a model with parallel= cannot be pickled; load it on every rank")
