"""`cosodrt train`."""

from pathlib import Path
from typing import Annotated

import typer

from cosodrt.cli import console, options

app = typer.Typer()


@app.command()
def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="coeg-dino, coegnet-slim, egnet or sacnet.")],
    images: Annotated[Path, typer.Argument(metavar="IMAGES", help="A folder of images, or of such folders.")],
    masks: Annotated[Path, typer.Argument(metavar="MASKS", help="A mask of the same name for each image.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="WEIGHTS", help="The file to write.")],
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="Fine-tune these weights.")] = None,
    boxes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="coeg-dino: learn kinds of things from boxes in COCO's JSON.")
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="NAME", help="resnet50; or vgg16 for egnet, resnet101 for sacnet.")
    ] = None,
    backbone: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A local copy of the backbone's hub repository.")
    ] = None,
    custom_backbone: options.CustomBackbone = False,
    bit_depth: options.BitDepth = None,
    size: Annotated[str | None, typer.Option(metavar="SIDE|HxW", help="The size to train at.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Passes over the images.")] = None,
    batch: Annotated[int | None, typer.Option(help="Images that go through the network at once.")] = None,
    accumulate: Annotated[int | None, typer.Option(help="Batches for each update.")] = None,
    rate: Annotated[float | None, typer.Option(help="The highest learning rate.")] = None,
    validation: Annotated[float, typer.Option(metavar="SHARE", help="Held out and scored.")] = 0.05,
    views: Annotated[
        int | None,
        typer.Option(help="Heads: keep the features of this many views of each image. 2 on a CPU, else 0."),
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Leave downscaled images and features here for later runs.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Fixes every random draw.")] = 0,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="Where to train.")] = "auto",
    precision: Annotated[
        str, typer.Option(metavar="auto|bf16|fp16|fp32", help="Of the arithmetic; weights stay FP32.")
    ] = "auto",
    threads: options.Threads = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace WEIGHTS, or another run.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Train a model on images and masks. Repeat the command to resume a run that was stopped."""
    from cosodrt.bundle.manifest import parse_size
    from cosodrt.system import extras
    from cosodrt.training.settings import Settings

    settings = Settings(
        model=model,
        weights=weights,
        backbone=backbone,
        custom_backbone=custom_backbone,
        bit_depth=bit_depth,
        boxes=boxes,
        architecture=arch,
        size=None if size is None else parse_size(size),
        epochs=epochs,
        batch=batch,
        accumulate=accumulate,
        rate=rate,
        views=views,
        validation=validation,
        seed=seed,
    )
    history = extras.require("cosodrt.training.session", "export", "Training").train(
        settings,
        images,
        masks,
        output,
        device=device,
        precision=precision,
        cache=cache,
        overwrite=overwrite,
        progress=console.progress,
    )
    console.say(f"Wrote {output}. Give it to `cosodrt export {model}` or `cosodrt predict` as --weights.")
    if json:
        console.print_json({"model": model, "weights": str(output), "epochs": history})
    else:
        rows = ([str(epoch), *(f"{x:.4f}" for x in each.values())] for epoch, each in enumerate(history, 1))
        console.print_table(["epoch", *history[0]], rows)
