"""The `cosodrt train` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel

_SCHEDULE = "Schedule"
_CACHE = "Cached features"


def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="coeg-dino, coegnet-slim, egnet or sacnet.")],
    images: Annotated[Path, Argument(metavar="IMAGES", help="A folder of images, which may have subfolders.")],
    masks: Annotated[Path, Argument(metavar="MASKS", help="A folder with a mask of the same name for each image.")],
    output: Annotated[
        Path,
        Option(
            "-o", "--output", metavar="WEIGHTS", help="The safetensors file to write.", rich_help_panel=Panel.OUTPUT
        ),
    ],
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="Fine-tune these weights.", rich_help_panel=Panel.MODEL)
    ] = None,
    boxes: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Train the classifier of coeg-dino on these boxes, in COCO's JSON format.",
            rich_help_panel=Panel.INPUT,
        ),
    ] = None,
    arch: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The backbone: resnet50, or vgg16 for egnet, or resnet101 for sacnet.",
            rich_help_panel=Panel.MODEL,
        ),
    ] = None,
    backbone: options.Backbone = None,
    custom_backbone: options.CustomBackbone = False,
    bit_depth: options.BitDepth = None,
    size: Annotated[
        str | None,
        Option(
            metavar="SIDE|HxW",
            help="The size to which the images are resized. Default: the model's.",
            rich_help_panel=Panel.MODEL,
        ),
    ] = None,
    token_stride: Annotated[
        int | None,
        Option(
            metavar="PIXELS",
            help="For coeg-dino, the side of the square that one token covers. Default: that of --weights, or 17.",
            rich_help_panel=Panel.MODEL,
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        Option(
            metavar="N", help="The number of passes over the images. Default: the model's.", rich_help_panel=_SCHEDULE
        ),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The images that go through the network at once. Default: the model's.",
            rich_help_panel=_SCHEDULE,
        ),
    ] = None,
    accumulate: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The batches in one step of the optimiser. Default: the model's.",
            rich_help_panel=_SCHEDULE,
        ),
    ] = None,
    rate: Annotated[
        float | None,
        Option(metavar="NUMBER", help="The highest learning rate. Default: the model's.", rich_help_panel=_SCHEDULE),
    ] = None,
    validation: Annotated[
        float,
        Option(
            metavar="SHARE", help="The share of the images that are held out and scored.", rich_help_panel=Panel.INPUT
        ),
    ] = 0.05,
    views: Annotated[
        int | None,
        Option(
            metavar="N",
            help="For a head, cache this many views of each image. Default: 2 on a CPU, else 0.",
            rich_help_panel=_CACHE,
        ),
    ] = None,
    cache: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Keep the downscaled images and features here for later runs.", rich_help_panel=_CACHE
        ),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of every random draw.", rich_help_panel=_SCHEDULE)] = 0,
    device: Annotated[
        str, Option(metavar="WHERE", help="Where to train: auto, cpu, cuda or cuda:N.", rich_help_panel=Panel.HARDWARE)
    ] = "auto",
    precision: Annotated[
        str,
        Option(
            metavar="NAME",
            help="The arithmetic: auto, bf16, fp16 or fp32. The weights stay in FP32.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = "auto",
    threads: options.Threads = None,
    overwrite: Annotated[
        bool,
        Option(
            "--overwrite",
            help="Replace WEIGHTS, or an unfinished run with other options.",
            rich_help_panel=Panel.OUTPUT,
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Train a model on images and masks.

    To resume a run that was stopped, repeat its command.
    """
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
        token_stride=token_stride,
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
    if as_json:
        console.print_json({"model": model, "weights": str(output), "epochs": history})
    else:
        rows = ([str(epoch), *(f"{x:.4f}" for x in each.values())] for epoch, each in enumerate(history, 1))
        console.print_table(["epoch", *history[0]], rows)
