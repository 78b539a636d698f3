"""Count the groups that are called ambiguous: pure ones, and mixtures of every two groups of a set.

python tools/ambiguity.py MODEL SET...
"""

import itertools
import sys
from collections import defaultdict
from pathlib import Path

import cosodrt
from cosodrt import images
from cosodrt.calibration.sampling import frames
from cosodrt.cli.console import print_table

MIXTURES = (8, 8), (3, 3), (10, 3)


def main(model: str, sets: list[Path]) -> None:
    stages, verdicts = cosodrt.load(model, device="cpu").stages, defaultdict(list)
    for folder in sets:
        groups = []
        for files in map(images.list_images, images.list_folders(folder / "image")):
            encoded = (stages.encode(frame[None]) for frame in frames(files, stages.method.size))
            groups.append([(single.descriptors, single.saliency) for single in encoded])
        cases = [("Whole groups", group) for group in groups]
        cases += [(f"The first {count} images of a group", group[:count]) for count in (2, 4) for group in groups]
        cases += [
            (f"{most} images of one group, {rest} of another", first[:most] + second[:rest])
            for most, rest in MIXTURES
            for first, second in itertools.combinations([group for group in groups if len(group) >= most], 2)
        ]
        for name, chunks in cases:
            verdicts[name].append(bool(stages.fit(chunks.copy).ambiguous))
    print_table(["case", "ambiguous"], [[name, f"{sum(found)} of {len(found)}"] for name, found in verdicts.items()])


if __name__ == "__main__":
    main(sys.argv[1], list(map(Path, sys.argv[2:])))
