"""Files with more than 8 bits a sample give the 8-bit picture, or a refusal that says how to get it."""

import io
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from cosodrt import images, sample
from cosodrt.errors import InputError
from tests.deep_files import netpbm, png, tiff

WRITERS = {
    "PNG": png,
    "TIFF": tiff,
    "big-endian TIFF": lambda samples: tiff(samples, byteorder=">"),
    "tiled TIFF": lambda samples: tiff(samples, tile=(16, 16), compression="zlib"),
    "PPM": netpbm,
}


@pytest.fixture(scope="module")
def colour(cups):
    return cups[2][::5, ::5]


@pytest.fixture(scope="module", params=["grey", "colour"])
def picture(request, colour):
    return colour if request.param == "colour" else colour[..., 0]


def with_bits(picture, bits):
    return np.rint(picture / 255 * (2**bits - 1)).astype(np.uint16)


def assert_shows(file, picture, bit_depth=None):
    expected = np.asarray(Image.fromarray(picture).convert("RGB"))
    photo = images.read_photo(file, bit_depth=bit_depth)
    assert photo.size == expected.shape[:2]
    np.testing.assert_array_equal(photo.pixels, expected)


@pytest.mark.parametrize("kind", WRITERS)
def test_16_bits_are_scaled_to_8(picture, kind):
    assert_shows(WRITERS[kind](with_bits(picture, 16)), picture)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("bits", [8, 10, 12])
def test_fewer_bits_than_declared_are_refused_until_the_depth_is_stated(picture, kind, bits):
    file = WRITERS[kind](with_bits(picture, bits))
    with pytest.raises(InputError, match=r"deep\.\w+ declares 16 bits.*--bit-depth"):
        images.read_photo(file)
    assert_shows(file, picture, bits)


@pytest.mark.parametrize("write", [png, tiff])
def test_an_opened_pillow_image_keeps_its_low_bits_too(colour, write):
    data = write(with_bits(colour, 10)).data
    np.testing.assert_array_equal(images.to_rgb(Image.open(io.BytesIO(data)), "it", 10), colour)
    with pytest.raises(InputError, match="--bit-depth"):
        images.to_rgb(Image.open(io.BytesIO(data)), "it")


def test_a_signed_tiff_has_fifteen_bits(colour):
    assert_shows(tiff(with_bits(colour[..., 0], 15).astype(np.int16)), colour[..., 0])


@given(st.integers(0, 65535))
def test_one_pixel_changes_no_other(colour, hot):
    ten, sixteen = with_bits(colour, 10), with_bits(colour, 16) // 4
    expected = images.read_photo(png(sixteen)).pixels
    ten[0, 0] = sixteen[0, 0] = hot
    np.testing.assert_array_equal(images.read_photo(png(sixteen)).pixels[1:], expected[1:])
    np.testing.assert_array_equal(images.read_photo(png(ten), bit_depth=10).pixels[1:], colour[1:])
    assert (images.read_photo(png(ten), bit_depth=10).pixels[0, 0] == round(min(hot, 1023) / 1023 * 255)).all()
    with pytest.raises(InputError, match="--bit-depth"):
        images.read_photo(png(ten))


@pytest.mark.parametrize("bit_depth", [None, 12, 16])
def test_a_netpbm_files_own_maximum_is_white(picture, bit_depth):
    assert_shows(netpbm(with_bits(picture, 10), 1023), picture, bit_depth)


def test_a_tiff_that_declares_12_bits_needs_no_option(colour):
    grey = colour[:, :40, 0]
    bits = np.unpackbits(with_bits(grey, 12).astype(">u2").view(np.uint8).reshape(-1, 2), axis=1)[:, 4:]
    # tifffile cannot pack bits by itself, so the packed bytes are saved, and the width and depth are then corrected.
    data = tiff(np.packbits(bits).reshape(len(grey), 60)).data
    for tag, old, new in ((b"\x00\x01\x04\x00", 60, 40), (b"\x02\x01\x03\x00", 8, 12)):
        data = data.replace(tag + bytes([1, 0, 0, 0, old]), tag + bytes([1, 0, 0, 0, new]), 1)
    assert_shows(images.EncodedImage(data, "packed.tif"), grey)


def test_a_picture_that_really_is_dark_can_be_read(picture):
    assert_shows(png(with_bits(picture // 20, 16)), picture // 20, 16)
    assert_shows(png(with_bits(picture * 0, 16)), picture * 0)


def test_a_stated_depth_leaves_8_bit_files_alone_and_must_hold_the_picture(picture):
    assert_shows(png(picture), picture, 10)
    with pytest.raises(InputError, match=r"values above 1023.*Raise --bit-depth"):
        images.read_photo(png(with_bits(picture, 16)), bit_depth=10)
    with pytest.raises(InputError, match="expected 8 to 16"):
        images.read_photo(png(with_bits(picture, 16)), bit_depth=17)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_files_come_upright(picture, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    expected = images.read_photo(png(picture, eXIf=exif.tobytes()[6:])).pixels
    assert_shows(png(with_bits(picture, 16), eXIf=exif.tobytes()[6:]), expected)
    assert_shows(tiff(with_bits(picture, 16), extratags=[(274, "H", 1, orientation, True)]), expected)


def test_deep_transparency_is_laid_on_white_and_does_not_count_as_dark(colour):
    layer, expected = np.zeros((*colour.shape[:2], 4), np.uint16), np.full_like(colour, 255)
    expected[:4, :4] = colour[:4, :4]
    layer[:4, :4, :3], layer[:4, :4, 3] = with_bits(colour[:4, :4], 16), 65535
    assert_shows(png(layer), expected)
    assert_shows(tiff(layer, extrasamples=["unassalpha"]), expected)
    half_covered_red = np.full((4, 4, 4), [128 * 257, 0, 0, 128 * 257], np.uint16)
    assert_shows(tiff(half_covered_red, extrasamples=["assocalpha"]), np.full((4, 4, 3), [255, 127, 127], np.uint8))


def test_deep_colour_keeps_its_profile_and_bears_long_text(colour):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    chunks = {"iCCP": b"swapped\0\0" + zlib.compress(swapped), "zTXt": b"Comment\0\0" + zlib.compress(b"x" * 3_000_000)}
    found = images.read_photo(png(with_bits(colour[..., ::-1], 16), **chunks)).pixels
    assert np.abs(found.astype(int) - colour).mean() < 0.5


def test_rare_tiff_layouts_are_read_rightly_or_refused(colour):
    def planar(bits, compression):
        return tiff(with_bits(colour, bits).transpose(2, 0, 1), planarconfig="separate", compression=compression)

    assert_shows(planar(16, "zlib"), colour)
    for file in (planar(16, None), planar(10, "zlib")):
        with pytest.raises(InputError, match="a plane for each colour"):
            images.read_photo(file, bit_depth=10)
    with pytest.raises(InputError, match="0 as white"):
        images.read_photo(tiff(with_bits(colour[..., 0], 16), photometric="miniswhite"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_a_deep_file_that_is_cut_short_is_an_error_that_names_it(colour, kind):
    data = WRITERS[kind](with_bits(colour, 16)).data
    with pytest.raises(InputError, match=r"cut\.img"):
        images.read_photo(images.EncodedImage(data[: len(data) // 2], "cut.img"))


def test_a_pillow_image_in_memory_follows_the_same_rule(colour):
    image = Image.fromarray(with_bits(colour[..., 0], 10))
    with pytest.raises(InputError, match="bit_depth"):
        images.to_rgb(image, "Frame 0")
    np.testing.assert_array_equal(images.to_rgb(image, "Frame 0", 10)[..., 0], colour[..., 0])


def test_predict_reads_a_stated_depth_for_its_pictures_too_and_resumes_only_with_the_same(cli, tiny_bundle, tmp_path):
    pixels = images.read_photo(sample.IMAGES / "cat.jpg").pixels
    (photo := tmp_path / "cat.png").write_bytes(png(np.rint(pixels * (1023 / 255)).astype(np.uint16)).data)
    command = ["predict", photo, "-o", tmp_path / "out", "--model", tiny_bundle.folder, "--device=cpu", "--cutouts"]
    refused = cli(*command)
    assert refused.returncode == 1 and "--bit-depth 10" in refused.stderr
    assert cli(*command, "--bit-depth", 10).returncode == 0
    cutout = np.asarray(Image.open(tmp_path / "out/cutouts/cat.png"))
    kept = cv2.erode(cutout[..., 3], np.ones((9, 9), np.uint8)) == 255  # Colours near the edge are estimated anew.
    assert kept.any()
    np.testing.assert_array_equal(cutout[kept][:, :3], pixels[kept])
    assert "Skipped 1" in cli(*command, "--bit-depth", 10, "--resume").stderr
    assert "Wrote 1 map" in cli(*command, "--bit-depth", 12, "--resume").stderr
