"""From vectors to the scores of labels: by the labels' texts, or by a classifier's own head."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from vitpack.arguments import as_list
from vitpack.arrays.dtypes import HostArray, Vectors, as_float32
from vitpack.checkpoint import Checkpoint
from vitpack.errors import CheckpointError, InputError, VitpackError
from vitpack.nn.head import Head, HostLinear, sigmoid, softmax

_CLIP_SCALE = 100.0  # for a model that has learned none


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
        self.kind, self.scale, self.bias = checkpoint.architecture.spec.scoring, _CLIP_SCALE, 0.0
        if self.kind != "cosine":
            parameters = checkpoint.parameters("logits")
            with np.errstate(over="ignore"):
                self.scale = float(np.exp(float(as_float32(parameters.take("scale")))))
            if self.kind == "sigmoid":
                self.bias = float(as_float32(parameters.take("bias")))

    def __call__(self, labels: Vectors, images: Vectors) -> Vectors:
        cosines = np.einsum("...d,ld->...l", images.astype(np.float64), labels.astype(np.float64))
        return self.of_cosines(cosines)

    def of_cosines(self, cosines: HostArray, sum_to_one: bool = False) -> Vectors:
        if self.kind == "cosine" and not sum_to_one:
            return cosines.astype(np.float32)
        with np.errstate(all="ignore"):
            logits = cosines.astype(np.float64) * self.scale + self.bias
            each_alone = self.kind == "sigmoid" and not sum_to_one
            scores = sigmoid(logits) if each_alone else softmax(logits)
        if not np.isfinite(scores).all():
            raise VitpackError("the checkpoint's logit scale or bias is not finite; it is damaged")
        return scores.astype(np.float32)


class Classifier:
    def __init__(self, checkpoint: Checkpoint) -> None:
        spec, tower = checkpoint.architecture.spec.classifier, checkpoint.image_tower()
        assert spec is not None
        if spec.problem_type == "regression":
            raise CheckpointError("this head is for regression, which is not implemented")
        width = replace(tower, pooling=spec.pooling or tower.pooling).pooled_width
        parameters, self.pooling = checkpoint.parameters("classifier"), spec.pooling
        weight = as_float32(parameters.take("weight", None, width)).copy()
        bias = as_float32(parameters.take("bias", len(weight))).copy()
        self.logits = Head([HostLinear(weight, bias)])
        self.multi_label = spec.problem_type == "multi_label_classification" or len(weight) == 1
        # An adapter may bring a head for other labels than its base's config names.
        names = dict(spec.labels) if len(spec.labels) == len(weight) else {}
        self.labels = [names.get(column, f"LABEL_{column}") for column in range(len(weight))]

    def scores(self, logits: HostArray, sum_to_one: bool = False) -> Vectors:
        scoring = sigmoid if self.multi_label and not sum_to_one else softmax
        return scoring(logits.astype(np.float64)).astype(np.float32)
