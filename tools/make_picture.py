"""Draw the README's picture: the sample group above the default model's maps.

Usage: python tools/make_picture.py
"""

from pathlib import Path

from PIL import Image, ImageOps

import cosodrt
from cosodrt import images, sample

HEIGHT, GAP = 180, 6


def main() -> None:
    files = images.list_images(sample.IMAGES)
    picture, left = Image.new("RGB", (2000, 2 * HEIGHT + GAP), "white"), 0
    for file, saliency in zip(files, cosodrt.load().predict(files), strict=True):
        for row, pixels in enumerate((images.read_photo(file).pixels, saliency)):
            tile = ImageOps.contain(Image.fromarray(pixels), (999, HEIGHT))
            picture.paste(tile, (left, row * (HEIGHT + GAP)))
        left += tile.width + GAP
    picture.crop((0, 0, left - GAP, picture.height)).save(Path(__file__).parents[1] / "docs/cups.jpg", quality=90)


if __name__ == "__main__":
    main()
