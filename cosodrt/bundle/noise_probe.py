"""The frame of noise with which a bundle's reference records what each graph does before its first convolution."""

import numpy as np

from cosodrt.images import Size


def noise(size: Size) -> np.ndarray:
    """Return a frame on which the smallest shift, blur or change of colour shows. It is the same on every machine."""
    return np.random.RandomState(0).randint(0, 256, (*size, 3), np.uint8)


def first_layer_key(network: str) -> str:
    """Return the name under which a reference keeps the thinned input of the network's first convolution."""
    return f"first_layer.{network}"


def thinned(planes: np.ndarray) -> np.ndarray:
    """Return every fifth row and column, which is enough to compare and takes little room."""
    return planes[..., ::5, ::5]
