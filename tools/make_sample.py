"""Compose the sample group in cosodrt/sample from photographs that scikit-image ships.

Usage: python tools/make_sample.py
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from skimage import data

OUT = Path(__file__).parents[1] / "cosodrt" / "sample"
Box = tuple[int, int, int, int]


def cut_out(photo: np.ndarray, *ellipses: Box) -> Image.Image:
    """Return the part of a photograph that lies inside the ellipses, with a soft, transparent edge."""
    image = Image.fromarray(photo)
    shape = Image.new("L", image.size)
    for ellipse in ellipses:
        ImageDraw.Draw(shape).ellipse(ellipse, 255)
    image.putalpha(shape.filter(ImageFilter.GaussianBlur(1.5)))
    return image.crop(shape.getbbox())


def tinted(texture: np.ndarray, dark: str, light: str, size: tuple[int, int]) -> Image.Image:
    """Return a grey texture at this size, coloured from `dark` to `light`."""
    return ImageOps.fit(ImageOps.colorize(Image.fromarray(texture), dark, light), size)


def place(scene: Image.Image, item: Image.Image, left: int, top: int, width: int, angle: float = 0) -> Image.Image:
    """Paste `item` into `scene`, and return its mask there."""
    item = ImageOps.contain(item.rotate(angle, Image.Resampling.BICUBIC, expand=True), (width, 999))
    scene.paste(item, (left, top), item)
    mask = Image.new("L", scene.size)
    mask.paste(item.getchannel("A"), (left, top))
    return mask.convert("1", dither=Image.Dither.NONE)


def main() -> None:
    cup = cut_out(data.coffee(), (77, 66, 479, 386), (173, 18, 408, 208))
    cat = cut_out(data.chelsea(), (40, 0, 370, 298))
    badge = cut_out(data.astronaut(), (133, 348, 209, 424))
    lawn = tinted(data.grass(), "#16300e", "#9cc46a", (400, 300))
    wall = tinted(data.brick(), "#70747c", "#e8e8e0", (400, 300))
    gravel = tinted(data.gravel(), "#5a554a", "#d8d0bc", (300, 400))
    launch = ImageOps.fit(Image.fromarray(data.rocket()), (400, 268))
    portrait = Image.fromarray(data.astronaut()).resize((360, 360))
    place(lawn, cat, 225, 30, 155)
    place(wall, badge, 30, 60, 130)
    scenes = {
        "astronaut": (portrait, place(portrait, cup, 205, 215, 150)),
        "badge": (wall, place(wall, ImageOps.mirror(cup), 195, 80, 200, -10)),
        "cat": (lawn, place(lawn, cup, 10, 100, 195, 8)),
        "gravel": (gravel, place(gravel, cup, 35, 100, 240, 15)),
        "rocket": (launch, place(launch, ImageOps.mirror(cup), 30, 110, 140)),
    }
    for name, (scene, mask) in scenes.items():
        scene.save(OUT / "cups" / f"{name}.jpg", quality=88)
        mask.save(OUT / "masks" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
