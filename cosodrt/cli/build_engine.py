"""The `cosodrt build-engine` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError

_TARGET = "The GPU to build for"


def build_engine(
    bundle: Annotated[
        Path | None,
        Argument(
            metavar="[BUNDLE|FILE]", help="A folder that `cosodrt export` wrote, or a group model as one ONNX file."
        ),
    ] = None,
    model: Annotated[
        Path | None, Option(metavar="BUNDLE|FILE", help="The same, given as an option.", rich_help_panel=Panel.MODEL)
    ] = None,
    map_output: options.MapOutput = None,
    size: options.Size = None,
    precision: Annotated[
        str | None,
        Option(metavar="fp16|fp32", help="An ONNX file's precision. Default: its own.", rich_help_panel=Panel.MODEL),
    ] = None,
    max_batch: options.MaxBatch = None,
    workspace: Annotated[
        int | None,
        Option(
            min=1,
            max=2**20,
            metavar="MIB",
            help="The most scratch memory for an engine. Default: 2 KiB for each pixel of a batch.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = None,
    target: Annotated[
        str | None,
        Option(
            metavar="smNN",
            help="With TensorRT-RTX, build for this architecture, such as sm86, without a GPU.",
            rich_help_panel=_TARGET,
        ),
    ] = None,
    device: Annotated[
        str, Option(metavar="WHERE", help="Build for this GPU: cuda or cuda:N.", rich_help_panel=_TARGET)
    ] = "cuda",
    as_json: options.Json = False,
) -> None:
    """Build a bundle's TensorRT engines.

    The engines are written into the bundle, and their paths are printed. The bundle of an ONNX file is in the cache.
    """
    from cosodrt.loading import open_model
    from cosodrt.models.registry import MODELS
    from cosodrt.runtime.backends.tensorrt.loading import install_engines

    if (path := bundle or model) is None or (bundle and model):
        raise InputError("Expected one bundle or ONNX file. Give it either as the argument or with --model.")
    if str(path) in MODELS and not path.exists():
        raise InputError(f"'{path}' is a model's name; expected a bundle. First run: cosodrt export {path} -o BUNDLE")
    opened = open_model(path, size, precision, map_output)
    with console.progress("Building", len(opened.manifest.networks)) as advance:
        paths = install_engines(opened, device, target, max_batch, workspace, advance)
    if as_json:
        console.print_json({"engines": {name: str(path) for name, path in paths.items()}})
    else:
        print(*(console.printable(str(path)) for path in paths.values()), sep="\n")
