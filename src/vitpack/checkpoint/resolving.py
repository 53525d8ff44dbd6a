"""Completes a tower's spec with what only its weights tell: which heads it has, and how wide."""

from dataclasses import replace

from vitpack.checkpoint import Checkpoint
from vitpack.nn.projector import last_linear
from vitpack.spec import AttentionPooling, ImageTowerSpec, Projection, TextTowerSpec


def resolve_image_tower(checkpoint: Checkpoint) -> ImageTowerSpec:
    spec = checkpoint.architecture.spec.image
    assert spec is not None
    optional = isinstance(spec.pooling, AttentionPooling) and spec.pooling.optional
    if optional and not checkpoint.parameters("image").has("head.probe"):
        return replace(spec, pooling=None)
    return replace(spec, projection=_projection(spec.projection, checkpoint, "image"))


def resolve_text_tower(checkpoint: Checkpoint) -> TextTowerSpec:
    spec = checkpoint.architecture.spec.text
    assert spec is not None
    return replace(spec, projection=_projection(spec.projection, checkpoint, "text"))


def projector_width(checkpoint: Checkpoint) -> int:
    spec, parameters = checkpoint.architecture.spec.projector, checkpoint.parameters("projector")
    assert spec is not None
    names = [f"{last_linear(steps).name}.weight" for steps in (spec.steps, *spec.branches)]
    return sum(len(parameters.take(name, None, None)) for name in names)


def _projection(spec: Projection | None, checkpoint: Checkpoint, part: str) -> Projection | None:
    if spec is None:
        return None
    parameters = checkpoint.parameters(part)
    if spec.optional and not parameters.has("projection.weight"):
        return None
    return Projection(spec.bias, width=len(parameters.take("projection.weight", None, None)))
