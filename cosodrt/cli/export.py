"""The `cosodrt export` command."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel

_GRAPHS = "ONNX graphs"


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that a half-written bundle is removed before the process ends."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def export(
    out: Annotated[
        Path, Option("--out", "-o", metavar="BUNDLE", help="The folder to write.", rich_help_panel=Panel.OUTPUT)
    ],
    model: Annotated[str | None, Argument(metavar="[MODEL]", help=f"{options.MODELS}.")] = None,
    weights: options.Weights = None,
    backbone: options.Backbone = None,
    custom_backbone: options.CustomBackbone = False,
    size: options.Size = None,
    precision: Annotated[
        Literal["fp16", "fp32"], Option(help="The precision of the graphs.", rich_help_panel=_GRAPHS)
    ] = "fp16",
    scan: Annotated[
        Literal["scan", "unrolled"],
        Option(help="Whether SAC-Net's recurrence is an ONNX Scan, or is unrolled.", rich_help_panel=_GRAPHS),
    ] = "scan",
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Export a model to a bundle of ONNX graphs.

    The graphs are checked against PyTorch before the bundle is written.
    """
    import msgspec

    from cosodrt.loading import make_bundle
    from cosodrt.models.recipe import Recipe
    from cosodrt.system import extras

    recipe = Recipe.choose(model, weights, backbone, size, custom_backbone).refined(ranking, crf)
    with _unwinding_on_sigterm(), console.progress(f"Exporting {recipe.model.name}", None):
        manifest = make_bundle(recipe, out, precision, scan).manifest
    height, width = manifest.size
    checked = " Its graphs match PyTorch." if extras.installed("onnxruntime") else ""
    console.say(f"Wrote {out}: {manifest.model} at {height}x{width} in {precision}.{checked}")
    if as_json:
        console.print_json(msgspec.to_builtins(manifest))
