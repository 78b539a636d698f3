"""Measure how well `cosodrt group` sorts random mixes of the groups in labelled sets.

    python tools/sort_mixes.py MODEL SET...

A mix has 3 to 10 groups. Up to a tenth of it is strays, which are one image each from the groups that it leaves out.
Groups with the same name count as one class. In the adjusted Rand index, each stray is a group of its own.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from labelled_sets import labelled_groups, parse_model_and_sets
from sklearn.metrics import adjusted_rand_score

import cosodrt
from cosodrt.cli.console import print_table
from cosodrt.sorting.clustering import STRAY, cluster
from cosodrt.sorting.regions import Regions, find_regions

MIXES = 100
GROUP_SIZES = 10, 15, 20, 30, 80
"""Each mix chooses one of these as the most images to take from a group."""
UNRELATED_IMAGES = 12


def _one_of_each(random: np.random.Generator, classes: np.ndarray, names: np.ndarray, most: int) -> list[int]:
    """Choose one image from each of at most `most` of the named classes."""
    return [random.choice(np.flatnonzero(classes == name)) for name in random.permutation(names)[:most]]


def _mixes(classes: np.ndarray, names: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the images and the true labels of mixes of the named classes."""
    random = np.random.default_rng(0)
    for _ in range(MIXES):
        chosen, most = random.permutation(names)[: random.integers(3, 11)], random.choice(GROUP_SIZES)
        groups = [random.permutation(np.flatnonzero(classes == name))[:most] for name in chosen]
        strays = _one_of_each(random, classes, np.setdiff1d(classes, chosen), round(sum(map(len, groups)) / 9))
        labels = np.repeat([*range(len(groups)), STRAY], [*map(len, groups), len(strays)])
        yield np.concatenate([*groups, strays]).astype(int), labels


def _strays_apart(labels: np.ndarray) -> np.ndarray:
    return np.where(labels == STRAY, -1 - np.arange(len(labels)), labels)


def _score(regions: Regions, classes: np.ndarray, names: np.ndarray) -> list[str]:
    """Return the mean and the lowest tenth of the adjusted Rand index, and the share of the strays that were found."""
    scores, strays_found = [], []
    for images, truth in _mixes(classes, names):
        labels = cluster(regions.select(images))
        scores.append(adjusted_rand_score(_strays_apart(truth), _strays_apart(labels)))
        strays_found += list(labels[truth == STRAY] == STRAY)
    share = f"{np.mean(strays_found):.0%}" if strays_found else ""
    return [f"{np.mean(scores):.3f}", f"{np.quantile(scores, 0.1):.3f}", share]


def report(regions: Regions, classes: np.ndarray, sets: np.ndarray) -> None:
    """Print the scores, given the name of each image's class and of its set."""
    names = np.unique(classes)
    pools = {name: np.unique(classes[sets == name]) for name in np.unique(sets)} | {"All sets": names}
    rows = [[name, *_score(regions, classes, pool)] for name, pool in pools.items()]
    print_table(["groups from", "mean index", "10th percentile", "strays found"], rows)
    whole = sum(cluster(regions.select(classes == name)).max() == 0 for name in names)
    print(f"{whole} of {len(names)} classes give one group on their own.")
    random = np.random.default_rng(0)
    unrelated = (np.array(_one_of_each(random, classes, names, UNRELATED_IMAGES)) for _ in range(MIXES))
    only_strays = sum(cluster(regions.select(images)).max() == STRAY for images in unrelated)
    print(f"{only_strays} of {MIXES} folders with one image each of up to {UNRELATED_IMAGES} classes give only strays.")


def main(model: str, sets: list[Path]) -> None:
    pipeline = cosodrt.load(model, device="cpu")
    rows = [
        (file, group.name, folder.name) for folder in sets for group in labelled_groups(folder) for file in group.files
    ]
    files, classes, set_names = zip(*rows, strict=True)
    found = [find_regions(np, encoded.descriptors, encoded.saliency) for _, encoded in pipeline.iter_encoded(files)]
    report(Regions.concatenate(found), np.array(classes), np.array(set_names))


if __name__ == "__main__":
    main(*parse_model_and_sets(__doc__))
