"""The `cosodrt build-engine` command."""

from typing import Annotated

from typer import Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel

_TARGET = "The GPU to build for"


def build_engine(
    bundle: options.BundleFolder,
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
        str, Option(metavar="DEVICE", help="Build for this GPU: cuda or cuda:N.", rich_help_panel=_TARGET)
    ] = "cuda",
    as_json: options.Json = False,
) -> None:
    """Build a bundle's TensorRT engines.

    The engines are written into the bundle, and their paths are printed.
    """
    from cosodrt.bundle.folder import open_bundle
    from cosodrt.runtime.backends.tensorrt.loading import install_engines

    opened = open_bundle(bundle)
    with console.progress("Building", len(opened.manifest.networks)) as advance:
        paths = install_engines(opened, device, target, max_batch, workspace, advance)
    if as_json:
        console.print_json({"engines": {name: str(path) for name, path in paths.items()}})
    else:
        print(*(console.printable(str(path)) for path in paths.values()), sep="\n")
