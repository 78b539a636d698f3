"""SAC-Net's golden input and maps."""

from functools import cache

import numpy as np
from PIL import Image

from cosodrt.models.caffe import read_caffemodel
from cosodrt.models.sacnet import from_state


@cache
def golden_network(path):
    return from_state(read_caffemodel(path), path)


def golden_input(shared):
    return np.array(Image.open(shared / "golden/input_400.png").convert("RGB"))[None]


def golden_map(shared, depth):
    return np.array(Image.open(shared / f"golden/sacnet_{depth}_0.png"))[None]


def grey_levels(logits):
    return np.round(255 / (1 + np.exp(-np.asarray(logits, np.float64))))


def assert_same_maps(logits, expected, half=False):
    """The tolerances that come with the golden maps, on each image."""
    error = np.abs(grey_levels(logits) - expected)
    assert error.max() <= (8 if half else 1)
    assert error.mean(axis=(1, 2)).max() <= 1
