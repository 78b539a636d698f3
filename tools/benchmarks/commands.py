"""Times each command from the shell, with the default model and a warm cache.

The small input is the sample group. The large one is the first groups of a labelled set.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
from labelled_sets import LabelledGroup, labelled_groups

from benchmarks.measuring import BenchmarkError, seconds_of
from cosodrt import sample
from cosodrt.cli.console import print_table

_LARGE_INPUT = 80
"""Groups are added to the large input until it has this many images."""
_CLIP_SIZE = (640, 480)


def _run_command(folder: Path, command: str) -> None:
    arguments = [Path(sys.executable).with_name("cosodrt"), *command.split()]
    result = subprocess.run(arguments, cwd=folder, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise BenchmarkError(f"`cosodrt {command}` exited with {result.returncode}.\n{result.stdout}")


def _time_command(folder: Path, command: str) -> str:
    """Run a command of cosodrt in a folder, and return its seconds as a cell of the table."""
    return f"{seconds_of(_run_command, folder, command):.1f}"


def _prepare_input(folder: Path, groups: list[LabelledGroup]) -> int:
    """Fill a folder with the groups, one group of all their images, and a video. Return the number of images."""
    for name in ("image", "gt", "all"):
        (folder / name).mkdir(parents=True)
    for group in groups:
        (folder / "image" / group.name).symlink_to(group.image_folder.resolve())
        (folder / "gt" / group.name).symlink_to(group.mask_folder.resolve())
    files = [file for group in groups for file in group.files]
    clip = cv2.VideoWriter(str(folder / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 10, _CLIP_SIZE)
    for index, file in enumerate(files):
        (folder / "all" / f"{index}{file.suffix}").symlink_to(file.resolve())
        clip.write(cv2.resize(cv2.imread(str(file)), _CLIP_SIZE))
    clip.release()
    return len(files)


def _first_groups(labelled_set: Path) -> Iterator[LabelledGroup]:
    count = 0
    for group in labelled_groups(labelled_set):
        if count >= _LARGE_INPUT:
            return
        yield group
        count += len(group.files)


def run(labelled_set: Path, size: str) -> None:
    """Print the seconds that each command takes, with networks whose input has this size."""
    inputs = {"small": [LabelledGroup(sample.IMAGES, sample.MASKS)], "large": list(_first_groups(labelled_set))}
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        counts = [_prepare_input(root / name, groups) for name, groups in inputs.items()]
        without_input = ("--help", "doctor", f"export -o bundle --size {size}", "build-engine bundle --target sm86")
        rows = [[command, _time_command(root, command), ""] for command in without_input]
        _run_command(root / "small", "predict image -o warm --model ../bundle")
        for command in (
            "predict image -o maps --model ../bundle",
            "predict image -o more --model ../bundle --masks --overlays --cutouts --boxes --crops --sheets",
            "evaluate maps gt",
            "fit all -o state.json --model ../bundle",
            "stream clip.mp4 --state state.json --model ../bundle",
            "verify ../bundle image",
            "calibrate ../bundle image -o int8",
            f"train coeg-dino image gt -o head.safetensors --epochs 1 --size {size}",
        ):
            rows.append([command, *(_time_command(root / name, command) for name in inputs)])
    print_table(["command", *(f"{count} images, s" for count in counts)], rows)
