"""Count empty maps: of each set's true members, and of strangers that are added to a group of the first set.

    python tools/distractors.py MODEL pascal-dev icoseg-dev pairs-dev

A trial adds 4 images of one group to 16 of another: the first ones, then the next ones.
"""

import sys
from pathlib import Path

import cosodrt
from cosodrt import images
from cosodrt.cli.console import print_table

SIMILAR = ("Sheep", "Horse"), ("Horse", "Sheep"), ("Sheep", "Cat")
OTHERS = ("Cat", "Sheep"), ("Horse", "Cat"), ("Cat", "Horse"), ("Bus", "Cat"), ("Bottle", "Horse"), ("Cat", "Bus")
MEMBERS, STRANGERS = 16, 4


def main(model: str, sets: list[Path]) -> None:
    pipeline, rows = cosodrt.load(model), []
    for odd, usual in (*SIMILAR, *OTHERS):
        for trial in range(2):
            members, strangers = (
                images.list_images(sets[0] / "image" / name)[trial * count :][:count]
                for name, count in ((usual, MEMBERS), (odd, STRANGERS))
            )
            empty = pipeline.predict(members + strangers).empty
            counts = f"{sum(empty[MEMBERS:])} of {STRANGERS}", f"{sum(empty[:MEMBERS])} of {MEMBERS}"
            rows.append([f"{odd} among {usual}, trial {trial + 1}", *counts])
    for folder in sets:
        groups = map(images.list_images, images.list_folders(folder / "image"))
        empty = [flag for files in groups for flag in pipeline.predict(files).empty]
        rows.append([folder.name, "", f"{sum(empty)} of {len(empty)}"])
    print_table(["case", "strangers emptied", "members emptied"], rows)


if __name__ == "__main__":
    main(sys.argv[1], list(map(Path, sys.argv[2:])))
