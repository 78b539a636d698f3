"""Writing `coco.json`."""

import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cosodrt import images
from cosodrt.batch.labels.dataset import DataSet, Sample, find_objects
from cosodrt.batch.labels.encoding import run_lengths
from cosodrt.batch.labels.index import write_index
from cosodrt.batch.threads import file_threads
from cosodrt.io import decoding
from cosodrt.results import DetectedObject

logger = logging.getLogger(__name__)
Entry = dict[str, object]


def _annotation(category: int, found: DetectedObject) -> Entry:
    left, top, right, bottom = found.box
    return {
        "category_id": category + 1,
        "bbox": [left, top, right - left, bottom - top],
        "area": found.area,
        "score": round(found.score, 4),
        "iscrowd": 0,
        # Every reader takes run lengths as a plain list. Some versions of torchvision fail on the compressed form.
        "segmentation": {"size": found.image_size, "counts": run_lengths(found)},
    }


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _entry(number: int, fields: Entry) -> str:
    """Return the line of an array's entry. Numbers start at 1."""
    return "," * (number > 1) + "\n" + _compact({"id": number} | fields)


def _body(dataset: DataSet, samples: Sequence[Sample], advance: Callable[[float], None]) -> Iterator[str]:
    """Yield the categories, the annotations and the images. Only a few images' annotations exist at a time."""

    def describe(sample: Sample) -> tuple[Entry, list[Entry], bool]:
        (height, width), objects = find_objects(sample)
        image = {"file_name": os.path.relpath(sample.photograph, dataset.image_root), "width": width, "height": height}
        with images.opened(sample.photograph) as photograph:
            return image, [_annotation(*one) for one in objects], decoding.is_turned(photograph)

    yield '"licenses":[],\n"categories":['
    yield from (_entry(number, {"name": name}) for number, name in enumerate(dataset.categories, 1))
    yield '\n],\n"annotations":['
    listed, annotation_ids, turned = [], itertools.count(1), 0
    for number, (image, annotations, is_turned) in enumerate(file_threads().map_lazily(describe, samples), 1):
        listed.append(_entry(number, image))
        turned += is_turned
        yield from (_entry(next(annotation_ids), {"image_id": number} | annotation) for annotation in annotations)
        advance(1)
    yield from ('\n],\n"images":[', *listed, "\n]}\n")
    if turned:
        logger.warning(
            "The labels are upright, and photographs are stored turned (%d). Whatever reads them for coco.json must "
            "apply their EXIF orientation, which torchvision's CocoDetection does not.",
            turned,
        )


def write(path: Path, dataset: DataSet, samples: Sequence[Sample], advance: Callable[[float], None]) -> None:
    root = os.path.relpath(dataset.image_root.resolve(), path.parent.resolve())

    def first_line(record: str) -> str:
        return '{"info":' + _compact({"stamp": record, "description": dataset.description, "image_root": root}) + ","

    write_index(path, dataset, first_line, _body(dataset, samples, advance))
