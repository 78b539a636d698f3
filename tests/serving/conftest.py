import shutil

import pytest
from PIL import Image, ImageOps

from cosodrt import images, sample


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    """Eight folders with the same first image. The others differ in number, size, format and content."""
    root, files = tmp_path_factory.mktemp("groups"), images.list_images(sample.IMAGES)
    for number in range(8):
        (folder := root / f"group{number}").mkdir()
        shutil.copy(files[0], folder / "0.jpg")
        for index in range(1, 2 + number % 3):
            with Image.open(files[1 + (number + index) % 4]) as photo:
                changed = (ImageOps.mirror(photo) if number % 2 else photo).resize((90 + 7 * number, 60 + 9 * index))
            changed.save(folder / f"{index}.{'png' if index % 2 else 'jpg'}")
    return sorted(root.iterdir())
