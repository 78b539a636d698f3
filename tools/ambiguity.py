"""Count how many groups a model reports as ambiguous, among true groups, mixtures of two, and unrelated images.

python tools/ambiguity.py MODEL SET...
"""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
from labelled_sets import encode_each, labelled_groups, parse_model_and_sets

import cosodrt
from cosodrt.cli.console import print_table

MIXTURES = (8, 8), (3, 3), (10, 3)
"""The number of images that a mixture takes from its first group, and from its second."""
UNRELATED_TRIALS = 50


def main(model: str, sets: list[Path]) -> None:
    pipeline, verdicts = cosodrt.load(model, device="cpu"), defaultdict(list)
    for folder in sets:
        encoded = (encode_each(pipeline, group.files) for group in labelled_groups(folder))
        groups = [[(image.descriptors, image.saliency) for image in group] for group in encoded]
        cases = [("Whole groups", group) for group in groups]
        cases += [(f"The first {count} images of a group", group[:count]) for count in (2, 3, 4) for group in groups]
        cases += [
            (f"{most} images of one group, {rest} of another", first[:most] + second[:rest])
            for most, rest in MIXTURES
            for first, second in itertools.combinations([group for group in groups if len(group) >= most], 2)
        ]
        random = np.random.default_rng(0)
        for _ in range(UNRELATED_TRIALS * (len(groups) >= 4)):
            drawn = [groups[index] for index in random.permutation(len(groups))[:4]]
            cases.append(("Four images of four groups", [group[random.integers(len(group))] for group in drawn]))
        for name, chunks in cases:
            verdicts[name].append(bool(pipeline.stages.fit(chunks.copy).ambiguous))
    print_table(["case", "ambiguous"], [[name, f"{sum(found)} of {len(found)}"] for name, found in verdicts.items()])


if __name__ == "__main__":
    main(*parse_model_and_sets(__doc__))
