"""Files as people save them give the pixels of the clean image, upright."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from cosodrt import images
from cosodrt.errors import InputError, MissingExtraError
from cosodrt.io import colours
from cosodrt.runtime.devices.cpu import downscale_frame

TURN = Image.Transpose
STORED_AS = {2: TURN.FLIP_LEFT_RIGHT, 3: TURN.ROTATE_180, 4: TURN.FLIP_TOP_BOTTOM, 5: TURN.TRANSPOSE}
STORED_AS |= {6: TURN.ROTATE_90, 7: TURN.TRANSVERSE, 8: TURN.ROTATE_270}


@pytest.fixture(scope="module")
def clean(cups):
    return Image.fromarray(cups[4])


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return images.EncodedImage(buffer.getvalue(), "photo.jpg")


def error(found, expected):
    return np.abs(found.astype(int) - np.asarray(expected)).mean()


@pytest.mark.parametrize(
    ("mode", "kind", "options", "allowed"),
    [
        ("RGB", "JPEG", {"progressive": True, "quality": 95}, 1.5),
        ("CMYK", "JPEG", {"quality": 95}, 1.5),
        ("RGBA", "PNG", {}, 0),
        ("P", "PNG", {}, 0),
        ("L", "PNG", {}, 0),
        ("LA", "PNG", {}, 0),
        ("1", "PNG", {}, 0),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}, 0),
        ("CMYK", "TIFF", {}, 0),
        ("RGB", "BMP", {}, 0),
    ],
)
def test_formats_and_modes(clean, mode, kind, options, allowed):
    image = clean.convert(mode)
    assert error(images.read_photo(saved(image, kind, **options)).pixels, image.convert("RGB")) <= allowed


@pytest.mark.parametrize("needed", [None, (64, 64), (32, 32), (16, 16)])
@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("RGB", {"progressive": True}), ("RGB", {"subsampling": 0}), ("RGB", {"keep_rgb": True}), ("L", {})],
)
def test_a_jpeg_has_the_same_pixels_whichever_library_decodes_it(clean, mode, options, needed):
    """Bytes after its end, as phones append, send a JPEG to Pillow instead of OpenCV."""
    plain = saved(clean.crop((0, 0, 397, 263)).convert(mode), "JPEG", **options)
    found = images.read_photo(plain, needed)
    expected = images.read_photo(images.EncodedImage(plain.data + b"a short film", "motion.jpg"), needed)
    assert found.size == expected.size == (263, 397)
    np.testing.assert_array_equal(found.pixels, expected.pixels)


@pytest.mark.parametrize("kind", ["text", "compressed text", "compressed XMP"])
def test_megabytes_of_text_do_not_spoil_a_png(clean, kind, tmp_path):
    info, history = PngImagePlugin.PngInfo(), "<rdf:li>x</rdf:li>" * 200_000
    if kind == "compressed XMP":
        info.add_itxt("XML:com.adobe.xmp", history, zip=True)
    else:
        info.add_text("Comment", history, zip=kind != "text")
    clean.save(tmp_path / "download", "PNG", pnginfo=info)
    np.testing.assert_array_equal(images.read_photo(*images.list_images(tmp_path)).pixels, clean)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_a_large_image_is_converted_in_bands_to_the_same_pixels(clean, mode, monkeypatch):
    image = clean.convert(mode)
    if mode == "P":
        image.info["transparency"] = image.getpixel((0, 0))
    expected = images.to_rgb(image, "photo")
    monkeypatch.setattr(colours, "_BAND_PIXELS", 7 * image.width)
    np.testing.assert_array_equal(images.to_rgb(image, "photo"), expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_colour_profile_is_applied_unless_it_is_srgb_or_broken(clean, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    stored = Image.fromarray(np.asarray(clean)[..., ::-1]).convert(mode)
    assert error(images.read_photo(saved(stored, "PNG", icc_profile=swapped)).pixels, clean) < 0.5
    for profile in (srgb, b"rubbish"):
        assert error(images.read_photo(saved(clean.convert(mode), "PNG", icc_profile=profile)).pixels, clean) == 0


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK", "P"])
def test_an_uncompressed_tiff_on_its_side(clean, mode, tmp_path):
    image = clean.convert(mode)
    image.transpose(STORED_AS[6]).save(tmp_path / "side.tif", tiffinfo={ExifTags.Base.Orientation: 6})
    np.testing.assert_array_equal(images.read_photo(tmp_path / "side.tif").pixels, image.convert("RGB"))


@given(st.sampled_from([(), (3,), (4,)]), st.integers(1, 9), st.integers(1, 9))
def test_a_written_png_holds_its_pixels_and_our_name(channels, height, width):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, *channels), np.uint8)
    with Image.open(io.BytesIO(images.encode_png(pixels[::-1]))) as written:
        assert written.info["Software"] == "cosodrt"
        np.testing.assert_array_equal(written, pixels[::-1])


def test_a_huge_image_is_narrowed_while_it_is_read_and_downscales_to_the_same_pixels(clean, monkeypatch):
    monkeypatch.setattr(images, "_HUGE_PIXELS", 1000)
    monkeypatch.setattr(colours, "_BAND_PIXELS", 7 * clean.width)
    photo = images.read_photo(saved(clean, "PNG"), (32, 48))
    assert (photo.size, photo.pixels.shape) == ((clean.height, clean.width), (clean.height, 96, 3))
    found, expected = (downscale_frame(np.asarray(pixels), (32, 48)) for pixels in (photo.pixels, clean))
    assert np.abs(found.astype(int) - expected).max() <= 1


def test_a_side_that_no_png_can_have_is_refused():
    with pytest.raises(InputError, match="1,000,000 a side"):
        images.read_photo(saved(Image.new("L", (1_000_001, 1)), "BMP"))


def test_transparent_parts_are_white(clean):
    image = clean.convert("RGBA")
    image.paste((255, 0, 0, 0), (0, 0, 50, 50))
    assert (images.read_photo(saved(image, "PNG")).pixels[:50, :50] == 255).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("needed", [None, (32, 32)])
def test_every_orientation_comes_upright(clean, orientation, kind, needed):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = clean.transpose(STORED_AS[orientation]) if orientation > 1 else clean
    photo = images.read_photo(saved(stored, kind, exif=exif, **({} if kind == "TIFF" else {"quality": 95})), needed)
    assert photo.size == (clean.height, clean.width)
    assert images.upright_size(saved(stored, kind, exif=exif)) == photo.size
    assert (photo.pixels.shape[:2] != photo.size) == (kind == "JPEG" and needed is not None)
    assert error(downscale_frame(photo.pixels, (32, 32)), downscale_frame(np.asarray(clean), (32, 32))) < 1.5


def test_odd_metadata_does_not_spoil_a_photograph(clean):
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    text_for_a_number = struct.pack("<HHI4s", 0x011A, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_for_a_number + bytes(4)
    photo = images.read_photo(saved(clean.transpose(TURN.ROTATE_90), "JPEG", exif=exif, quality=95))
    assert error(photo.pixels, clean) < 1.5
    assert error(images.read_photo(saved(clean, "PNG", exif=b"Exif\0\0rubbish")).pixels, clean) == 0


def test_heic_is_read_with_its_extra(clean):
    pytest.importorskip("pillow_heif").register_heif_opener()
    assert error(images.read_photo(saved(clean, "HEIF", quality=95)).pixels, clean) < 3


def test_heic_is_refused_by_name_without_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(images, "_formats", lambda: ["JPEG"])
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))
    with pytest.raises(MissingExtraError, match=r"IMG_1\.HEIC needs the 'heic' extra"):
        images.read_photo(*images.list_images(tmp_path))


@pytest.mark.parametrize("side", [13_000, 30_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    data = bytearray(saved(Image.new("RGB", (1, 1)), "PNG").data)
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match=r"huge\.png .*160 megapixels"):
        images.read_photo(images.EncodedImage(bytes(data), "huge.png"))


@given(share=st.floats(0, 0.9), kind=st.sampled_from(["JPEG", "PNG", "WEBP", "BMP"]))
def test_a_truncated_file_is_an_error_that_names_it(clean, share, kind):
    data = saved(clean.reduce(4), kind).data
    with pytest.raises(InputError, match=r"cut\.jpg"):
        images.read_photo(images.EncodedImage(data[: int(share * len(data))], "cut.jpg"))


def test_listing_passes_over_what_is_no_photograph(tmp_path):
    wanted = ["A.JPG", "b.v2.jpeg", "broken.png", "ü 猫.webp"]
    for name in [*wanted, "Thumbs.db", ".DS_Store", "._A.JPG", "notes.txt"]:
        (tmp_path / name).touch()
    (tmp_path / "broken.png").unlink()
    (tmp_path / "broken.png").symlink_to("nowhere")
    (tmp_path / "folder.jpg").mkdir()
    assert [path.name for path in images.list_images(tmp_path)] == wanted


def test_listing_knows_a_photograph_with_an_odd_name_and_names_raw_files(clean, tmp_path, caplog):
    for name in ("download", "photo.jpg_large", "raw.DNG"):
        clean.save(tmp_path / name, "JPEG")
    assert [path.name for path in images.list_images(tmp_path)] == ["download", "photo.jpg_large"]
    assert "raw.DNG" in caplog.text
