"""Completes a tower's spec with what only its weights tell: which heads it has, and how wide."""

from dataclasses import replace

from vitpack.checkpoint import Checkpoint
from vitpack.checkpoint.parameters import RenamedParameters
from vitpack.spec import AttentionPooling, ImageTowerSpec, Projection, TextTowerSpec


def resolve_image_tower(checkpoint: Checkpoint) -> ImageTowerSpec:
    spec = checkpoint.architecture.spec.image
    assert spec is not None
    optional = spec.pooling == AttentionPooling(optional=True)
    if optional and not checkpoint.parameters("image").has("head.probe"):
        return replace(spec, pooling=None)
    if spec.projection is None:
        return spec
    return replace(spec, projection=_projection(spec.projection, checkpoint.parameters("image")))


def resolve_text_tower(checkpoint: Checkpoint) -> TextTowerSpec:
    spec = checkpoint.architecture.spec.text
    assert spec is not None
    if spec.projection is None:
        return spec
    return replace(spec, projection=_projection(spec.projection, checkpoint.parameters("text")))


def projector_width(checkpoint: Checkpoint) -> int:
    spec = checkpoint.architecture.spec.projector
    assert spec is not None
    name = f"{spec.last_linear.name}.weight"
    return len(checkpoint.parameters("projector").take(name, None, None))


def _projection(spec: Projection, parameters: RenamedParameters) -> Projection | None:
    if spec.optional and not parameters.has("projection.weight"):
        return None
    return Projection(spec.bias, width=len(parameters.take("projection.weight", None, None)))
