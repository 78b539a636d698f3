"""Compares `cosodrt evaluate` with PySODMetrics, on the same files and cores.

The scores should agree within 0.001, and cosodrt should be at least twice as fast as PySODMetrics' plain loop.
"""

import statistics
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import py_sod_metrics as sod

from benchmarks.measuring import BenchmarkError, in_turns, seconds_of
from cosodrt.cli.console import print_table
from cosodrt.evaluation import folders
from cosodrt.system.resources import cores

Pairs = list[tuple[Path, Path]]
"""The map and the mask of each image in a group."""
_TOLERANCE = 0.001
_LEAST_SPEED_UP = 2


def reference_group(pairs: Pairs, with_ber: bool = False) -> dict[str, np.ndarray]:
    """Return one group's scores and curves by name, computed by the loop that a user of PySODMetrics would write."""
    with warnings.catch_warnings():
        # PySODMetrics deprecates its Fmeasure class, but that is its faster one.
        warnings.simplefilter("ignore")
        meters = [sod.Smeasure(), sod.Fmeasure(), sod.Emeasure(), sod.MAE()]
    if with_ber:
        meters.append(sod.FmeasureV2({"ber": sod.BERHandler(False, False, with_binary=True)}))
    for pair in pairs:
        saliency, mask = (np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)) for path in pair)
        if saliency.shape != mask.shape:
            raise BenchmarkError(f"{pair[0]} differs in size from its mask, which PySODMetrics cannot score.")
        for meter in meters:
            meter.step(saliency, mask)
    found = {key: value for meter in meters for key, value in meter.get_results().items()}
    scores = {"s": found["sm"], "mae": found["mae"]} | ({"ber": found["ber"]["binary"]} if with_ber else {})
    for name in "fe":
        scores |= {name: found[f"{name}m"]["curve"], f"adaptive_{name}": found[f"{name}m"]["adp"]}
    return scores


def reference_summary(groups: list[dict[str, np.ndarray]]) -> dict[str, float]:
    """Average the results of `reference_group` over the groups, and reduce each curve to its maximum and mean."""
    means = {key: np.mean([group[key] for group in groups], axis=0) for key in groups[0]}
    for name in "fe":
        curve = means.pop(name)
        means |= {f"max_{name}": curve.max(), f"mean_{name}": curve.mean()}
    return {key: float(value) for key, value in means.items()}


def run(maps: Path, gt: Path, repeats: int) -> None:
    """Print the seconds that each scorer takes for these maps and masks, and the largest difference in a score."""
    samples = folders.find_samples([maps], gt)
    groups = [[(s.maps[0], s.mask) for s in group] for _, group in groupby(samples, lambda s: s.group)]

    def with_cosodrt(workers: int) -> dict[str, float]:
        return folders.score_samples(folders.find_samples([maps], gt), workers)[0].overall().summary()

    def reference_in_processes() -> object:
        with ProcessPoolExecutor(cores()) as pool:
            return reference_summary(list(pool.map(reference_group, groups)))

    # This pass also warms the file cache. The timed runs of PySODMetrics leave BER out, which favours them.
    expected, scores = reference_summary([reference_group(group, True) for group in groups]), with_cosodrt(cores())
    difference = float(np.max([abs(scores[name] - expected[name]) for name in expected]))

    cases: list[tuple[str, int, Callable[[], object]]] = [
        ("PySODMetrics, plain loop", 1, lambda: reference_summary(list(map(reference_group, groups)))),
        ("PySODMetrics, groups in processes", cores(), reference_in_processes),
        *(("cosodrt", workers, partial(with_cosodrt, workers)) for workers in (1, cores())),
    ]
    seconds = list(map(statistics.median, in_turns([partial(seconds_of, work) for _, _, work in cases], repeats)))

    print(f"{len(samples)} images in {len(groups)} groups; median of {repeats} runs, with decoding")
    rows = (
        [name, str(workers), f"{taken:.2f}", f"{seconds[0] / taken:.1f}×"]
        for (name, workers, _), taken in zip(cases, seconds, strict=True)
    )
    print_table(["Scorer", "Workers", "Seconds", "Speed-up"], rows)
    print(f"Largest difference in any of the {len(expected)} scores: {difference:.1e}")
    if not (difference <= _TOLERANCE and seconds[0] >= _LEAST_SPEED_UP * seconds[-1]):
        raise BenchmarkError(f"The target is a difference within {_TOLERANCE}, and a speed-up of {_LEAST_SPEED_UP}×.")
