"""The `cosodrt evaluate` command."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError


def evaluate(
    maps: Annotated[list[Path], Argument(metavar="MAPS...", help="A folder of maps for each method.")],
    gt: Annotated[Path, Argument(metavar="GT", help="The folder of masks, as GT/GROUP/NAME or GT/NAME.")],
    per_group: Annotated[
        bool, Option("--per-group", help="Add a row for each group.", rich_help_panel=Panel.OUTPUT)
    ] = False,
    common_groups: Annotated[
        bool,
        Option(
            "--common-groups",
            help="Score only the groups that have maps from every method.",
            rich_help_panel=Panel.INPUT,
        ),
    ] = False,
    classes: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Add a row for each super-class, from a CSV file of groups and classes.",
            rich_help_panel=Panel.OUTPUT,
        ),
    ] = None,
    curves: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Draw precision-recall and F-measure curves in a .png, .svg or .pdf file.",
            rich_help_panel=Panel.OUTPUT,
        ),
    ] = None,
    as_json: options.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print the result as CSV.", rich_help_panel=Panel.OUTPUT)] = False,
    bit_depth: options.BitDepth = None,
    workers: Annotated[
        int | None,
        Option(
            "--threads",
            "--workers",
            min=1,
            metavar="N",
            help="The number of CPU threads. Default: one for each available core.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Score maps against ground-truth masks.

    The scores are the S-measure, F-measure, E-measure, MAE, BER and Boundary IoU. Each is averaged within a group, and
    then over the groups.
    """
    from cosodrt.evaluation import folders, tables
    from cosodrt.evaluation.classes import read_classes
    from cosodrt.evaluation.curves import check_drawable, save_curves
    from cosodrt.io.ownership import Claim

    if as_json and csv:
        raise InputError("Got both --json and --csv; each takes over the output. Choose one.")
    names = _method_names(maps)
    samples = folders.find_samples(maps, gt, common_groups=common_groups)
    members = read_classes(classes, dict.fromkeys(sample.group for sample in samples)) if classes else {}
    claim = Claim.of([*maps, gt], overwrite=overwrite)
    if curves:
        _check_curves_path(curves, [*maps, gt], (file for sample in samples for file in (sample.mask, *sample.maps)))
        check_drawable(curves, claim)

    with console.progress("Scoring", len(samples)) as advance:
        tallies = dict(zip(names, folders.score_samples(samples, workers, advance, bit_depth), strict=True))

    rows = tables.score_rows(tallies, members, per_group or as_json)
    if as_json:
        console.print_json(tables.as_json(rows))
    elif csv:
        print(console.printable(tables.as_csv(rows)), end="")
    else:
        console.print_table(*tables.as_table(rows))
    if curves:
        save_curves({console.printable(name): tally.overall() for name, tally in tallies.items()}, curves, claim)
        console.say(f"Drew the curves in {curves}")


def _method_names(folders: Sequence[Path]) -> list[str]:
    """Return a name for each folder of maps, which is its own name, or its whole path if two names are the same."""
    for names in ([folder.absolute().name for folder in folders], list(map(str, folders))):
        if len(set(names)) == len(names):
            return names
    raise InputError("A folder of maps is given twice; expected one for each method. Name each once.")


def _check_curves_path(plot: Path, folders: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Fail if the plot would replace an input, even through a link, or would be read as an input by the next run."""
    from cosodrt.io.ownership import check_spares_inputs

    if any(plot.parent.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise InputError(f"{plot} is among the maps or masks. Give --curves a path outside their folders.")
    check_spares_inputs([plot], inputs)
