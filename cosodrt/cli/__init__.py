"""The command line. A command parses its options, calls the library and prints the result.

Each command imports what it needs only when it runs, so that `--help` is fast and needs no optional library.
"""

import sys
from collections.abc import Callable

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
from cosodrt.cli.help_pages import Command, CommandList
from cosodrt.cli.parsing import CheckedCommands
from cosodrt.errors import CosodrtError

_COMMANDS: dict[str, dict[Callable[..., None], str]] = {
    "Find common objects": {
        predict.predict: "predict photos/ -o maps/ --overlays",
        fit.fit: "fit photos/ -o cup.json",
        stream.stream: "stream clip.mp4 --state cup.json --overlay marked.mp4",
    },
    "Deploy a model": {
        export.export: "export coeg-dino -o bundle/",
        calibrate.calibrate: "calibrate bundle/ photos/ -o bundle-int8/",
        build_engine.build_engine: "build-engine bundle/ --max-batch 8",
        serve.serve: "serve bundle/ --port 8000",
    },
    "Check and measure": {
        verify.verify: "verify bundle/ photos/ --gt masks/ --report parity.html",
        evaluate.evaluate: "evaluate maps/ masks/ --per-group",
        bench.bench: "bench bundle/ --groups 2,20 --frames 480x640",
        doctor.doctor: "doctor",
    },
    "Make your own weights": {
        train.train: "train coeg-dino photos/ masks/ -o mine.safetensors",
    },
}
"""The commands under their headings in `cosodrt --help`, each with the example that its own help shows."""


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
for _panel, _examples in _COMMANDS.items():
    for _function, _example in _examples.items():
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
