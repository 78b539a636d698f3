"""`cosodrt build-engine`."""

from typing import Annotated

import typer
from typer import Option

from cosodrt.cli import console, options

app = typer.Typer()


@app.command()
def build_engine(
    bundle: options.BundleFolder,
    max_batch: options.MaxBatch = None,
    workspace: Annotated[
        int | None,
        Option(min=1, max=2**20, metavar="MIB", help="The most scratch memory. Default: 2 KiB a pixel of the batch."),
    ] = None,
    target: Annotated[
        str | None,
        Option(metavar="smNN", help="With TensorRT-RTX: build for this kind of GPU, with none here."),
    ] = None,
    device: Annotated[str, Option(help="cuda or cuda:N.")] = "cuda",
    as_json: options.Json = False,
) -> None:
    """Build TensorRT engines into a bundle."""
    from cosodrt.bundle.folder import open_bundle
    from cosodrt.runtime.backends.tensorrt.loading import install_engines

    opened = open_bundle(bundle)
    with console.progress("Building", len(opened.manifest.networks)) as advance:
        paths = install_engines(opened, device, target, max_batch, workspace, advance)
    if as_json:
        console.print_json({"engines": {name: str(path) for name, path in paths.items()}})
    else:
        print(*(console.printable(str(path)) for path in paths.values()), sep="\n")
