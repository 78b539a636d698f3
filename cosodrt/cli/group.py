"""The `cosodrt group` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel


@options.with_loading
def group(
    loading: options.Loading,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="A mixed folder, several folders, or image files.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="DIR", help="The folder for the links.", rich_help_panel=Panel.OUTPUT)
    ],
    skip_unreadable: options.SkipUnreadable = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Sort a mixed folder by the class of its objects.

    Each group becomes a folder of links, as DIR/group-01 and onwards, and `cosodrt predict DIR` takes them all. Images
    that fit no group are linked in DIR/strays. No photograph is moved or changed.
    """
    from cosodrt import sorting
    from cosodrt.batch.groups import find_groups
    from cosodrt.io.ownership import Claim
    from cosodrt.runtime.predictions import Observer
    from cosodrt.sorting.clustering import require_scipy
    from cosodrt.sorting.links import SortedFolder

    files = [file for found in find_groups(paths, out, skip_unreadable=skip_unreadable) for file in found.images]
    folder = SortedFolder(out, files, Claim.of(paths, overwrite=overwrite))
    folder.check()
    require_scipy()
    pipeline = loading.load()
    with console.progress("Sorting", len(files)) as advance:
        skip = (lambda error: console.say(f"Skipped: {error}")) if skip_unreadable else None
        result = sorting.group(pipeline, files, observer=Observer(console.say, advance, skip))
    groups, strays = [[files[i] for i in members] for members in result.groups], [files[i] for i in result.strays]
    folder.write(groups, strays)
    console.say(
        f"Linked {len(groups)} group{'s' * (len(groups) != 1)} and {len(strays)} stray{'s' * (len(strays) != 1)} "
        f"in {out}."
    )
    if as_json:
        console.print_json(
            {"groups": [list(map(str, members)) for members in groups], "strays": list(map(str, strays))}
        )
