"""Splitting a map into its separate objects."""

from dataclasses import dataclass, field

import numpy as np

from cosodrt.results.boxes import Box, Part, connected_parts


@dataclass(frozen=True, eq=False)
class DetectedObject:
    """One connected part of a map's mask. It keeps only the pixels in its box, so many objects take little memory."""

    box: Box
    area: int
    """The number of pixels in its mask."""
    score: float
    """The map's mean over those pixels, from 0.5 to 1."""
    cropped_mask: np.ndarray = field(repr=False)
    """The part of the mask that lies in the box, as booleans."""
    image_size: tuple[int, int] = field(repr=False)
    """The map's height and width."""

    @property
    def mask(self) -> np.ndarray:
        """A new H×W uint8 mask at the map's size, which is 255 on this object and 0 elsewhere."""
        whole = np.zeros(self.image_size, np.uint8)
        whole[self.box.top : self.box.bottom, self.box.left : self.box.right][self.cropped_mask] = 255
        return whole

    def summary(self) -> dict[str, object]:
        """Return the box, area and score, for JSON."""
        return {"box": self.box, "area": self.area, "score": round(self.score, 4)}


def objects(saliency: np.ndarray) -> list[DetectedObject]:
    """Split a map into its separate objects, which are the connected parts of the pixels above 127, without specks.

    Objects that touch, even at a corner, stay one. An object that something in front of it cuts in two becomes two.

    Args:
        saliency: An H×W uint8 map.

    Returns:
        The objects, the largest first. An empty map has none. The box around them all is that of `results.box`.
    """
    return objects_from(connected_parts(saliency), saliency)


def objects_from(parts: list[Part], saliency: np.ndarray) -> list[DetectedObject]:
    """Return the objects for the connected parts of a map, the largest first."""
    found = []
    for box, area, numbers, number in parts:
        inside = numbers == number
        total = saliency[box.top : box.bottom, box.left : box.right].sum(where=inside, dtype=np.int64)
        found.append(DetectedObject(box, area, int(total) / (255 * area), inside, (len(saliency), saliency.shape[1])))
    return sorted(found, key=lambda one: (-one.area, one.box))
