"""Reading of bounding boxes in COCO's JSON format, from which the classifier of `coeg-dino` learns."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from cosodrt import images
from cosodrt.errors import InputError, first_few
from cosodrt.models.coeg_dino.head import CLASSES

Boxes = np.ndarray
"""One image's boxes, as a B×6 array.

Each row holds a box's class, counted from 1, and its score. Its top, left, bottom and right follow, as shares of the
image's height and width.
"""


_Length = Annotated[float, Meta(ge=0)]


class _Image(Struct):
    id: int | str
    file_name: str


class _Annotation(Struct):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, _Length, _Length]
    score: Annotated[float, Meta(ge=0, le=1)] = 1.0


class _Labels(Struct):
    images: list[_Image]
    annotations: list[_Annotation]


def _parse(file: Path) -> _Labels:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=_Labels)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(
            f"Cannot read boxes from {file} ({error}); expected UTF-8 JSON with COCO's images and annotations. "
            "Export the labels in that format."
        ) from error


def read_boxes(file: Path, folder: Path, files: Sequence[Path]) -> list[Boxes | None]:
    """Read the boxes of the training images. Categories become classes in the order in which they are met.

    Args:
        file: The JSON file.
        folder: The folder to which the file's image names are relative.
        files: The training images.

    Returns:
        The boxes of each image, or None for an image that the file does not list. A listed image may have no boxes,
            which says that it shows none of the classes.
    """
    labels = _parse(file)
    ids = {Path(image.file_name.replace("\\", "/")): image.id for image in labels.images}
    listed = {path: ids[name] for path in files if (name := path.relative_to(folder)) in ids}
    by_image, wanted = defaultdict(list), set(listed.values())
    for annotation in labels.annotations:
        if annotation.image_id in wanted:
            by_image[annotation.image_id].append(annotation)
    if not by_image:
        raise InputError(
            f"{file} has no box for a training image: it names {first_few(list(map(str, ids))) or 'no image'}, "
            f"and expected are paths inside {folder}, such as {files[0].relative_to(folder)}. "
            "Correct its file_name entries."
        )
    categories = dict.fromkeys(annotation.category_id for found in by_image.values() for annotation in found)
    if len(categories) >= CLASSES:
        raise InputError(f"{file} uses {len(categories)} categories; the limit is {CLASSES - 1}. Merge some of them.")
    classes = {category: number for number, category in enumerate(categories, 1)}

    def table(path: Path) -> Boxes:
        height, width = images.upright_size(path)
        rows = [
            (classes[box.category_id], box.score, y / height, x / width, (y + h) / height, (x + w) / width)
            for box in by_image[listed[path]]
            for x, y, w, h in [box.bbox]
        ]
        return np.array(rows, np.float32).reshape(-1, 6)

    return [table(path) if path in listed else None for path in files]
