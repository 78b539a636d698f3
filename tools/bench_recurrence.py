"""The recurrence's share of SAC-Net's time: the network beside a twin whose scans are one multiplication each.

python tools/bench_recurrence.py SAC-Net_iter_50000.caffemodel --batches 1 20
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

import cosodrt
from cosodrt import sample
from cosodrt.benchmark.timing import Workload, measure, read_photos
from cosodrt.cli.console import print_table
from cosodrt.export.exporter import export
from cosodrt.models.recipe import Recipe


def no_scan(x: torch.Tensor, attenuation: torch.Tensor, *_: object) -> torch.Tensor:
    return x * attenuation


def milliseconds(recipe: Recipe, batches: list[int], seconds: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        pipeline = cosodrt.load(export(recipe, Path(folder, "bundle")).folder, crf=False, max_batch=max(batches))
        workloads = [Workload(read_photos(sample.IMAGES, batch), batch, pipeline.size) for batch in batches]
        return [timing.stages_ms["saliency"] for timing in measure(pipeline, workloads, "host", seconds, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 20])
    parser.add_argument("--seconds", type=float, default=3)
    options, times = parser.parse_args(), []
    for change in (nullcontext(), patch("cosodrt.models.sacnet.recurrence._scan", no_scan)):
        with change:
            times.append(milliseconds(Recipe.choose("sacnet", options.weights), options.batches, options.seconds))
    rows = (
        [str(batch), f"{whole:.2f}", f"{rest:.2f}", f"{1 - rest / whole:.0%}"]
        for batch, whole, rest in zip(options.batches, *times, strict=True)
    )
    print_table(["batch", "SAC-Net, ms", "without scans, ms", "their share"], rows)


if __name__ == "__main__":
    main()
