"""A tiny training set: bright discs and boxes on dark noise."""

import numpy as np
import pytest
from PIL import Image, ImageDraw


@pytest.fixture
def data(tmp_path):
    """Return a folder of eight images, and a folder of their masks."""
    random = np.random.default_rng(0)
    folders = tmp_path / "images", tmp_path / "masks"
    for folder in folders:
        folder.mkdir()
    for index in range(8):
        mask = Image.new("L", (72, 64))
        left, top = random.integers(4, 28, 2).tolist()
        draw = ImageDraw.Draw(mask)
        (draw.ellipse if index % 2 else draw.rectangle)((left, top, left + 32, top + 30), fill=255)
        colour = (250, 60, 40) if index % 2 else (60, 200, 250)
        pixels = np.where(np.array(mask)[..., None], colour, random.integers(0, 70, (64, 72, 3)))
        Image.fromarray(pixels.astype(np.uint8)).save(folders[0] / f"{index}.jpg")
        mask.save(folders[1] / f"{index}.png")
    return folders
