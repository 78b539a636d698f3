"""Scoring folders of maps against a folder of masks. Nothing here writes a file."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cosodrt import images, masks
from cosodrt.errors import InputError, first_few
from cosodrt.evaluation.metrics import Scores, Tally, score
from cosodrt.system.resources import cores

logger = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One ground-truth mask, with the maps that are scored against it."""

    group: str
    mask: Path
    maps: list[Path]
    """One map for each method."""


def find_samples(methods: Sequence[Path], truth: Path, *, common_groups: bool = False) -> list[Sample]:
    """Pair every mask with its map in each method's folder. A mask without a map is an error.

    Args:
        methods: One folder of maps for each method.
        truth: The folder of masks, which holds either `<group>/<name>` or just `<name>`.
        common_groups: If some method has no maps at all for a group, leave that group out for every method.

    Returns:
        One sample for each mask.
    """
    for folder in (*methods, truth):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder; expected one of images, or of groups of images.")
    groups = _mask_groups(truth)
    found = [_MethodMaps(method, groups, truth) for method in methods]
    scored = _groups_to_score(groups, found, truth, common_groups)
    matches = [maps.pair_with({folder: groups[folder] for folder in scored}) for maps in found]
    return [
        Sample(folder.name if folder != truth else truth.resolve().name, mask, [p[mask] for p in matches])
        for folder in scored
        for mask in groups[folder]
    ]


def _mask_groups(truth: Path) -> dict[Path, list[Path]]:
    """Return the masks of each group's folder. A mixed or deeper layout is refused, as part of it would go unscored."""
    loose, folders = images.list_images(truth), images.list_folders(truth)
    groups = {folder: files for folder in folders if (files := images.list_images(folder))}
    misplaced = [deep for folder in folders for deep in images.list_folders(folder) if images.list_images(deep)]
    if groups:
        misplaced += loose
    if misplaced:
        raise InputError(
            f"Expected the masks as {truth / '<group>' / '<name>'} or all as {truth / '<name>'}. "
            "Name the folder that holds the groups, or move these out of it:" + masks.indented_list(misplaced)
        )
    if not groups and not loose:
        raise InputError(f"{truth} has no masks; expected <group>/<name>.png or <name>.png in it.")
    return groups or {truth: loose}


def _names(folders: Collection[Path]) -> str:
    return first_few([folder.name for folder in folders], 5)


class _MethodMaps:
    """One method's map files, sorted into the groups of the masks."""

    def __init__(self, folder: Path, groups: Collection[Path], truth: Path) -> None:
        self.folder, self._truth = folder, truth
        subfolders = images.list_folders(folder)
        self._files = {place: images.list_images(place) for place in (folder, *subfolders)}
        if truth in groups:
            places = {truth: [folder]}
        else:
            places = masks.match_by_name(groups, subfolders, attrgetter("name"))
            if not any(places.values()):  # It may be the folder of a single group, such as maps/frog.
                places = masks.match_by_name(groups, [folder], lambda path: path.absolute().name)
        self._matched = {place for found in places.values() for place in found}
        self.by_group = {group: [file for place in places[group] for file in self._files[place]] for group in groups}

    def pair_with(self, groups: dict[Path, list[Path]]) -> dict[Path, Path]:
        """Find the map of each mask in `groups`, and say which maps have no mask."""
        found: dict[Path, list[Path]] = {}
        for folder, files in groups.items():
            found |= masks.match_by_name(files, self.by_group[folder])
        matches = masks.require_unique_matches(found, "map", self.folder)
        unmatched = [place for place, files in self._files.items() if files and place not in self._matched]
        if unmatched:
            logger.warning(
                "Not scored, for want of masks in %s: %s.", self._truth, first_few(list(map(str, unmatched)), 5)
            )
        if unused := sorted({file for folder in groups for file in self.by_group[folder]} - set(matches.values())):
            logger.warning("Not scored, for want of a mask in %s:%s", self._truth, masks.indented_list(unused))
        return matches


def _groups_to_score(
    groups: Collection[Path], methods: Sequence[_MethodMaps], truth: Path, common_groups: bool
) -> list[Path]:
    """Return the groups that have maps from every method.

    Leaving a group out needs `common_groups`, because a score on part of a set cannot be compared with published ones.
    """
    for maps in methods:
        missing = [group for group in groups if not maps.by_group[group]]
        if len(missing) == len(groups):
            expected = "<name>.png" if truth in groups else f"<group>/<name>.png, for groups such as {_names(groups)}"
            raise InputError(f"{maps.folder} has no maps for the masks in {truth}; expected {maps.folder}/{expected}.")
        if missing and not common_groups:
            raise InputError(
                f"{maps.folder} has maps for {len(groups) - len(missing)} of the {len(groups)} groups in {truth}, "
                f"and none for {_names(missing)}.\n"
                "Add the missing maps, or pass --common-groups to score only the groups that have them."
            )
    scored = [group for group in groups if all(maps.by_group[group] for maps in methods)]
    if not scored:
        raise InputError(f"No group in {truth} has maps from every method. Score the methods one at a time.")
    if left_out := [group for group in groups if group not in scored]:
        logger.warning(
            "Scoring %d of the %d groups in %s. Left out, for want of maps: %s.",
            *(len(scored), len(groups), truth, _names(left_out)),
        )
    return scored


def fit_to_mask(saliency: np.ndarray, size: images.Size, name: Path) -> np.ndarray:
    """Resize a map to its mask's size, bicubically. A map with its width and height swapped is refused as rotated."""
    if saliency.shape == size:
        return saliency
    if saliency.shape == size[::-1]:
        raise InputError(
            f"{name} is {size[0]}×{size[1]} and its mask {size[1]}×{size[0]}, so one of them is turned. "
            "Save both the same way up."
        )
    return np.asarray(Image.fromarray(saliency).resize(size[::-1], Image.Resampling.BICUBIC))


def _score_sample(sample: Sample, bit_depth: int | None) -> tuple[list[Scores], int]:
    """Return each method's scores on one mask, and how many of the maps had to be resized."""
    mask = masks.read_mask(sample.mask)
    scores, resized = [], 0
    for path in sample.maps:
        saliency = masks.read_map(path, bit_depth)
        resized += saliency.shape != mask.shape
        scores.append(score(fit_to_mask(saliency, (mask.shape[0], mask.shape[1]), path), mask))
    return scores, resized


def score_samples(
    samples: Sequence[Sample],
    workers: int | None = None,
    advance: Callable[[float], None] = lambda _: None,
    bit_depth: int | None = None,
) -> list[Tally]:
    """Score the samples on a pool of threads, which suffices because decoding and counting release the GIL.

    Args:
        samples: The result of `find_samples`.
        workers: The number of threads. By default, there is one for each core.
        advance: A function that is called with 1 after each sample, to show progress.
        bit_depth: How many bits hold the maps, if their files have more than 8.

    Returns:
        One tally for each method.
    """
    tallies = [Tally() for _ in samples[0].maps]
    resized = 0
    pool = ThreadPoolExecutor(workers or cores())
    try:
        scored = pool.map(lambda sample: _score_sample(sample, bit_depth), samples)
        for sample, (scores, count) in zip(samples, scored, strict=True):
            for tally, one in zip(tallies, scores, strict=True):
                tally.add(sample.group, one)
            resized += count
            advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    if resized:
        logger.info("Maps resized in memory to fit their masks: %d", resized)
    return tallies
