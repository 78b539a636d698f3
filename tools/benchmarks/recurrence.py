"""Measures the share of SAC-Net's time that its recurrence takes.

The network is compared with a copy in which each scan is replaced by one multiplication.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

import cosodrt
from cosodrt import sample
from cosodrt.benchmark.timing import Workload, measure, read_photos
from cosodrt.cli.console import print_table
from cosodrt.export.exporter import export
from cosodrt.models.recipe import Recipe


def _multiply_once(x: torch.Tensor, attenuation: torch.Tensor, *_: object) -> torch.Tensor:
    return x * attenuation


def _milliseconds(recipe: Recipe, batches: list[int], seconds: float) -> list[float]:
    """Export the recipe, and return the time that its network takes for each batch size."""
    with tempfile.TemporaryDirectory() as folder:
        pipeline = cosodrt.load(export(recipe, Path(folder, "bundle")).folder, crf=False, max_batch=max(batches))
        workloads = [Workload(read_photos(sample.IMAGES, batch), batch, pipeline.size) for batch in batches]
        return [timing.stages_ms["saliency"] for timing in measure(pipeline, workloads, "host", seconds, 0)]


def run(weights: Path, size: str | None, batches: list[int], seconds: float) -> None:
    """Print both networks' time for each batch size. Each case is repeated for this many seconds."""
    recipe = Recipe.choose("sacnet", weights, size=size)
    with_scans = _milliseconds(recipe, batches, seconds)
    with patch("cosodrt.models.sacnet.recurrence._scan", _multiply_once):
        without_scans = _milliseconds(recipe, batches, seconds)
    rows = (
        [str(batch), f"{whole:.2f}", f"{rest:.2f}", f"{1 - rest / whole:.0%}"]
        for batch, whole, rest in zip(batches, with_scans, without_scans, strict=True)
    )
    print_table(["batch", "SAC-Net, ms", "without scans, ms", "their share"], rows)
