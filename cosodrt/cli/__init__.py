"""The command line. It parses, calls and prints; commands import what they need when they run."""

import sys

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
    predict,
    serve,
    stream,
    train,
    verify,
)
from cosodrt.cli.parsing import CheckedCommands
from cosodrt.errors import CosodrtError

app = typer.Typer(
    cls=CheckedCommands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


for _command in (predict, fit, stream, export, build_engine, verify, calibrate, evaluate, bench, train, doctor, serve):
    app.add_typer(_command.app)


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
    console.show_messages()
    try:
        app()
    except (CosodrtError, OSError) as error:
        console.say(f"Error: {error}")
        sys.exit(1)
