"""A loaded model's public methods."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from vitpack.arguments import is_integer
from vitpack.errors import InputError, VitpackError
from vitpack.inputs import sizing
from vitpack.inputs.decoding import ImageLike
from vitpack.inputs.placeholders import USUAL_IDS, ExpandedPrompt, PromptExpander
from vitpack.inputs.tensors import as_tensor, integer_rows
from vitpack.inputs.tokenizing import vocabulary_lookup
from vitpack.model import streams
from vitpack.model.context import Context
from vitpack.model.image_encoder import FeatureRequest, ImageEncoder
from vitpack.model.results import (
    EmbeddingBatch,
    TextFeatures,
    Vectors,
    finish_vectors,
    require_finite,
)
from vitpack.model.running import Done, Task
from vitpack.model.scoring import Scorer, label_texts
from vitpack.model.text_encoder import TextEncoder
from vitpack.nn.transformer import resolve_layers
from vitpack.spec import Grid, Selection, Size

Images = ImageLike | Iterable[ImageLike]
Texts = str | Iterable[str]
Layers = Iterable[int] | int | Literal["all"]
Method = TypeVar("Method", bound=Callable[..., Any])


def _on_all_ranks(method: Method) -> Method:
    """Under `parallel`, an error on one rank is raised on the others too."""

    @functools.wraps(method)
    def wrapped(self: "Model", *arguments: Any, **keywords: Any) -> Any:
        with self._context.runner.together():
            return method(self, *arguments, **keywords)

    return cast(Method, wrapped)


class Model:
    """An image tower, a text tower or both. Get one from `vitpack.load`."""

    def __init__(
        self,
        context: Context,
        images: ImageEncoder | None,
        texts: TextEncoder | None,
        options: Mapping[str, Any],
    ) -> None:
        self._options = options
        self._context = context
        self._spec = context.checkpoint.architecture.spec
        self._image_encoder = images
        self._text_encoder = texts

    def __repr__(self) -> str:
        return f"<vitpack.Model {self._spec.family}, {self.precision} on {self.device}>"

    @property
    def device(self) -> torch.device:
        return self._context.ops.device

    @property
    def dtype(self) -> torch.dtype:
        """That of features."""
        return self._context.ops.dtype

    @property
    def precision(self) -> str:
        return self._context.ops.precision

    @property
    def dim(self) -> int | None:
        """The length of an embedding; None if the model has no pooled output."""
        return self._images.dim if self._image_encoder else self._texts.dim

    @property
    def feature_width(self) -> int:
        """The width of the default `image_features`; with no image tower, of `text_features`."""
        if self._image_encoder:
            return self._images.feature_width
        return self._texts.spec.transformer.width

    @property
    def patch_size(self) -> int | None:
        return self._spec.image.patch_size if self._spec.image else None

    @property
    def image_size(self) -> Size | None:
        """The size that every image is brought to; None if the tower takes many."""
        return sizing.fixed_size(self._images.prepare.pixels) if self._image_encoder else None

    @property
    def image_depth(self) -> int | None:
        """The blocks in the checkpoint's image tower, whatever `num_layers` is."""
        return self._spec.image.transformer.depth if self._spec.image else None

    @property
    def text_depth(self) -> int | None:
        return self._spec.text.transformer.depth if self._spec.text else None

    @property
    def largest_image_size(self) -> Size:
        """A size that gives `max_image_tokens`."""
        if (size := sizing.largest_size(self._images.prepare.pixels)) is None:
            raise VitpackError("this checkpoint's processor does not bound the size of an image")
        return size

    @property
    def max_image_tokens(self) -> int:
        return self.count_image_tokens(self.largest_image_size)

    @_on_all_ranks
    def embed_images(
        self, images: Images | None = None, *, normalize: bool = True, **tensors: Any
    ) -> Vectors:
        """Float32 `[n, dim]` in input order, or `[dim]` for one bare image."""
        stream = self.iter_image_embeddings(images, normalize=normalize, **tensors)
        vectors = _stack(stream, self._images.require_pooling())
        return vectors[0] if streams.is_one_image(images) else vectors

    @_on_all_ranks
    def iter_image_embeddings(
        self,
        images: Images | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        *,
        normalize: bool = True,
        **tensors: Any,
    ) -> Iterator[EmbeddingBatch]:
        """Batches in input order. Under "skip", a bad image is listed in its batch's `errors`."""
        if on_error not in ("raise", "skip"):
            raise InputError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        encoder = self._images
        dim = encoder.require_pooling()
        items = streams.image_stream(encoder, images, tensors)
        task = Task(
            f"images {normalize} {on_error}", encoder.cost, encoder.embed, on_error == "skip"
        )
        return _embedding_batches(self._context.runner.run(items, task), dim, normalize)

    @_on_all_ranks
    def embed_texts(
        self, texts: Texts | None = None, *, normalize: bool = True, **tensors: Any
    ) -> Vectors:
        """Float32 `[n, dim]` in input order, or `[dim]` for one bare text."""
        encoder = self._texts
        items = streams.text_stream(encoder, texts, tensors, pooled_only=True)
        task = Task(f"texts {normalize}", encoder.cost, encoder.embed)
        results = self._context.runner.run(map(encoder.needed_for_pooling, items), task)
        vectors = _stack(_embedding_batches(results, encoder.dim, normalize), encoder.dim)
        return vectors[0] if isinstance(texts, str) else vectors

    @_on_all_ranks
    def classify(self, images: Images, labels: Texts, *, template: str | None = None) -> Vectors:
        """Scores `[n, labels]`: each label's own for SigLIP, summing to 1 for CLIP."""
        texts = label_texts(labels, template)
        return self._scorer(self.embed_texts(texts), self.embed_images(images))

    @_on_all_ranks
    def image_features(
        self,
        images: Images | None = None,
        *,
        layers: Layers | None = None,
        select: Selection = "all",
        final_norm: bool | None = None,
        **tensors: Any,
    ) -> list[Tensor]:
        """A `[tokens, width]` tensor for each image: for a VLM, what its language model takes."""
        request = self._images.request(layers, select, final_norm)
        stream = self._feature_batches(images, tensors, request)
        return [rows for _, features, _ in stream for rows in features]

    @_on_all_ranks
    def text_features(
        self,
        texts: Texts | None = None,
        *,
        layers: Layers | None = None,
        final_norm: bool | None = None,
        **tensors: Any,
    ) -> TextFeatures:
        """`hidden` is `[n, positions, width]`, with texts padded to full length and not masked."""
        encoder = self._texts
        wanted = resolve_layers([-1] if layers is None else layers, encoder.depth)
        normed = layers is None if final_norm is None else final_norm
        items = list(streams.text_stream(encoder, texts, tensors, pooled_only=False))
        if not items or len({len(item.ids) for item in items}) > 1:
            raise InputError("text_features needs at least one text, and input_ids of one length")
        compute = functools.partial(encoder.features, layers=wanted, final_norm=normed)
        results = self._context.runner.run(items, Task(f"{wanted} {normed}", encoder.cost, compute))
        pairs = [pair for _, features, _ in results for pair in features]
        hidden, pooled = [rows for rows, _ in pairs], [row for _, row in pairs if row is not None]
        require_finite(hidden + pooled, [*range(len(pairs))] * 2)
        return TextFeatures(torch.stack(hidden), torch.stack(pooled) if pooled else None)

    @_on_all_ranks
    def token_embeddings(self, input_ids: Any) -> Tensor:
        """The rows of the token table, to edit and pass back as `inputs_embeds`."""
        ids = as_tensor(input_ids, "input_ids")
        integer_rows(ids.flatten(), "input_ids", self._texts.spec.vocabulary)
        self._context.runner.agree(ids.tolist())
        rows = self._texts.tower.token_rows(ids.flatten().to(self.device, torch.int64))
        return rows.view(*ids.shape, rows.shape[1]).to(self.dtype)

    def count_image_tokens(self, image: ImageLike | Size) -> int:
        """The rows that `image_features` gives, without running the model."""
        return streams.grids_of(self._images, [image])[0].area

    def expand_prompt(
        self,
        token_ids: Any,
        images: Images | Size | Iterable[Size],
        *,
        image_token_id: int | None = None,
        tokens_per_image: int | None = None,
    ) -> ExpandedPrompt:
        """Replaces each image's marker by its placeholders. An expanded prompt stays as it is."""
        spec = self._spec.placeholders
        image_token = spec.image_token if image_token_id is None else image_token_id
        if image_token is None or not is_integer(image_token):
            raise InputError("pass image_token_id=, a whole number: the checkpoint names none")
        grids = streams.grids_of(self._images, images)
        if (count := spec.count if tokens_per_image is None else tokens_per_image) is not None:
            if not is_integer(count) or count < 1:
                raise InputError(f"tokens_per_image must be a positive whole number, not {count!r}")
            grids, spec = [Grid(1, count)] * len(grids), replace(spec, row_breaks=False)
        prompts = integer_rows(token_ids, "token_ids") or [[]]
        if len(prompts) > 1:
            raise InputError("expand_prompt takes one prompt at a time")
        return PromptExpander(spec, int(image_token), self._token_id)(prompts[0], grids)

    @property
    def _images(self) -> ImageEncoder:
        if self._image_encoder is None:
            raise _no_tower("image", self._spec.image is not None)
        return self._image_encoder

    @property
    def _texts(self) -> TextEncoder:
        if self._text_encoder is None:
            raise _no_tower("text", self._spec.text is not None)
        return self._text_encoder

    def _feature_batches(
        self, images: Any, tensors: Mapping[str, Any], request: FeatureRequest, skip: bool = False
    ) -> Iterator[Done]:
        encoder = self._images
        items = streams.image_stream(encoder, images, tensors)
        task = Task(
            str(request), encoder.cost, functools.partial(encoder.features, request=request), skip
        )
        for indices, features, errors in self._context.runner.run(items, task):
            require_finite(features, indices)
            yield indices, features, errors

    def _token_id(self, token: str) -> int | None:
        lookup = self._context.once(
            "vocabulary", lambda: vocabulary_lookup(self._context.checkpoint)
        )
        return (lookup or USUAL_IDS.get)(token)

    @property
    def _scorer(self) -> Scorer:
        if self._spec.scoring is None:
            raise _no_tower("text" if self._spec.image else "image", False)
        return self._context.once("scorer", lambda: Scorer.of(self._context.checkpoint))


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"model must be what vitpack.load returns, not {model!r:.100}")


def _embedding_batches(
    results: Iterable[Done], dim: int, normalize: bool
) -> Iterator[EmbeddingBatch]:
    for indices, rows, errors in results:
        vectors = np.array(rows, np.float32).reshape(len(rows), dim)
        yield EmbeddingBatch(indices, finish_vectors(vectors, indices, normalize), errors)


def _stack(stream: Iterable[EmbeddingBatch], dim: int) -> Vectors:
    return np.concatenate([np.empty((0, dim), np.float32), *(b.embeddings for b in stream)])


def _no_tower(tower: str, in_checkpoint: bool) -> VitpackError:
    if in_checkpoint:
        return VitpackError(f"the {tower} tower was not loaded; add {tower!r} to towers=")
    return VitpackError(
        f"this model has no {tower} tower that vitpack runs; a whole CLIP or SigLIP checkpoint has"
    )
