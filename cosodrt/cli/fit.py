"""The `cosodrt fit` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError


@options.with_loading
def fit(
    loading: options.Loading,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="The group's image files, or a folder of them.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="STATE", help="The small JSON file to write.", rich_help_panel=Panel.OUTPUT)
    ],
    skip_unreadable: options.SkipUnreadable = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Save a group's common object as a state.

    `cosodrt stream` and `cosodrt predict --state` then mark that object in other images.
    """
    from cosodrt import images
    from cosodrt.batch.groups import find_groups
    from cosodrt.io import ownership
    from cosodrt.runtime.pipeline import Observer
    from cosodrt.runtime.state import GroupState

    group, *others = find_groups(paths, skip_unreadable=skip_unreadable)
    if others:
        raise InputError(
            f"There are {len(others) + 1} groups, and a state holds one object. Give one folder, or files."
        )
    if images.is_image(out):
        raise InputError(f"The output {out} names an image; expected a name for the state, such as cup.json.")
    ownership.check_spares_inputs([out], [*group.images, *filter(None, [loading.weights])])
    ownership.check_model_file(out, "a group state", GroupState.load, overwrite)
    pipeline = loading.load()
    with console.progress("Fitting", len(group.images)) as advance:
        skip = (lambda error: console.say(f"Skipped: {error}")) if skip_unreadable else None
        state = pipeline.fit(group.images, observer=Observer(console.say, advance, skip))
    if state.images == 1:
        console.say("With one image, all that is salient in it counts as the object. A few more will single it out.")
    state.save(out)
    console.say(f"Wrote the state of {state.images} image{'s' * (state.images > 1)} to {out}.")
    if as_json:
        facts = {"state": str(out), "images": state.images, "ambiguous": state.ambiguous}
        console.print_json(pipeline.summary() | facts)
