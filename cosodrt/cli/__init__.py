"""The command line. A command parses its options, calls the library and prints the result.

Each command imports what it needs only when it runs, so that `--help` is fast and needs no optional library.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import typer

from cosodrt import __version__
from cosodrt.cli import (
    bench,
    build_engine,
    calibrate,
    console,
    doctor,
    evaluate,
    export,
    fit,
    group,
    predict,
    serve,
    stream,
    train,
    verify,
)
from cosodrt.cli.help_pages import Command, CommandList
from cosodrt.cli.parsing import CheckedCommands
from cosodrt.errors import CosodrtError


class _Entry(NamedTuple):
    """A command's function, and the arguments of the example that its help shows."""

    function: Callable[..., None]
    example: str


_COMMANDS = {
    "Find common objects": [
        _Entry(predict.predict, "predict photos/ -o maps/ --overlays"),
        _Entry(group.group, "group photos/ -o sorted/"),
        _Entry(fit.fit, "fit photos/ -o cup.json"),
        _Entry(stream.stream, "stream clip.mp4 --state cup.json --overlay marked.mp4"),
    ],
    "Deploy a model": [
        _Entry(export.export, "export coeg-dino -o bundle/"),
        _Entry(calibrate.calibrate, "calibrate bundle/ photos/ -o bundle-int8/"),
        _Entry(build_engine.build_engine, "build-engine bundle/ --max-batch 8"),
        _Entry(serve.serve, "serve bundle/ --port 8000"),
    ],
    "Check and measure": [
        _Entry(verify.verify, "verify bundle/ photos/ --gt masks/ --report parity.html"),
        _Entry(evaluate.evaluate, "evaluate maps/ masks/ --per-group"),
        _Entry(bench.bench, "bench bundle/ --groups 2,20 --frames 480x640"),
        _Entry(doctor.doctor, "doctor"),
    ],
    "Make your own weights": [
        _Entry(train.train, "train coeg-dino photos/ masks/ -o mine.safetensors"),
    ],
}
"""The commands under their headings in `cosodrt --help`."""


class _Root(CheckedCommands, CommandList):
    """The `cosodrt` command itself."""


app = typer.Typer(
    cls=_Root,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="cosodrt predict photos/ -o maps/",
)
for _panel, _entries in _COMMANDS.items():
    for _function, _example in _entries:
        app.command(cls=Command, rich_help_panel=_panel, epilog=f"cosodrt {_example}")(_function)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Find the object that a group of photographs has in common, and deploy the model that does it."""


def main() -> None:
    """Run the command in `sys.argv`. An error that the user can correct is printed without a traceback."""
    console.show_messages()
    try:
        app()
    except (CosodrtError, OSError) as error:
        console.say(f"Error: {error}")
        sys.exit(1)
