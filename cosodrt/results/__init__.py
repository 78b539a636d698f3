"""Turning a saliency map into masks, boxes, separate objects, crops, overlays, cut-outs and contact sheets.

In every function, `image` is a path, a Pillow image or an H×W×3 RGB uint8 array, and `saliency` is its H×W uint8 map,
at the size of the upright image. All arrays are NumPy arrays on the host.
"""

from cosodrt.results.arguments import ImageLike
from cosodrt.results.boxes import Box, box, mask
from cosodrt.results.cutouts import cutout
from cosodrt.results.instances import DetectedObject, objects
from cosodrt.results.pictures import MARGIN, crop, overlay
from cosodrt.results.sheets import contact_sheet, join_columns, sheet_column

__all__ = [
    "MARGIN",
    "Box",
    "DetectedObject",
    "ImageLike",
    "box",
    "contact_sheet",
    "crop",
    "cutout",
    "join_columns",
    "mask",
    "objects",
    "overlay",
    "sheet_column",
]
