"""The `cosodrt calibrate` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.system import extras

_QUANTISATION = "Quantisation"


def calibrate(
    bundle: options.BundleFolder,
    paths: options.Images,
    out: Annotated[
        Path, Option("--out", "-o", metavar="BUNDLE2", help="The folder to write.", rich_help_panel=Panel.OUTPUT)
    ],
    precision: Annotated[
        Literal["int8", "fp8"], Option(help="FP8 needs an Ada or Hopper GPU, or newer.", rich_help_panel=_QUANTISATION)
    ] = "int8",
    tolerance: Annotated[
        float,
        Option(
            metavar="LOSS", help="The largest accepted change in the maps' S-measure.", rich_help_panel=_QUANTISATION
        ),
    ] = 0.005,
    max_images: Annotated[
        int,
        Option(
            min=4, metavar="N", help="If there are more images, use a sample of this many.", rich_help_panel=Panel.INPUT
        ),
    ] = 96,
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    bit_depth: options.BitDepth = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Quantise a bundle to INT8 or FP8, using unlabelled images. It runs on the CPU.

    The most sensitive layers stay in the original precision. --ranking and --crf apply only while the loss is measured,
    and the new bundle keeps the original's refinement.
    """
    for module in ("onnx_ir", "onnxruntime"):
        extras.require(module, "cpu", "Calibrating")
    from cosodrt.batch.groups import find_groups
    from cosodrt.bundle.folder import open_bundle
    from cosodrt.calibration import calibrator, sampling

    source = open_bundle(bundle)
    settings = calibrator.Settings(precision, tolerance, max_images, ranking, crf, bit_depth)
    with console.progress(f"Calibrating {source.manifest.model}", None):
        report = calibrator.calibrate(source, find_groups(paths, out), out, settings)
    networks, split, loss = report.manifest.networks, report.split, report.loss
    validation_images = sampling.count_images(split.validation)
    console.say(
        f"Wrote {out}: {report.manifest.model} with {report.quantised_work:.0%} of its quantisable work in "
        f"{precision}. On {validation_images} {'held-out' if split.held_out else 'calibration'} images, the S-measure "
        f"against the original's maps changes by {loss.s:.4f}, and the maps differ by {loss.mae:.4f} on average."
    )
    if as_json:
        console.print_json(
            {
                "bundle": str(out),
                "precision": precision,
                "range_images": sampling.count_images(split.calibration),
                "check_images": validation_images,
                "held_out": split.held_out,
                "loss": loss._asdict(),
                "tolerance": tolerance,
                "quantised_work": report.quantised_work,
                "networks": {
                    name: {"quantised": report.quantised_layers[name], "sensitive": network.sensitive}
                    for name, network in networks.items()
                },
            }
        )
    else:
        console.print_table(
            ("network", f"{precision} layers", f"kept in {source.manifest.precision}"),
            ((name, str(report.quantised_layers[name]), str(len(networks[name].sensitive))) for name in networks),
        )
