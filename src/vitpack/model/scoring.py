"""Zero-shot classification: from labels to texts, and from vectors to scores."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from vitpack.arguments import as_list
from vitpack.checkpoint import Checkpoint
from vitpack.errors import InputError, VitpackError
from vitpack.model.results import Vectors


def label_texts(labels: str | Iterable[str], template: str | None) -> list[str]:
    listed = as_list(labels)
    if not listed or not all(isinstance(label, str) for label in listed):
        raise InputError("labels must be one or more texts")
    if template is None:
        return listed
    if not isinstance(template, str) or "{}" not in template:
        raise InputError(f"the template {template!r} needs {{}} where the label goes")
    return [template.replace("{}", label) for label in listed]


@dataclass(frozen=True)
class Scorer:
    scale: float
    bias: float
    sigmoid: bool  # else softmax

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Scorer":
        parameters = checkpoint.parameters("logits")
        sigmoid = checkpoint.architecture.spec.scoring == "sigmoid"
        bias = float(parameters.take("bias")) if sigmoid else 0.0
        return cls(float(parameters.take("scale").double().exp()), bias, sigmoid)

    def __call__(self, labels: Vectors, images: Vectors) -> Vectors:
        cosines = torch.from_numpy(images).double() @ torch.from_numpy(labels).double().T
        logits = cosines * self.scale + self.bias
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        if not scores.isfinite().all():
            raise VitpackError("the checkpoint's logit scale or bias is not finite; it is damaged")
        return scores.float().numpy()
