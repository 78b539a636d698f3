"""The `cosodrt export` command."""

import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError

if TYPE_CHECKING:
    from cosodrt.models.recipe import Recipe

_GRAPHS = "ONNX graphs"
_STANDALONE = "One standalone file"


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that a half-written bundle is removed before the process ends."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _export_standalone(
    recipe: "Recipe",
    out: Path,
    precision: Literal["fp16", "fp32"],
    scan: Literal["scan", "unrolled"],
    state_file: Path | None,
    overwrite: bool,
) -> dict[str, object]:
    """Write a standalone file, and return the facts about it. Whatever can be refused is refused before the export."""
    from cosodrt import loading
    from cosodrt.export import standalone
    from cosodrt.io import cache, ownership
    from cosodrt.runtime.state import GroupState

    state = GroupState.load(state_file) if state_file else None
    standalone.check_method(recipe.method(recipe.size or recipe.model.size), state)
    ownership.check_spares_inputs([out], filter(None, [recipe.weights, recipe.backbone, state_file]))
    standalone.check_output(out, overwrite)
    with tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as scratch:
        if scan == "scan":
            bundle = loading.cached_bundle(recipe, precision)
        else:  # The cache holds only the usual form of the recurrence.
            bundle = loading.make_bundle(recipe, Path(scratch, "bundle"), precision, scan)
        outputs = standalone.export(bundle, out, state, overwrite)
    name, size = bundle.manifest.model, bundle.manifest.size
    batch = "Each frame is marked on its own" if state or not recipe.model.grouping else "The batch is the group"
    without = ", without the CRF" if recipe.model.refinement.use_crf else ""
    console.say(f"Wrote {out}: {name} at {size[0]}x{size[1]} in {precision}{without}. {batch}.")
    return {"file": str(out), "model": name, "size": size, "precision": precision, "outputs": outputs}


def export(
    out: Annotated[
        Path,
        Option(
            "--out",
            "-o",
            metavar="BUNDLE",
            help="The folder to write or, with --standalone, the file.",
            rich_help_panel=Panel.OUTPUT,
        ),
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
    standalone: Annotated[
        bool,
        Option("--standalone", help="Write the whole pipeline as one ONNX file.", rich_help_panel=_STANDALONE),
    ] = False,
    state: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Build in the object of this state from `cosodrt fit`.", rich_help_panel=_STANDALONE
        ),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace a file that cosodrt did not write.", rich_help_panel=_STANDALONE)
    ] = False,
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Export a model to a bundle of ONNX graphs, or to one file.

    The graphs are checked against PyTorch before anything is written.
    """
    import msgspec

    from cosodrt.loading import make_bundle, require_pytorch
    from cosodrt.models.recipe import Recipe
    from cosodrt.system import extras

    if standalone and (ranking or crf):
        raise InputError("A standalone file can hold neither ranking nor the CRF. Leave --ranking and --crf out.")
    if not standalone and (state or overwrite):
        raise InputError("--state and --overwrite are for a standalone file. Add --standalone, or leave them out.")
    recipe = Recipe.choose(model, weights, backbone, size, custom_backbone).refined(ranking, crf)
    if standalone:
        require_pytorch("Writing a standalone file")
        with _unwinding_on_sigterm(), console.progress(f"Exporting {recipe.model.name}", None):
            facts = _export_standalone(recipe, out, precision, scan, state, overwrite)
        if as_json:
            console.print_json(facts)
        return
    with _unwinding_on_sigterm(), console.progress(f"Exporting {recipe.model.name}", None):
        manifest = make_bundle(recipe, out, precision, scan).manifest
    height, width = manifest.size
    checked = " Its graphs match PyTorch." if extras.installed("onnxruntime") else ""
    console.say(f"Wrote {out}: {manifest.model} at {height}x{width} in {precision}.{checked}")
    if as_json:
        console.print_json(msgspec.to_builtins(manifest))
