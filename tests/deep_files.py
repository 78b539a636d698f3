"""Writing image files that Pillow cannot write, such as those with 16-bit colour."""

import io

import cv2
import tifffile
from PIL import PngImagePlugin

from cosodrt.images import EncodedImage


def png(samples, **chunks):
    """`samples` are grey, RGB or RGBA. Any further chunks are given by their four-letter names."""
    if samples.ndim == 3:
        samples = samples[..., [2, 1, 0, 3][: samples.shape[2]]]
    plain, added = cv2.imencode(".png", samples)[1].tobytes(), io.BytesIO()
    for name, content in chunks.items():
        PngImagePlugin.putchunk(added, name.encode(), content)
    return EncodedImage(plain[:33] + added.getvalue() + plain[33:], "deep.png")


def tiff(samples, **options):
    if samples.ndim == 3:
        options.setdefault("photometric", "rgb")
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return EncodedImage(buffer.getvalue(), "deep.tif")


def netpbm(samples, white=65535):
    header = f"P{5 if samples.ndim == 2 else 6} {samples.shape[1]} {samples.shape[0]} {white}\n"
    return EncodedImage(header.encode() + samples.astype(">u2").tobytes(), "deep.ppm")
