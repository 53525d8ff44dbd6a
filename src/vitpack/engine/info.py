"""What model an engine runs. Attributes cost nothing; methods may read the checkpoint, once."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vitpack.backends.base import FEATURE_DTYPES, Backend
from vitpack.checkpoint import Checkpoint
from vitpack.engine.config import EngineConfig
from vitpack.engine.images import ImageSide
from vitpack.engine.once import Once
from vitpack.engine.scoring import Scorer
from vitpack.errors import VitpackError
from vitpack.inputs.parts import Modality
from vitpack.inputs.texts.placeholders import Vocabulary
from vitpack.inputs.texts.preparing import TextPreparer


@dataclass(frozen=True)
class ModelIdentity:
    """Equal for two models with the same weights, wherever those lie."""

    name: str = field(compare=False)  # on the hub, or a folder; empty from `from_weights`
    subfolder: str | None
    revision: str
    aspects: dict[str, str] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return "/".join(filter(None, [self.name, self.subfolder])) or "from_weights"


class ModelInfo:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend[Any],
        images: ImageSide | None,
        texts: TextPreparer | None,
        config: EngineConfig,
    ) -> None:
        self._images, self._texts = images, texts
        self.spec = checkpoint.architecture.spec
        self.name = checkpoint.files.name if checkpoint.files else ""  # none from `from_weights`
        self.subfolder = checkpoint.folder.rstrip("/") or None
        self.commit = checkpoint.files.revision if checkpoint.files else None  # on the hub
        self.follows_hub = bool(checkpoint.files and checkpoint.files.follows_hub)
        self.config = config
        self.device, self.precision = backend.device_name, backend.precision
        self.feature_dtype = FEATURE_DTYPES[backend.precision]
        self.has_images, self.has_texts = images is not None, texts is not None

        self.identity = Once(
            lambda: ModelIdentity(self.name, self.subfolder, checkpoint.revision())
        )
        self.ignores_projection = Once(checkpoint.has_stray_projection)
        self.image_tower = Once(checkpoint.image_tower)
        self.text_tower = Once(checkpoint.text_tower)
        self._projector_width = Once(checkpoint.projector_width)
        self._scorer = Once(partial(Scorer, checkpoint))
        self.vocabulary = Once(partial(Vocabulary, checkpoint))

    @property
    def images(self) -> ImageSide:
        if self._images is None:
            raise _no_tower("image", self.spec.image is not None)
        return self._images

    @property
    def texts(self) -> TextPreparer:
        if self._texts is None:
            raise _no_tower("text", self.spec.text is not None)
        return self._texts

    def dim(self) -> int | None:
        """The length of an embedding; None if the model has no pooled output."""
        if self.has_images and not (self.images.spec.pooling and self.image_tower().pooling):
            return None
        return self.dim_of("image" if self.has_images else "text")

    def dim_of(self, modality: Modality) -> int:
        """Raises if the model cannot embed such inputs."""
        if modality == "text":
            width, projection = self.texts.spec.transformer.width, self.text_tower().projection
        else:
            width, projection = self.images.spec.transformer.width, self.image_tower().projection
            if self.image_tower().pooling is None:
                raise VitpackError(
                    "this image tower has no pooled output that vitpack implements; for one "
                    'vector an image, use image_features(images, select="mean")'
                )
        return projection.width if projection else width

    def feature_width(self) -> int:
        if not self.has_images:
            return self.texts.spec.transformer.width
        return (
            self._projector_width() if self.spec.projector else self.images.spec.transformer.width
        )

    def scorer(self) -> Scorer:
        if self.spec.scoring is None:
            raise _no_tower("text" if self.spec.image else "image", False)
        return self._scorer()

    def require_name(self) -> None:
        if not self.name:
            raise VitpackError(
                "other processes cannot load a model that came from from_weights; pass them the "
                "config and the weights, or save those and use load"
            )


def _no_tower(tower: str, in_checkpoint: bool) -> VitpackError:
    if in_checkpoint:
        return VitpackError(f"the {tower} tower was not loaded; add {tower!r} to towers=")
    return VitpackError(
        f"this model has no {tower} tower that vitpack runs, so its vectors are compared by "
        f"{'image' if tower == 'text' else 'text'} only; a whole CLIP or SigLIP checkpoint has both"
    )
