"""`vitpack embed`."""

from typing import Annotated

import typer

from vitpack.cli import options
from vitpack.cli.loading import Loading, load_engine, loading_options, split_devices
from vitpack.cli.output import SOME_SKIPPED, say
from vitpack.spec import DEFAULT_MODEL


@loading_options(
    "revision subfolder image_size max_patches fast_decode no_color_profiles max_megapixels "
    "max_file_mb"
)
def embed(
    loading: Loading,
    inputs: options.Images,
    output: Annotated[str, typer.Option("--output", "-o", help="The store: a folder or a URI.")],
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help=f"By default the store's own, else {DEFAULT_MODEL}."),
    ] = None,
    root: Annotated[str | None, typer.Option(help="Make ids relative to this folder.")] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Pass over the files and folders that match."),
    ] = None,
    column: Annotated[str | None, typer.Option(help="A list's column of images or texts.")] = None,
    id_column: Annotated[str | None, typer.Option(help="A list's column of ids.")] = None,
    keep_column: Annotated[
        list[str] | None,
        typer.Option(help="Copy this column of a list, or member of a shard, into the store."),
    ] = None,
    caption_column: Annotated[
        str | None,
        typer.Option(help="Store each image's cosine to this column or member as caption_score."),
    ] = None,
    texts: Annotated[bool, typer.Option("--texts", help="Embed a list's texts.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop rows whose files are gone or excluded.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(help="Run on the Ray cluster at this address; local starts one.")
    ] = None,
    commit_seconds: Annotated[float, typer.Option(min=0.001, help="Save this often.")] = 20.0,
) -> None:
    """Embed images into a store. Run it again to resume, or to add what is new or changed."""
    from vitpack.cli.progress import job_progress
    from vitpack.jobs.starting import embed_to_store
    from vitpack.model.model import Model
    from vitpack.sources.locations import Location
    from vitpack.sources.passing import describe_passed_over
    from vitpack.store.manifest import existing_manifest

    devices = split_devices(loading)
    stored = existing_manifest(output) if model is None else None
    usual = stored.keywords() if stored else {}
    usual["model"] = model or usual.get("model") or DEFAULT_MODEL
    loaded = Model(load_engine(**usual | loading))
    try:
        with job_progress(inputs, exclude or []) as show:
            report = embed_to_store(
                loaded,
                inputs,
                output,
                root=root,
                column=column,
                id_column=id_column,
                keep_columns=keep_column or (),
                texts=texts,
                prune=prune,
                ray=ray,
                devices=devices if len(devices) > 1 else (),
                commit_seconds=commit_seconds,
                on_progress=show,
                exclude=exclude or (),
                caption_column=caption_column,
            )
    except KeyboardInterrupt:
        say("interrupted; finished work is saved, and the same command resumes")
        raise typer.Exit(130) from None
    pruned = f", {report.pruned} pruned" if prune else ""
    passed = f", {report.passed_over} passed over" if report.passed_over else ""
    counts = f"{report.embedded} embedded, {report.unchanged} unchanged, {report.failed} failed"
    moved = f"; of the unchanged, {report.moved} moved" if report.moved else ""
    print(counts + pruned + passed + moved, flush=True)
    for line in describe_passed_over(report.passed_over_by_kind):
        say(line)
    if report.failed:
        say(f"the store's _errors.jsonl lists the inputs that {Location.parse(output)} lacks")
        raise typer.Exit(SOME_SKIPPED)
