"""Contact sheets, in Python and from `predict`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cosodrt import results
from cosodrt.errors import InputError
from cosodrt.runtime.pipeline import Maps, Prediction

GREY = np.full((20, 30, 3), 99, np.uint8)
MAP = GREY[..., 0]


def test_sheets_put_the_most_doubtful_of_the_whole_group_first(predict_colours, monkeypatch):
    monkeypatch.setattr("cosodrt.batch.running.SHEET_IMAGES", 2)
    Path("set").mkdir()
    for name, red in {"a": 200, "b": 250, "c": 20, "d": 140, "e": 100}.items():
        Image.new("RGB", (30, 20), (red, 0, 0)).save(f"set/{name}.png")
    predict_colours("set", "--sheets")
    for number, names in enumerate(("ce", "da", "b"), 1):
        files = [f"set/{name}.png" for name in reversed(names)]
        maps = [np.asarray(Image.open(file.replace("set", "out"))) for file in files]
        presence = [Image.open(file).getpixel((0, 0))[0] / 255 for file in files]
        expected = results.contact_sheet(files, maps, presence=presence)
        np.testing.assert_array_equal(Image.open(f"out/sheets/00{number}.png"), expected)


def test_the_maps_from_predict_bring_their_presence():
    maps = Maps([Prediction(index, MAP, False, presence, False) for index, presence in enumerate((0.9, 0.6))])
    columns = [results.sheet_column(GREY, MAP, "1", 0.6), results.sheet_column(GREY, MAP, "0", 0.9)]
    np.testing.assert_array_equal(results.contact_sheet([GREY, GREY], maps), np.hstack(columns))


def test_different_names_and_scores_look_different_and_a_long_name_keeps_its_ends():
    long = "x" * 200
    captions = [("鸭.jpg", 0.5), ("猫.jpg", 0.5), ("猫.jpg", 0.499), ("猫.jpg", None), ("\udce9\n", 0.5)]
    captions += [(f"{start}{long}{end}", 0.5) for start, end in ("aa", "ab", "ba")]
    assert len({results.sheet_column(GREY, MAP, *caption).tobytes() for caption in captions}) == len(captions)


def test_each_image_needs_its_name():
    with pytest.raises(InputError, match="1 names for 2 images"):
        results.contact_sheet([GREY, GREY], [MAP, MAP], names=["one"])
