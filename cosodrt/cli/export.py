"""`cosodrt export`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from cosodrt.cli import console, options

app = typer.Typer()


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, which would leave the half-written bundle until the next export."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@app.command()
def export(
    out: Annotated[Path, Option("--out", "-o", metavar="BUNDLE", help="The folder to write.")],
    model: Annotated[str | None, Argument(help=f"{options.MODELS}.")] = None,
    weights: options.Weights = None,
    backbone: options.Backbone = None,
    custom_backbone: options.CustomBackbone = False,
    size: options.Size = None,
    precision: Literal["fp16", "fp32"] = "fp16",
    scan: Annotated[Literal["scan", "unrolled"], Option(help="The form of SAC-Net's recurrence.")] = "scan",
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Export a model from PyTorch to a bundle of ONNX graphs, checked against PyTorch."""
    import msgspec

    from cosodrt.loading import require_pytorch
    from cosodrt.models.recipe import Recipe

    recipe = Recipe.choose(model, weights, backbone, size, custom_backbone).refined(ranking, crf)
    require_pytorch("Exporting")
    from cosodrt.export import exporter

    with _unwinding_on_sigterm(), console.progress(f"Exporting {recipe.model.name}", None):
        manifest = exporter.export(recipe, out, precision, scan).manifest
    height, width = manifest.size
    console.say(f"Wrote {out}: {manifest.model} at {height}x{width} in {precision}. Its graphs match PyTorch.")
    if as_json:
        console.print_json(msgspec.to_builtins(manifest))
