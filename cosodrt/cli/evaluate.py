"""`cosodrt evaluate`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from cosodrt.cli import console, options
from cosodrt.cli.parsing import Overwrite
from cosodrt.errors import InputError

app = typer.Typer()


@app.command()
def evaluate(
    maps: Annotated[list[Path], typer.Argument(metavar="MAPS", help="A folder of maps for each method.")],
    gt: Annotated[Path, typer.Argument(metavar="GT", help="The masks: GT/<group>/<name> or GT/<name>.")],
    per_group: Annotated[bool, typer.Option("--per-group", help="Add a row for each group.")] = False,
    common_groups: Annotated[
        bool, typer.Option("--common-groups", help="Score only the groups that have maps from every method.")
    ] = False,
    classes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add a row for each super-class, from a CSV of group and class."),
    ] = None,
    curves: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw PR and F curves to a .png, .svg or .pdf file.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    bit_depth: options.BitDepth = None,
    workers: Annotated[
        int | None, typer.Option("--threads", "--workers", min=1, help="Default: one for each core, within a quota.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score maps against masks: S-measure, F, E, MAE and BER, averaged per group."""
    from cosodrt.evaluation import folders, tables
    from cosodrt.evaluation.classes import read_classes
    from cosodrt.evaluation.curves import check_drawable, save_curves
    from cosodrt.io.ownership import Claim

    if json and csv:
        raise InputError("Got both --json and --csv; each takes over the output. Choose one.")
    names = _method_names(maps)
    samples = folders.find_samples(maps, gt, common_groups=common_groups)
    members = read_classes(classes, dict.fromkeys(sample.group for sample in samples)) if classes else {}
    claim = Claim.of([*maps, gt], overwrite=overwrite)
    if curves:
        _keep_apart(curves, [*maps, gt], (file for sample in samples for file in (sample.mask, *sample.maps)))
        check_drawable(curves, claim)

    with console.progress("Scoring", len(samples)) as advance:
        tallies = dict(zip(names, folders.score_samples(samples, workers, advance, bit_depth), strict=True))

    rows = tables.score_rows(tallies, members, per_group or json)
    if json:
        console.print_json(tables.as_json(rows))
    elif csv:
        print(console.printable(tables.as_csv(rows)), end="")
    else:
        console.print_table(*tables.as_table(rows))
    if curves:
        save_curves({console.printable(name): tally.overall() for name, tally in tallies.items()}, curves, claim)
        console.say(f"Drew the curves in {curves}")


def _method_names(folders: Sequence[Path]) -> list[str]:
    """The folders' own names, or their paths where names repeat."""
    for names in ([folder.absolute().name for folder in folders], list(map(str, folders))):
        if len(set(names)) == len(names):
            return names
    raise InputError("A folder of maps is given twice; expected one for each method. Name each once.")


def _keep_apart(picture: Path, folders: Iterable[Path], inputs: Iterable[Path]) -> None:
    """The picture must not replace an input, even a linked one, or become one for the next run."""
    from cosodrt.io.ownership import check_spares_inputs

    if any(picture.parent.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise InputError(f"{picture} is among the maps or masks. Give --curves a path outside their folders.")
    check_spares_inputs([picture], inputs)
