"""Encoding an object's mask as COCO's run lengths, or as YOLO's polygon. Both keep every pixel, and every hole."""

import collections

import numpy as np

from cosodrt.images import opencv
from cosodrt.results import DetectedObject

# Some readers round a vertex and others truncate it. A point a quarter of the way into its pixel survives both.
_INTO_PIXEL = 0.25


def run_lengths(found: DetectedObject) -> list[int]:
    """Return the lengths of the alternating runs of background and object, column by column through the whole image."""
    height, width = found.image_size
    columns, rows = np.nonzero(np.diff(found.cropped_mask.T, prepend=False, append=False))
    changes, counts = np.unique((found.box.left + columns) * height + found.box.top + rows, return_counts=True)
    # A run that reaches the bottom and goes on at the top of the next column has ended and begun in one place.
    changes = changes[(counts == 1) & (changes < height * width)]
    return np.diff(changes, prepend=0, append=height * width).tolist()


def _outline(mask: np.ndarray) -> np.ndarray:
    """Return one closed path through the border pixels of a connected mask, as rows of x and y.

    YOLO's polygons cannot have holes. So the path goes down through the object to each hole, around it, and back up.
    """
    cv2 = opencv()
    contours, hierarchy = cv2.findContours(mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    holes = [list(map(tuple, contour[:, 0].tolist())) for contour in contours]
    ahead = holes.pop(hierarchy[0, :, 3].argmin())  # The outer border is the one without a parent.
    detours: dict[tuple[int, int], list[tuple[int, int]]] = collections.defaultdict(list)
    for hole in holes:
        x, y = top = min(hole, key=lambda point: point[1])
        while y and mask[y - 1, x]:  # This ends on the outer border, or on that of a higher hole.
            y -= 1
        start = hole.index(top)
        detours[x, y] += [(x, y), *hole[start:], *hole[: start + 1]]
    path = []
    while ahead:
        path.append(ahead.pop())
        ahead += detours.pop(path[-1], [])
    return np.array(path)


def polygon(found: DetectedObject) -> np.ndarray:
    """Return at least three vertices, as rows of x and y in shares of the image's width and height."""
    points = _outline(found.cropped_mask)
    directions = np.sign(np.roll(points, -1, axis=0) - points)
    corners = points[(directions != np.roll(directions, 1, axis=0)).any(axis=1)]
    corners = np.resize(corners if len(corners) else points, (max(len(corners), 3), 2))
    return (corners + found.box[:2] + _INTO_PIXEL) / found.image_size[::-1]
