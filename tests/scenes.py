"""Scenes with a known answer, made of the sample's photographs."""

import cv2
import numpy as np

from cosodrt import images, masks, sample

CAT_BOX, CAT_POINT = (222, 28, 382, 174), (300, 100)
"""Where the cat's face is in `cups[2]`."""


def cup_mask(name):
    return masks.read_mask(sample.MASKS / f"{name}.png")


def iou(saliency, truth):
    found, wanted = saliency > 127, truth > 127
    return (found & wanted).sum() / max((found | wanted).sum(), 1)


def backdrop(size):
    """The parts of the sample that show no cup, side by side."""
    parts = [
        images.read_photo(sample.IMAGES / f"{name}.jpg").pixels[:, columns]
        for name, columns in (("astronaut", slice(200)), ("rocket", slice(180, None)), ("badge", slice(200)))
    ]
    strip = np.hstack([cv2.resize(part, (size[1] // 3 + 1, size[0])) for part in parts])
    return np.ascontiguousarray(strip[:, : size[1]])


def with_cup(scene, top, left, width):
    """Return a copy of the scene with the cup pasted in at this width, and the cup's mask."""
    photo, mask = images.read_photo(sample.IMAGES / "cat.jpg").pixels, cup_mask("cat")
    x, y, columns, rows = cv2.boundingRect(mask)
    height = width * rows // columns
    cup, inside = (
        cv2.resize(part[y : y + rows, x : x + columns], (width, height), interpolation=cv2.INTER_AREA)
        for part in (photo, mask)
    )
    scene, truth = scene.copy(), np.zeros(scene.shape[:2], np.uint8)
    truth[top : top + height, left : left + width] = (inside > 127) * 255
    scene[truth > 0] = cup[inside > 127]
    return scene, truth
