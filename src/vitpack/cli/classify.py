"""`vitpack classify`."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from vitpack.cli import options
from vitpack.cli.loading import (
    Loading,
    load_engine,
    loading_options,
)
from vitpack.cli.output import SOME_SKIPPED, printable
from vitpack.spec import DEFAULT_MODEL


@loading_options("revision subfolder no_color_profiles")
def classify(
    loading: Loading,
    images: options.Images,
    label: Annotated[list[str], typer.Option("--label", "-l", help="A label; give several.")],
    template: Annotated[str | None, typer.Option(help="As in 'a photo of {}'.")] = None,
    as_json: options.AsJson = False,
    model: options.ModelName = DEFAULT_MODEL,
) -> None:
    """Score images against labels, with no training."""
    if template is not None and "{}" not in template:
        raise typer.BadParameter("--template needs {} where the label goes")
    label = list(dict.fromkeys(label))  # a repeat would take a share of CLIP's softmax
    import numpy as np

    from vitpack.cli.images import Images
    from vitpack.engine import Embed, Input, label_texts

    found, texts = Images(images), label_texts(label, template)
    engine = load_engine(model, **loading)
    stream = engine.stream(Embed(), map(Input.text, texts))
    label_vectors = np.concatenate([batch.results for batch in stream])
    names: list[str] = []

    def sources() -> Iterator[Input]:
        for name, source in found:
            names.append(name)
            yield source

    results = []
    for batch in engine.stream(Embed(), sources(), skip=True):
        for error in batch.errors:
            found.skip(error.reason)
        scores = engine.info.scorer()(label_vectors, batch.results).tolist()
        for index, row in zip(batch.indices, scores, strict=True):
            ranked = dict(sorted(zip(label, row, strict=True), key=lambda pair: -pair[1]))
            if as_json:
                results.append({"image": names[index], "scores": ranked})
            else:
                print(printable(names[index]))
                print("\n".join(f"  {score:.4f}  {printable(n)}" for n, score in ranked.items()))
    if as_json:
        print(json.dumps(results, indent=2))
    if found.skipped:
        raise typer.Exit(SOME_SKIPPED)
