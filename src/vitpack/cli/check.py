"""`vitpack check`."""

import json
import statistics
import time
from itertools import islice
from typing import Annotated

import typer

from vitpack.cli import options
from vitpack.cli.output import SOME_SKIPPED, printable, say
from vitpack.errors import InputError
from vitpack.spec import DEFAULT_MODEL


def check(
    inputs: options.Images,
    precision: options.PrecisionName = "int8",
    model: options.ModelName = DEFAULT_MODEL,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    device: options.Device = "auto",
    limit: Annotated[int, typer.Option(min=1, help="Use at most this many images.")] = 64,
    as_json: options.AsJson = False,
) -> None:
    """Show a precision's drift from float32, and its speed, on your own images."""
    import torch

    from vitpack.cli.images import find_images
    from vitpack.inputs.batching import batches

    found = find_images(inputs)
    place = {"revision": revision, "subfolder": subfolder, "device": device, "towers": ["image"]}
    models = [options.load_model(model, precision=p, **place) for p in (precision, "float32")]
    encoders = [each._images for each in models]
    names, images, skipped = [], [], 0
    for name, source in islice(found, limit):
        try:
            images.append(encoders[0].prepare(source))
            names.append(name)
        except InputError as error:
            say(f"skipped: {error.reason}")
            skipped += 1
    if not images:
        raise InputError("none of the inputs is a readable image")

    # A VLM's users consume its features, so those are compared, row by row.
    pooled = encoders[0].projector_spec is None and encoders[0].dim is not None
    request = encoders[0].request(None, "all", None)
    seconds, cosines = [0.0, 0.0], []
    groups = list(batches(images, encoders[0].cost, encoders[0].context.ops.token_budget))
    for number, batch in enumerate([groups[0], *groups]):  # the first round only warms up
        results = []
        for side, encoder in enumerate(encoders):
            start = time.perf_counter()
            if pooled:
                results.append(list(map(torch.tensor, encoder.embed(batch))))
            else:
                results.append([rows.cpu() for rows in encoder.features(batch, request)])
            seconds[side] += (time.perf_counter() - start) * bool(number)
        for ours, reference in zip(*results, strict=True) if number else ():
            cosines.append(
                torch.cosine_similarity(ours.double(), reference.double(), -1).mean().item()
            )

    worst = min(range(len(cosines)), key=cosines.__getitem__)
    report = {
        "precision": models[0].precision,
        "compared": "embeddings" if pooled else "token features",
        "images": len(images),
        "mean_cosine": statistics.fmean(cosines),
        "worst_cosine": cosines[worst],
        "worst_image": names[worst],
        "images_per_second": len(images) / seconds[0],
        "speed_up": seconds[1] / seconds[0],
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(
            f"{report['precision']} against float32, {report['compared']} of {len(images)} images"
        )
        print(f"  mean cosine   {report['mean_cosine']:.5f}")
        print(f"  worst cosine  {report['worst_cosine']:.5f}  {printable(names[worst])}")
        print(
            f"  speed-up      {report['speed_up']:.2f}x, {report['images_per_second']:.1f} images/s"
        )
    if skipped:
        raise typer.Exit(SOME_SKIPPED)
