"""Count the empty maps of distractors, which should be empty, and of a group's true members, which should not.

    python tools/distractors.py MODEL pascal-dev icoseg-dev pairs-dev

The first set must have PASCAL VOC's groups Bottle, Bus, Cat, Horse and Sheep. A trial adds 4 images of one of them to
16 of another. The first trial takes the first images of both groups, and the second takes the next ones. After the
trials, every group of every set is run without distractors.
"""

from pathlib import Path

from labelled_sets import labelled_groups, parse_model_and_sets

import cosodrt
from cosodrt import images
from cosodrt.cli.console import print_table

# Each pair is the class of the distractors, and the class of the group that they are added to.
SIMILAR = ("Sheep", "Horse"), ("Horse", "Sheep"), ("Sheep", "Cat")
DISSIMILAR = ("Cat", "Sheep"), ("Horse", "Cat"), ("Cat", "Horse"), ("Bus", "Cat"), ("Bottle", "Horse"), ("Cat", "Bus")
MEMBERS, DISTRACTORS = 16, 4


def main(model: str, sets: list[Path]) -> None:
    pipeline, rows = cosodrt.load(model), []
    for distractor_class, member_class in (*SIMILAR, *DISSIMILAR):
        for trial in range(2):
            members, distractors = (
                images.list_images(sets[0] / "image" / name)[trial * count :][:count]
                for name, count in ((member_class, MEMBERS), (distractor_class, DISTRACTORS))
            )
            empty = pipeline.predict(members + distractors).empty
            counts = f"{sum(empty[MEMBERS:])} of {DISTRACTORS}", f"{sum(empty[:MEMBERS])} of {MEMBERS}"
            rows.append([f"{distractor_class} among {member_class}, trial {trial + 1}", *counts])
    for folder in sets:
        empty = [flag for group in labelled_groups(folder) for flag in pipeline.predict(group.files).empty]
        rows.append([folder.name, "", f"{sum(empty)} of {len(empty)}"])
    print_table(["case", "distractors emptied", "members emptied"], rows)


if __name__ == "__main__":
    main(*parse_model_and_sets(__doc__))
