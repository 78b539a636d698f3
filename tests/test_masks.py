import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image

from cosodrt import images
from cosodrt.errors import InputError
from cosodrt.images import EncodedImage
from cosodrt.masks import indented_list, pair_by_stem, read_map, read_mask
from tests.deep_files import png, tiff

SHAPE = np.tri(5, 7, dtype=bool)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return EncodedImage(buffer.getvalue(), "mask")


def painted(shape, background, foreground):
    return np.array([background, foreground], np.uint8)[shape.astype(int)]


def indexed(shape, palette):
    image = Image.fromarray(shape.astype(np.uint8))
    image.putpalette(palette)
    return image


FORMS = {
    "0/255": lambda m: saved(painted(m, 0, 255)),
    "0/1": lambda m: saved(painted(m, 0, 1)),
    "1-bit": saved,
    "16-bit": lambda m: saved(m * np.uint16(65535)),
    "16-bit 0/255": lambda m: saved(m * np.uint16(255)),
    "16-bit 0/1": lambda m: saved(m * np.uint16(1)),
    "16-bit 0/1023": lambda m: saved(m * np.uint16(1023)),
    "16-bit RGB": lambda m: png(np.dstack([m * np.uint16(65535)] * 3)),
    "16-bit RGB 0/255": lambda m: png(np.dstack([m * np.uint16(255)] * 3)),
    "16-bit RGB 0/1": lambda m: tiff(np.dstack([m * np.uint16(1)] * 3)),
    "16-bit red 0/255": lambda m: png(m[..., None] * np.uint16([255, 0, 0])),
    "16-bit RGBA 0/255": lambda m: png(m[..., None] * np.uint16([255, 255, 255, 0]) + np.uint16([0, 0, 0, 65535])),
    "16-bit white layer": lambda m: png(m[..., None] * np.uint16([0, 0, 0, 65535]) + np.uint16([65535] * 3 + [0])),
    "32-bit": lambda m: tiff(m * np.int32(255)),
    "boolean array": tiff,
    "boolean array, compressed": lambda m: tiff(m, compression="zlib", metadata=None),
    "boolean array, 0 as black": lambda m: tiff(m, photometric="minisblack"),
    "1-bit TIFF": lambda m: saved(m, "TIFF"),
    "1-bit TIFF, 0 as white": lambda m: saved(m, "TIFF", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0}),
    "float": lambda m: saved(m * np.float32(1), "TIFF"),
    "float 0/255": lambda m: saved(m * np.float32(255), "TIFF"),
    "BMP": lambda m: saved(painted(m, 0, 255), "BMP"),
    "RGB": lambda m: saved(painted(m, [0] * 3, [255] * 3)),
    "RGB 0/1": lambda m: saved(painted(m, [0] * 3, [1] * 3)),
    "orange": lambda m: saved(painted(m, [0] * 3, [200, 100, 10])),
    "RGBA": lambda m: saved(painted(m, [0, 0, 0, 255], [255] * 4)),
    "white layer": lambda m: saved(painted(m, [255, 255, 255, 0], [255] * 4)),
    "white on clear black": lambda m: saved(painted(m, [0] * 4, [255] * 4)),
    "grey and alpha": lambda m: saved(painted(m, [0, 255], [255, 255])),
    "palette": lambda m: saved(indexed(m, [0, 0, 0, 255, 255, 255])),
    "palette, white first": lambda m: saved(indexed(~m, [255, 255, 255, 0, 0, 0])),
    "palette of VOC": lambda m: saved(indexed(m, [0, 0, 0, 128, 0, 0])),
    "palette of no colours": lambda m: saved(indexed(m, [0] * 6)),
    "palette, clear background": lambda m: saved(indexed(m, [0, 0, 0, 0, 128, 0]), transparency=0),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [SHAPE, SHAPE & False, SHAPE | True], ids=["object", "empty", "full"])
def test_every_form_of_a_mask_means_the_same(form, shape):
    mask = read_mask(FORMS[form](shape))
    assert mask.dtype == np.uint8
    np.testing.assert_array_equal(mask, shape * 255)


@pytest.mark.parametrize(
    "colours",
    [([0] * 4, [0, 0, 0, 255]), ([0] * 4, [255, 255, 255, 0])],
    ids=["black layer", "unused alpha"],
)
def test_the_shape_is_found_in_whichever_channel_holds_it(colours):
    np.testing.assert_array_equal(read_mask(saved(painted(SHAPE, *colours))), SHAPE * 255)


def every_depth_and_mode(grey):
    deep, opaque = grey * np.uint16(257), np.full_like(grey, 255)
    yield from map(saved, (grey, deep, grey.astype(np.uint16), np.dstack([grey] * 3), np.dstack([grey] * 3 + [opaque])))
    yield from map(png, (np.dstack([deep] * 3), np.dstack([grey.astype(np.uint16)] * 3)))
    yield saved(grey / np.float32(255), "TIFF")


@given(arrays(np.uint8, (3, 4)))
def test_a_maps_values_survive_every_depth_and_mode(grey):
    grey[0, 0] = 255
    for file in every_depth_and_mode(grey):
        np.testing.assert_array_equal(read_map(file), grey)


def disc(radius, side=96):
    return np.hypot(*(np.indices((side, side)) - side / 2)) < radius


@given(st.integers(6, 40), st.floats(0.4, 8))
def test_a_masks_soft_edge_survives_every_depth_and_mode(radius, blur):
    grey = cv2.GaussianBlur(disc(radius) * np.uint8(255), (0, 0), min(blur, radius / 3))
    for file in every_depth_and_mode(grey):
        np.testing.assert_array_equal(read_mask(file), grey)


@given(st.integers(6, 40), st.integers(20, 100))
def test_a_jpegs_noise_is_not_taken_for_classes(radius, quality):
    file = saved(disc(radius) * np.uint8(255), "JPEG", quality=quality)
    np.testing.assert_array_equal(read_mask(file), Image.open(io.BytesIO(file.data)))


@pytest.mark.parametrize(
    "grey",
    [
        np.maximum(disc(20) * 255, disc(30) * 128),
        np.pad(np.pad(np.full((9, 9), 255), ((0, 0), (1, 0)), constant_values=64), 5),
        cv2.resize(disc(30) * np.uint8(255), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
        np.kron(cv2.resize(disc(30) * np.uint8(255), (24, 24), interpolation=cv2.INTER_AREA), np.ones((4, 4))),
        disc(30) * np.repeat([200, 255], 48),
    ],
    ids=["trimap", "one soft side", "halved", "blocky soft edge", "two instances"],
)
def test_a_few_levels_around_the_object_are_its_edge(grey):
    np.testing.assert_array_equal(read_mask(saved(grey.astype(np.uint8))), grey)


@given(st.integers(1, 254), st.integers(5, 35), st.integers(1, 8), st.booleans())
def test_a_class_inside_a_rim_to_ignore_is_refused_in_every_form(number, radius, rim, second_class):
    labels = np.where(disc(radius), number, disc(radius + rim) * 255).astype(np.uint8)
    labels[:6, :6] = 7 * second_class
    wide = np.where(labels == 255, 65535, labels.astype(np.uint16))
    for file in (*every_depth_and_mode(labels), saved(wide), png(np.dstack([wide] * 3))):
        with pytest.raises(InputError, match=r"class numbers.*object white"):
            read_mask(file)


def test_a_palette_that_colours_only_the_rim_does_not_make_it_the_object():
    image = Image.fromarray(np.where(disc(20), 15, disc(23) * 255).astype(np.uint8))
    image.putpalette([0] * 3 * 255 + [224, 224, 192])
    image.save(file := io.BytesIO(), "PNG")
    with pytest.raises(InputError, match="class numbers"):
        read_mask(images.EncodedImage(file.getvalue(), "mask.png"))


@pytest.mark.parametrize("kind", ["speck", "thin line", "ignored patch", "no background", "254 to ignore"])
def test_other_maps_of_classes_are_refused(kind):
    labels = np.zeros((40, 40), np.uint8)
    if kind == "speck":
        labels[9:12, 9:12], labels[10, 10] = 255, 15
    elif kind == "thin line":
        labels[9:12, 5:30], labels[10, 4:31] = 255, 2
    else:
        labels[:] = kind == "no background"
        labels[5:20, 5:20], labels[30:, 30:] = 15, 254 if kind == "254 to ignore" else 255
    with pytest.raises(InputError, match="pixels to ignore"):
        read_mask(saved(labels))


@pytest.mark.parametrize("bits", [10, 12])
def test_a_map_with_fewer_bits_than_its_file_needs_its_depth_stated(bits):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    file = saved(np.rint(grey / 255 * (2**bits - 1)).astype(np.uint16))
    with pytest.raises(InputError, match="--bit-depth"):
        read_map(file)
    np.testing.assert_array_equal(read_map(file, bits), grey)


def test_a_prior_with_small_values_in_16_bits_is_not_taken_for_an_8_bit_one():
    file = saved(SHAPE * np.uint16(200))
    with pytest.raises(InputError, match="--bit-depth"):
        read_map(file, as_prior=True)
    np.testing.assert_array_equal(read_map(file, 8, as_prior=True), SHAPE * 200)
    np.testing.assert_array_equal(read_map(file, 16, as_prior=True), SHAPE * 1)


def test_a_faint_map_stays_faint_and_a_binary_one_is_scaled():
    np.testing.assert_array_equal(read_map(saved(painted(SHAPE, 0, 40))), SHAPE * 40)
    np.testing.assert_array_equal(read_map(saved(painted(SHAPE, 0, 1))), SHAPE * 255)


def test_a_mask_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    np.testing.assert_array_equal(read_mask(saved(SHAPE, exif=exif)), np.rot90(SHAPE, -1) * 255)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        ([[0, 1, 2]], "class numbers"),
        ([[[0, 0, 0], [128, 0, 0], [224, 224, 192]]], "several colours"),
        ([[[68, 1, 84], [253, 231, 37]]], "several colours"),
    ],
)
def test_a_mask_with_no_clear_object_is_refused(pixels, message):
    with pytest.raises(InputError, match=message):
        read_mask(saved(np.array(pixels, np.uint8)))


def touched(folder, *names):
    folder.mkdir()
    for name in names:
        (folder / name).touch()
    return [folder / name for name in names]


def test_partners_may_differ_in_extension_case_and_unicode_form(tmp_path):
    photos = touched(tmp_path / "a", "IMG_1.JPG", "v1.2.jpg", "caf\u00e9.jpg", "x.jpg", "X.jpg")
    wanted = touched(tmp_path / "b", "img_1.png", "v1.2.BMP", "cafe\u0301.png", "x.png", "X.png", "._x.png")
    assert pair_by_stem(photos, tmp_path / "b") == wanted[:5]


def test_every_missing_ambiguous_or_shared_partner_is_listed(tmp_path):
    photos = touched(tmp_path / "a", "fine.jpg", "lost.jpg", "two.jpg", "same.jpg", "same.png")
    touched(tmp_path / "b", "fine.png", "two.png", "two.bmp", "same.png")
    with pytest.raises(InputError, match="4 of 5") as error:
        pair_by_stem(photos, tmp_path / "b")
    for part in ("lost.jpg: no mask", "two.bmp or", "same.jpg: shares", "same.png: shares"):
        assert part in str(error.value)
    with pytest.raises(InputError, match="not a folder"):
        pair_by_stem(photos, tmp_path / "c")


def test_a_long_list_says_how_much_was_left_out():
    assert indented_list(range(103)).endswith("\n  99\n  and 3 more")


def test_a_border_to_ignore_is_not_taken_for_the_object(tmp_path):
    Image.fromarray(np.array([[0, 255, 1, 1, 255, 0]], np.uint8)).save(tmp_path / "voc.png")
    with pytest.raises(InputError, match="0, 1 and 255"):
        read_mask(tmp_path / "voc.png")
