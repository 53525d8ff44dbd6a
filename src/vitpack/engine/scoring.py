"""Zero-shot classification: from labels to texts, and from vectors to scores."""

from collections.abc import Iterable

import numpy as np

from vitpack.arguments import as_list
from vitpack.arrays.dtypes import HostArray, Vectors, as_float32
from vitpack.checkpoint import Checkpoint
from vitpack.errors import InputError, VitpackError


def label_texts(labels: str | Iterable[str], template: str | None) -> list[str]:
    listed = as_list(labels)
    if not listed or not all(isinstance(label, str) for label in listed):
        raise InputError("labels must be one or more texts")
    if template is None:
        return listed
    if not isinstance(template, str) or "{}" not in template:
        raise InputError(f"the template {template!r:.200} needs {{}} where the label goes")
    return [template.replace("{}", label) for label in listed]


class Scorer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        parameters = checkpoint.parameters("logits")
        self.sigmoid = checkpoint.architecture.spec.scoring == "sigmoid"  # else softmax
        self.bias = float(as_float32(parameters.take("bias"))) if self.sigmoid else 0.0
        with np.errstate(over="ignore"):
            self.scale = float(np.exp(float(as_float32(parameters.take("scale")))))

    def __call__(self, labels: Vectors, images: Vectors) -> Vectors:
        cosines = np.einsum("...d,ld->...l", images.astype(np.float64), labels.astype(np.float64))
        return self.of_cosines(cosines)

    def of_cosines(self, cosines: HostArray, softmax: bool = False) -> Vectors:
        """`softmax` makes the scores sum to 1, also where the model gives each label its own."""
        with np.errstate(all="ignore"):
            logits = cosines.astype(np.float64) * self.scale + self.bias
            if self.sigmoid and not softmax:
                scores = 1 / (1 + np.exp(-logits))
            else:
                scores = np.exp(logits - logits.max(-1, keepdims=True))
                scores /= scores.sum(-1, keepdims=True)
        if not np.isfinite(scores).all():
            raise VitpackError("the checkpoint's logit scale or bias is not finite; it is damaged")
        return scores.astype(np.float32)
