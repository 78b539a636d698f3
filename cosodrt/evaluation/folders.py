"""Scoring folders of maps against a folder of masks. Nothing here writes a file."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cosodrt import images, masks
from cosodrt.errors import InputError
from cosodrt.evaluation.metrics import Scores, Tally, score
from cosodrt.runtime.resources import cores

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    group: str
    mask: Path
    maps: list[Path]
    """One for each method."""


def find_samples(methods: Sequence[Path], truth: Path) -> list[Sample]:
    """Every mask under `truth`, with its map in each method's folder. A mask without one is an error."""
    for folder in (*methods, truth):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder; expected one of images, or of groups of images.")
    groups = _mask_groups(truth)
    partners = [_find_maps(method, groups, truth) for method in methods]
    return [
        Sample(folder.name if folder != truth else truth.resolve().name, mask, [p[mask] for p in partners])
        for folder, files in groups.items()
        for mask in files
    ]


def _mask_groups(truth: Path) -> dict[Path, list[Path]]:
    """Masks by folder. Any other layout is refused, as scoring a part of it would go unnoticed."""
    loose, folders = images.list_images(truth), images.list_folders(truth)
    groups = {folder: files for folder in folders if (files := images.list_images(folder))}
    strays = [deep for folder in folders for deep in images.list_folders(folder) if images.list_images(deep)]
    if groups:
        strays += loose
    if strays:
        raise InputError(
            f"Expected the masks as {truth / '<group>' / '<name>'} or all as {truth / '<name>'}. "
            "Name the folder that holds the groups, or move these out of it:" + masks.listing(strays)
        )
    if not groups and not loose:
        raise InputError(f"{truth} has no masks; expected <group>/<name>.png or <name>.png in it.")
    return groups or {truth: loose}


def _find_maps(method: Path, groups: dict[Path, list[Path]], truth: Path) -> dict[Path, Path]:
    subfolders = images.list_folders(method)
    listed = {folder: images.list_images(folder) for folder in (method, *subfolders)}
    twins = {truth: [method]} if truth in groups else masks.namesakes(groups, subfolders, attrgetter("name"))
    found: dict[Path, list[Path]] = {}
    for folder, files in groups.items():
        found |= masks.namesakes(files, [file for twin in twins[folder] for file in listed[twin]])
    partners = masks.sole_partners(found, "map", method)
    if unused := sorted({file for files in listed.values() for file in files} - set(partners.values())):
        logger.warning("Not scored, for want of a mask in %s:%s", truth, masks.listing(unused))
    return partners


def fit_to_mask(saliency: np.ndarray, size: images.Size, name: Path) -> np.ndarray:
    if saliency.shape == size:
        return saliency
    if saliency.shape == size[::-1]:
        raise InputError(
            f"{name} is {size[0]}×{size[1]} and its mask {size[1]}×{size[0]}, so one of them is turned. "
            "Save both the same way up."
        )
    return np.asarray(Image.fromarray(saliency).resize(size[::-1], Image.Resampling.BICUBIC))


def _score_sample(sample: Sample) -> tuple[list[Scores], int]:
    """The scores of each method, and how many of the maps had to be resized."""
    mask = masks.read_mask(sample.mask)
    scores, resized = [], 0
    for path in sample.maps:
        saliency = masks.read_map(path)
        resized += saliency.shape != mask.shape
        scores.append(score(fit_to_mask(saliency, (mask.shape[0], mask.shape[1]), path), mask))
    return scores, resized


def score_samples(
    samples: Sequence[Sample], workers: int | None = None, advance: Callable[[float], None] = lambda _: None
) -> list[Tally]:
    """One tally for each method. Threads suffice, since decoding and counting release the interpreter."""
    tallies = [Tally() for _ in samples[0].maps]
    resized = 0
    pool = ThreadPoolExecutor(workers or cores())
    try:
        for sample, (scores, count) in zip(samples, pool.map(_score_sample, samples), strict=True):
            for tally, one in zip(tallies, scores, strict=True):
                tally.add(sample.group, one)
            resized += count
            advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    if resized:
        logger.info("Maps resized in memory to fit their masks: %d", resized)
    return tallies
