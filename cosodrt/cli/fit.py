"""`cosodrt fit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cosodrt.cli import console, options
from cosodrt.cli.parsing import Overwrite
from cosodrt.errors import InputError

app = typer.Typer()


@app.command()
@options.with_loading
def fit(
    loading: options.Loading,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Image files, or a folder of them.")],
    out: Annotated[Path, Option("--out", "-o", metavar="STATE", help="The small JSON file to write.")],
    skip_unreadable: Annotated[bool, Option("--skip-unreadable", help="Leave out files that cannot be read.")] = False,
    overwrite: Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Learn a group's common object, for `stream` and `predict --state`."""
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
