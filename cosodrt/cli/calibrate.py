"""`cosodrt calibrate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from cosodrt.cli import console, options
from cosodrt.system import extras

app = typer.Typer()


@app.command()
def calibrate(
    bundle: options.BundleFolder,
    paths: options.Images,
    out: Annotated[Path, Option("--out", "-o", metavar="BUNDLE2", help="The folder to write.")],
    precision: Annotated[Literal["int8", "fp8"], Option(help="FP8 needs an Ada or Hopper GPU, or newer.")] = "int8",
    tolerance: Annotated[float, Option(help="The most that S may change against the original's maps.")] = 0.005,
    max_images: Annotated[int, Option(min=4, help="Use a sample of this many, if there are more.")] = 96,
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    bit_depth: options.BitDepth = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Quantise a bundle on unlabelled images, keeping sensitive layers as they are. Runs on the CPU.

    The ranking and CRF switches apply while the loss is measured; the new bundle keeps the original's.
    """
    for module in ("onnx", "onnxruntime.quantization"):
        extras.require(module, "cpu", "Calibrating")
    from cosodrt.batch.groups import find_groups
    from cosodrt.bundle.folder import open_bundle
    from cosodrt.calibration import calibrator, sampling

    source = open_bundle(bundle)
    settings = calibrator.Settings(precision, tolerance, max_images, ranking, crf, bit_depth)
    with console.progress(f"Calibrating {source.manifest.model}", None):
        report = calibrator.calibrate(source, find_groups(paths, out), out, settings)
    networks, split, loss = report.manifest.networks, report.split, report.loss
    console.say(
        f"Wrote {out}: {report.manifest.model} in {precision}, for {report.work:.0%} of the work that could be. "
        f"On {sampling.count(split.checks)} {'held-out' if split.held_out else 'calibration'} images, S against the "
        f"original's maps changes by {loss.s:.4f}, and the maps by {loss.mae:.4f}."
    )
    if as_json:
        console.print_json(
            {
                "bundle": str(out),
                "precision": precision,
                "range_images": sampling.count(split.ranges),
                "check_images": sampling.count(split.checks),
                "held_out": split.held_out,
                "loss": loss._asdict(),
                "tolerance": tolerance,
                "quantised_work": report.work,
                "networks": {
                    name: {"quantised": report.layers[name], "sensitive": network.sensitive}
                    for name, network in networks.items()
                },
            }
        )
    else:
        console.print_table(
            ("network", f"{precision} layers", f"kept in {source.manifest.precision}"),
            ((name, str(report.layers[name]), str(len(networks[name].sensitive))) for name in networks),
        )
