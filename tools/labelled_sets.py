"""Shared code for the tools that take labelled sets. A set is a folder with image/<group>/ and gt/<group>/."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cosodrt import images
from cosodrt.calibration.sampling import frames
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.tensors import Encoded


class LabelledGroup(NamedTuple):
    """The folder of a group's images, and the folder of their masks."""

    image_folder: Path
    mask_folder: Path

    @property
    def name(self) -> str:
        return self.image_folder.name

    @property
    def files(self) -> list[Path]:
        """The images, in the order of their names."""
        return images.list_images(self.image_folder)


def labelled_groups(labelled_set: Path) -> list[LabelledGroup]:
    """Return a set's groups, in the order of their names."""
    folders = images.list_folders(labelled_set / "image")
    return [LabelledGroup(folder, labelled_set / "gt" / folder.name) for folder in folders]


def encode_each(pipeline: Pipeline, files: Sequence[Path]) -> list[Encoded]:
    """Run a CPU pipeline's encode stage on each image separately, so that the results can be grouped in any way."""
    return [pipeline.stages.encode(frame[None]) for frame in frames(files, pipeline.reader)]


def parse_model_and_sets(description: str) -> tuple[str, list[Path]]:
    """Return the arguments of a command line of the form MODEL SET..., whose help begins with `description`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a model's name, or a bundle")
    parser.add_argument("sets", type=Path, nargs="+", metavar="SET", help="holds image/<group>/ and gt/<group>/")
    options = parser.parse_args()
    return options.model, options.sets
