"""The `cosodrt fit` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError, first_few

_WHICH = "Which object"


def _masks_of(photographs: Sequence[Path], given: Path) -> list[Path | None]:
    """Return each photograph's mask, if it has one.

    A folder's masks go by their stems. A file belongs to the photograph of its stem, or else to the first one.
    """
    from cosodrt import images, masks

    if not given.exists():
        raise InputError(f"The mask {given} does not exist. Give a mask's file, or a folder of masks.")
    candidates = images.list_images(given) if given.is_dir() else [given]
    found = masks.match_by_name(photographs, candidates)
    matches = masks.require_unique_matches({file: own for file, own in found.items() if own}, "mask", given)
    if given.is_dir() and not matches:
        raise InputError(
            f"{given} has no mask with the name of a photograph, such as {photographs[0].stem}.png. Rename the masks."
        )
    if matches and (unused := sorted(set(candidates) - set(matches.values()))):
        console.say(f"These masks have no photograph, and are not used: {first_few([path.name for path in unused])}.")
    return [matches.get(file) for file in photographs] if matches else [given]


@options.with_loading
def fit(
    loading: options.Loading,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="The group's image files, or a folder of them.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="STATE", help="The small JSON file to write.", rich_help_panel=Panel.OUTPUT)
    ],
    mask: Annotated[
        Path | None,
        Option(
            metavar="FILE|DIR",
            help="The object's mask, or a folder of masks that are named after their photographs.",
            rich_help_panel=_WHICH,
        ),
    ] = None,
    box: Annotated[
        str | None,
        Option(metavar="L,T,R,B", help="The object's box in the first photograph, in pixels.", rich_help_panel=_WHICH),
    ] = None,
    point: Annotated[
        str | None,
        Option(metavar="X,Y", help="A pixel on the object in the first photograph.", rich_help_panel=_WHICH),
    ] = None,
    avoid: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE|DIR",
            help="Photographs of what must not be marked. It may be repeated.",
            rich_help_panel=_WHICH,
        ),
    ] = None,
    skip_unreadable: options.SkipUnreadable = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Save an object as a state: the one that you point out, or the group's common one.

    `cosodrt stream` and `cosodrt predict --state` then mark that object in other images.
    """
    from cosodrt import images
    from cosodrt.batch.groups import find_groups
    from cosodrt.io import ownership
    from cosodrt.runtime.fitting import Hints
    from cosodrt.runtime.pipeline import Observer
    from cosodrt.runtime.state import GroupState

    group, *others = find_groups(paths, skip_unreadable=skip_unreadable)
    if others:
        raise InputError(
            f"There are {len(others) + 1} groups, and a state holds one object. Give one folder, or files."
        )
    if images.is_image(out):
        raise InputError(f"The output {out} names an image; expected a name for the state, such as cup.json.")
    unwanted = [file for path in avoid or () for one in find_groups([path]) for file in one.images]
    masks = None if mask is None else _masks_of(group.images, mask)
    pointed_at = Hints(masks, box, point).pointed_at()  # This refuses malformed hints before the model is loaded.
    ownership.check_spares_inputs([out], [*group.images, *unwanted, *filter(None, [loading.weights, *(masks or ())])])
    ownership.check_model_file(out, "a group state", GroupState.load, overwrite)
    pipeline = loading.load()
    with console.progress("Fitting", len(group.images)) as advance:
        skip = (lambda error: console.say(f"Skipped: {error}")) if skip_unreadable else None
        observer = Observer(console.say, advance, skip)
        state = pipeline.fit(group.images, observer=observer, masks=masks, box=box, point=point, avoid=unwanted)
    if state.images == 1 and not pointed_at:
        console.say(
            "With one image, all that is salient in it counts as the object. A few more will single it out, and so "
            "will --mask, --box or --point."
        )
    state.save(out)
    console.say(f"Wrote the state of {state.images} image{'s' * (state.images > 1)} to {out}.")
    if as_json:
        facts = {"state": str(out), "images": state.images, "ambiguous": state.ambiguous}
        console.print_json(pipeline.summary() | facts)
