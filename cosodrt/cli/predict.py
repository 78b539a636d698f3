"""The `cosodrt predict` command."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError

if TYPE_CHECKING:
    from cosodrt.batch.labels.plan import Labels
    from cosodrt.batch.resume import Outcome
    from cosodrt.batch.running import GroupReport

_EXTRAS = "Further outputs"
_RAY = "Ray cluster"


def _report_group(outcome: "Outcome") -> "Outcome":
    """Print a finished group's warnings, empty maps and error, and return its outcome."""
    if outcome.skipped:
        return outcome
    report = outcome.report
    for warning in report.warnings:
        console.say(f"{report.group}: {warning}")
    empty = collections.defaultdict(list)
    for image in report.images:
        if image.empty:
            empty[image.name].append(Path(image.image).name)
    for name, files in empty.items():
        maps = "The maps" if name is None else f"For {name}, the maps"
        console.say(f"{report.group}: {maps} of these images are empty: {', '.join(files)}.")
    if report.error:
        console.say(f"Error in {report.group}: {report.error}")
    return outcome


def _write_labels(labels: "Labels", reports: Sequence["GroupReport"], model: str, loading: options.Loading) -> int:
    """Write the labels that were asked for, and return how many stale files of earlier ones were removed."""
    if not labels.written:
        return labels.write(reports, model, loading.bit_depth, lambda _: None)
    count = sum(len({image.image for image in report.images}) for report in reports if report.error is None)
    with console.progress("Writing labels", count * len(labels.written)) as advance:
        removed = labels.write(reports, model, loading.bit_depth, advance)
    files = " and ".join(map(str, labels.written))
    console.say(f"Wrote {files} for {count} image{'s' * (count > 1)} in {labels.dataset.image_root}.")
    if any(report.error is not None for report in reports):
        console.say("The labels leave out the groups that failed.")
    return removed


def _report_run(outcomes: Sequence["Outcome"], summary: dict[str, object], out: Path, as_json: bool) -> None:
    """Print the result of the whole run, and exit with 1 if a group failed."""
    if as_json:
        groups = [{**outcome.report.summary(), "skipped": outcome.skipped} for outcome in outcomes]
        console.print_json({**summary, "groups": groups})
    if skipped := sum(outcome.skipped for outcome in outcomes):
        console.say(f"Skipped {skipped} finished group{'s' * (skipped > 1)} of {len(outcomes)}.")
    if written := sum(len(outcome.report.images) for outcome in outcomes if not outcome.skipped):
        console.say(f"Wrote {written} map{'s' * (written > 1)} to {out}.")
    if failed := sum(outcome.report.error is not None for outcome in outcomes):
        if len(outcomes) > 1:
            console.say(f"{failed} of {len(outcomes)} groups failed.")
        raise typer.Exit(1)


@options.with_loading
def predict(
    loading: options.Loading,
    paths: options.Images,
    out: Annotated[
        Path, Option("--out", "-o", metavar="DIR", help="The folder for the maps.", rich_help_panel=Panel.OUTPUT)
    ],
    masks: Annotated[bool, Option("--masks", help="Also write binary masks.", rich_help_panel=_EXTRAS)] = False,
    overlays: Annotated[
        bool, Option("--overlays", help="Also write the images with the object tinted.", rich_help_panel=_EXTRAS)
    ] = False,
    cutouts: Annotated[
        bool, Option("--cutouts", help="Also write the object on a transparent background.", rich_help_panel=_EXTRAS)
    ] = False,
    crops: Annotated[
        bool, Option("--crops", help="Also write each image cropped to the object.", rich_help_panel=_EXTRAS)
    ] = False,
    margin: Annotated[
        int, Option(min=0, metavar="PIXELS", help="The margin around the object in a crop.", rich_help_panel=_EXTRAS)
    ] = 60,
    boxes: Annotated[
        bool, Option("--boxes", help="Also write boxes.json for each group.", rich_help_panel=_EXTRAS)
    ] = False,
    sheets: Annotated[
        bool, Option("--sheets", help="Also write contact sheets for each group.", rich_help_panel=_EXTRAS)
    ] = False,
    coco: Annotated[
        bool, Option("--coco", help="Also write the objects as labels in coco.json.", rich_help_panel=_EXTRAS)
    ] = False,
    yolo: Annotated[
        bool, Option("--yolo", help="Also write a YOLO segmentation data set in yolo/.", rich_help_panel=_EXTRAS)
    ] = False,
    state: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Mark the object in this state from `cosodrt fit`. Repeat it for several objects.",
            rich_help_panel=Panel.INPUT,
        ),
    ] = None,
    prior_maps: Annotated[
        Path | None,
        Option(metavar="DIR", help="Use these saliency maps as CoEG-Net's prior.", rich_help_panel=Panel.INPUT),
    ] = None,
    skip_unreadable: options.SkipUnreadable = False,
    overwrite: options.Overwrite = False,
    resume: Annotated[
        bool, Option("--resume", help="Skip the groups that an earlier run finished.", rich_help_panel=Panel.OUTPUT)
    ] = False,
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Spread the groups over a Ray cluster: HOST:PORT, auto or local.",
            rich_help_panel=_RAY,
        ),
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="The most workers. Default: as many as fit.", rich_help_panel=_RAY)
    ] = None,
    worker_cores: Annotated[
        int | None, Option(min=1, metavar="N", help="The cores for each CPU worker. Default: 2.", rich_help_panel=_RAY)
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Mark the object that each group of images has in common.

    Each image gets an 8-bit map of its own size, as DIR/NAME.png or DIR/GROUP/NAME.png. With several states,
    each object has a subfolder there.
    """
    from cosodrt.batch.groups import emptied_groups, find_groups
    from cosodrt.batch.labels.plan import Labels
    from cosodrt.batch.outputs import COCO, PICTURES, YOLO, OutputOptions
    from cosodrt.batch.planning import plan_tasks
    from cosodrt.batch.resume import run_here
    from cosodrt.batch.writing import remove_results
    from cosodrt.runtime.state import load_named, named_if_several

    # Ray's workers have their own working folders, so they need absolute paths.
    if ray is not None:
        paths, out = [path.absolute() for path in paths], out.absolute()
        prior_maps = prior_maps and prior_maps.absolute()
    elif workers or worker_cores:
        raise InputError("--workers and --worker-cores are for a Ray cluster. Add --ray local, or leave them out.")
    pictures = tuple(
        picture for picture, asked in zip(PICTURES, (masks, overlays, cutouts, crops), strict=True) if asked
    )
    groups = find_groups(paths, out, skip_unreadable=skip_unreadable)
    states = load_named(state) if state else {}
    planned = plan_tasks(
        [*groups, *emptied_groups(paths, out, groups)],
        out,
        OutputOptions(pictures, boxes, sheets, margin),
        prior_maps=prior_maps,
        state=named_if_several(states),
        skip_unreadable=skip_unreadable,
        overwrite=overwrite,
    )
    formats = [COCO] * coco + [YOLO] * yolo
    labels = Labels(paths, out, planned, list(states), formats, overwrite)
    planned = [dataclasses.replace(task, stale_labels=labels.stale_indexes) for task in planned]
    tasks, emptied = planned[: len(groups)], planned[len(groups) :]
    if prior_maps and loading.model in (None, "coegnet") and loading.weights is None:
        # A given prior leaves only the features to compute, and coegnet-slim has the same ones without any --weights.
        loading = dataclasses.replace(loading, model="coegnet-slim")
    with ExitStack() as stack:
        if ray is None:
            pipeline = loading.load()
            run, summary = functools.partial(run_here, pipeline), pipeline.summary
        else:
            from cosodrt.batch.ray_cluster import connected
            from cosodrt.batch.ray_pool import Pool

            stack.enter_context(connected(ray))
            pool = Pool(dataclasses.asdict(loading), workers, worker_cores)
            run, summary = functools.partial(pool.run), pool.summary
        advance = stack.enter_context(console.progress("Predicting", sum(len(task.group.images) for task in tasks)))
        outcomes = list(map(_report_group, stack.enter_context(closing(run(tasks, resume, advance)))))
    removed = sum(outcome.removed for outcome in outcomes)
    if any(outcome.report.error is None for outcome in outcomes):
        removed += sum(remove_results(task) for task in emptied)
        removed += _write_labels(labels, [outcome.report for outcome in outcomes], str(summary()["model"]), loading)
    if removed:
        console.say(f"Removed {removed} stale file{'s' * (removed > 1)} of an earlier run from {out}.")
    _report_run(outcomes, summary(), out, as_json)
