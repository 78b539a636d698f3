"""Time each command from the shell, on a small input and a large one, with the default model and a warm cache.

    python tools/bench_commands.py SET

SET holds image/<group>/ and gt/<group>/; its first groups make the large input. The small one is the sample.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2

from cosodrt import images, sample
from cosodrt.cli.console import print_table

LARGE = 80  # images, at least


def seconds(folder: Path, command: str) -> str:
    start = time.perf_counter()
    program = Path(sys.executable).with_name("cosodrt")
    subprocess.run([program, *command.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return f"{time.perf_counter() - start:.1f}"


def lay_out(folder: Path, groups: list[tuple[Path, Path]]) -> int:
    files = []
    for photos, masks in groups:
        for kind, source in (("image", photos), ("gt", masks)):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            (folder / kind / photos.name).symlink_to(source.resolve())
        files += images.list_images(photos)
    (folder / "all").mkdir()
    clip = cv2.VideoWriter(str(folder / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 10, (640, 480))
    for index, file in enumerate(files):
        (folder / "all" / f"{index}{file.suffix}").symlink_to(file.resolve())
        clip.write(cv2.resize(cv2.imread(str(file)), (640, 480)))
    clip.release()
    return len(files)


def first_groups(labelled: Path) -> Iterator[tuple[Path, Path]]:
    groups = images.list_folders(labelled / "image")
    before = itertools.accumulate((len(images.list_images(group)) for group in groups), initial=0)
    return (
        (group, labelled / "gt" / group.name) for group, count in zip(groups, before, strict=False) if count < LARGE
    )


def main(labelled: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        inputs = {"small": [(sample.IMAGES, sample.MASKS)], "large": list(first_groups(labelled))}
        counts = [lay_out(root / name, groups) for name, groups in inputs.items()]
        alone = ("--help", "doctor", "export -o bundle", "build-engine bundle --target sm86")
        rows = [[command, seconds(root, command), ""] for command in alone]
        seconds(root / "small", "predict image -o warm --model ../bundle")
        for command in (
            "predict image -o maps --model ../bundle",
            "predict image -o more --model ../bundle --masks --overlays --cutouts --boxes --crops --sheets",
            "evaluate maps gt",
            "fit all -o state.json --model ../bundle",
            "stream clip.mp4 --state state.json --model ../bundle",
            "verify ../bundle image",
            "calibrate ../bundle image -o int8",
            "train coeg-dino image gt -o head.safetensors --epochs 1",
        ):
            rows.append([command, *(seconds(root / name, command) for name in inputs)])
    print_table(["command", *(f"{count} images, s" for count in counts)], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
