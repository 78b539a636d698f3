"""`cosodrt predict`."""

import dataclasses
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from cosodrt.cli import console, options

if TYPE_CHECKING:
    from cosodrt.jobs.running import GroupReport

app = typer.Typer()


def _tell(report: "GroupReport") -> "GroupReport":
    for warning in report.warnings:
        console.say(f"{report.group}: {warning}")
    if empty := [Path(image.image).name for image in report.images if image.empty]:
        console.say(f"{report.group}: The maps of these images are empty: {', '.join(empty)}.")
    if report.error:
        console.say(f"Error in {report.group}: {report.error}")
    return report


def _finish(reports: Iterable["GroupReport"], summary: dict[str, object], out: Path, as_json: bool) -> None:
    reports = list(reports)
    failed = sum(report.error is not None for report in reports)
    if as_json:
        console.print_json({**summary, "groups": [dataclasses.asdict(report) for report in reports]})
    if written := sum(len(report.images) for report in reports):
        console.say(f"Wrote {written} map{'s' * (written > 1)} to {out}.")
    if failed:
        if len(reports) > 1:
            console.say(f"{failed} of {len(reports)} groups failed.")
        raise typer.Exit(1)


@app.command()
@options.with_loading
def predict(
    loading: options.Loading,
    paths: options.Images,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Where the maps go.")],
    masks: Annotated[bool, Option("--masks", help="Also write binary masks.")] = False,
    overlays: Annotated[bool, Option("--overlays", help="Also write the images with the object tinted.")] = False,
    cutouts: Annotated[bool, Option("--cutouts", help="Also write the object on a transparent ground.")] = False,
    crops: Annotated[bool, Option("--crops", help="Also write each image cropped to the object.")] = False,
    margin: Annotated[int, Option(min=0, help="Pixels around the box in a crop.")] = 60,
    boxes: Annotated[bool, Option("--boxes", help="Also write boxes.json for each group.")] = False,
    sheets: Annotated[bool, Option("--sheets", help="Also write contact sheets for each group.")] = False,
    state: Annotated[Path | None, Option(metavar="FILE", help="Mark the object that `cosodrt fit` learnt.")] = None,
    prior_maps: Annotated[
        Path | None, Option(metavar="DIR", help="Ready-made saliency maps as CoEG-Net's prior.")
    ] = None,
    skip_unreadable: Annotated[bool, Option("--skip-unreadable", help="Leave out files that cannot be read.")] = False,
    as_json: options.Json = False,
) -> None:
    """Mark the object that each group of photographs has in common."""
    from cosodrt.jobs.groups import find_groups
    from cosodrt.jobs.outputs import PICTURES, Wanted
    from cosodrt.jobs.running import plan_tasks, run_tasks
    from cosodrt.runtime.state import GroupState

    pictures = tuple(kind for kind, asked in zip(PICTURES, (masks, overlays, cutouts, crops), strict=True) if asked)
    tasks = plan_tasks(
        find_groups(paths, out),
        out,
        Wanted(pictures, boxes, sheets, margin),
        prior_maps=prior_maps,
        state=GroupState.load(state) if state else None,
        skip_unreadable=skip_unreadable,
    )
    if prior_maps and loading.model in (None, "coegnet") and loading.weights is None:
        loading = dataclasses.replace(loading, model="coegnet-slim")  # the same features, and no weights to give
    pipeline = loading.load()
    with (
        console.progress("Predicting", sum(len(task.group.images) for task in tasks)) as advance,
        closing(run_tasks(pipeline, tasks, advance)) as running,
    ):
        reports = list(map(_tell, running))
    _finish(reports, pipeline.summary(), out, as_json)
