"""Time `cosodrt evaluate` beside PySODMetrics on the same files and cores, and compare their scores.

    python tools/bench_evaluate.py MAPS GT

Fails if a score differs by more than 0.001, or if cosodrt is less than twice as fast as the plain loop.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
import py_sod_metrics as sod

from cosodrt.cli.console import print_table
from cosodrt.evaluation import folders
from cosodrt.runtime.devices import cpu

Pairs = list[tuple[Path, Path]]


def reference_group(pairs: Pairs, with_ber: bool = False) -> dict[str, np.ndarray]:
    """The loop that PySODMetrics' users write, over one group's maps and masks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it deprecates the Fmeasure class, which is its faster one
        meters = [sod.Smeasure(), sod.Fmeasure(), sod.Emeasure(), sod.MAE()]
    if with_ber:
        meters.append(sod.FmeasureV2({"ber": sod.BERHandler(False, False, with_binary=True)}))
    for pair in pairs:
        saliency, mask = (np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)) for path in pair)
        if saliency.shape != mask.shape:
            sys.exit(f"{pair[0]} differs in size from its mask, which PySODMetrics cannot score.")
        for meter in meters:
            meter.step(saliency, mask)
    found = {key: value for meter in meters for key, value in meter.get_results().items()}
    scores = {"s": found["sm"], "mae": found["mae"]} | ({"ber": found["ber"]["binary"]} if with_ber else {})
    for name in "fe":
        scores |= {name: found[f"{name}m"]["curve"], f"adaptive_{name}": found[f"{name}m"]["adp"]}
    return scores


def reference_summary(groups: list[dict[str, np.ndarray]]) -> dict[str, float]:
    means = {key: np.mean([group[key] for group in groups], axis=0) for key in groups[0]}
    for name in "fe":
        curve = means.pop(name)
        means |= {f"max_{name}": curve.max(), f"mean_{name}": curve.mean()}
    return {key: float(value) for key, value in means.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("maps", type=Path)
    parser.add_argument("gt", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    samples = folders.find_samples([options.maps], options.gt)
    groups = [[(s.maps[0], s.mask) for s in group] for _, group in groupby(samples, lambda s: s.group)]
    cores = cpu.cores()

    def ours(workers: int) -> dict[str, float]:
        found = folders.find_samples([options.maps], options.gt)
        return folders.score_samples(found, workers)[0].overall().summary()

    def reference_in_processes() -> object:
        with ProcessPoolExecutor(cores) as pool:
            return reference_summary(list(pool.map(reference_group, groups)))

    # This pass also warms the file cache. BER is left out of the timed baselines, in their favour.
    expected, scores = reference_summary([reference_group(group, True) for group in groups]), ours(cores)
    gap = float(np.max([abs(scores[name] - expected[name]) for name in scores]))

    runs: list[tuple[str, int, Callable[[], object]]] = [
        ("PySODMetrics, plain loop", 1, lambda: reference_summary(list(map(reference_group, groups)))),
        ("PySODMetrics, groups in processes", cores, reference_in_processes),
        ("cosodrt", 1, lambda: ours(1)),
        ("cosodrt", cores, lambda: ours(cores)),
    ]
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(options.repeats):
        for (_, _, run), taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    seconds = list(map(statistics.median, times))

    print(f"{len(samples)} images in {len(groups)} groups; median of {options.repeats} runs, with decoding")
    print_table(
        ["Scorer", "Workers", "Seconds", "Speed-up"],
        [
            [name, str(workers), f"{taken:.2f}", f"{seconds[0] / taken:.1f}×"]
            for (name, workers, _), taken in zip(runs, seconds, strict=True)
        ],
    )
    print(f"Largest difference in any of the {len(scores)} scores: {gap:.1e}")
    sys.exit(0 if gap <= 0.001 and seconds[0] >= 2 * seconds[-1] else 1)


if __name__ == "__main__":
    main()
