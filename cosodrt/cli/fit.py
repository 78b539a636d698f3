"""`cosodrt fit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cosodrt.cli import console, options
from cosodrt.errors import InputError

app = typer.Typer()


def _check_replaceable(out: Path) -> None:
    """Only an empty file or an earlier state may be replaced."""
    from cosodrt import images
    from cosodrt.runtime.state import GroupState

    refusal = InputError(f"{out} is not a group state, and the new one would take its place. Name a new .json file.")
    if images.is_image(out) or (out.exists() and not out.is_file()):
        raise refusal
    if out.exists() and out.stat().st_size:
        try:
            GroupState.load(out)
        except InputError:
            raise refusal from None


@app.command()
@options.with_loading
def fit(
    loading: options.Loading,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Image files, or a folder of them.")],
    out: Annotated[Path, Option("--out", "-o", metavar="STATE", help="The small JSON file to write.")],
    skip_unreadable: Annotated[bool, Option("--skip-unreadable", help="Leave out files that cannot be read.")] = False,
    as_json: options.Json = False,
) -> None:
    """Learn a group's common object, for `stream` and `predict --state`."""
    from cosodrt.jobs.groups import find_groups
    from cosodrt.runtime.pipeline import Observer

    group, *others = find_groups(paths)
    if others:
        raise InputError(
            f"There are {len(others) + 1} groups, and a state holds one object. Give one folder, or files."
        )
    _check_replaceable(out)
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
