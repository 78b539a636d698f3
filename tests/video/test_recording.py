import resource

import numpy as np
import pytest
from PIL import Image

from cosodrt.errors import CosodrtError, InputError
from cosodrt.files import MARK
from cosodrt.video import MapFolder, Marked, OverlayVideo


def marked(index=0, size=(48, 64)):
    """A red frame whose left half is the object."""
    saliency = np.zeros(size, np.uint8)
    saliency[:, : size[1] // 2] = 255
    return Marked(index, index / 10, 10, np.full((*size, 3), (200, 0, 0), np.uint8), saliency, False, 1.0)


@pytest.mark.parametrize("name", ["new/out.mp4", "out.MOV"])
def test_the_overlay_tints_the_object_in_frames_of_any_size(name, tmp_path, read_clip):
    with OverlayVideo(tmp_path / name, []) as overlay:
        for size in ((47, 63), (47, 63), (96, 128)):
            overlay.write(marked(size=size))
        assert not overlay.path.exists()
    frames = np.array(read_clip(overlay.path))
    assert frames.shape == (3, 48, 64, 3)
    np.testing.assert_allclose(frames[:, 24, 50], [(200, 0, 0)] * 3, atol=12)
    np.testing.assert_allclose(frames[:, 24, 14], [(100, 127, 60)] * 3, atol=12)
    assert list(overlay.path.parent.iterdir()) == [overlay.path]


def test_an_interrupted_overlay_is_whole(tmp_path, read_clip):
    with pytest.raises(KeyboardInterrupt), OverlayVideo(tmp_path / "out.mp4", []) as overlay:
        overlay.write(marked())
        raise KeyboardInterrupt
    assert len(read_clip(overlay.path)) == 1


def test_an_overlay_of_no_frames_replaces_nothing(tmp_path):
    (path := tmp_path / "out.mp4").write_text(MARK)
    with OverlayVideo(path, []):
        pass
    assert path.read_text() == MARK


@pytest.mark.parametrize("lost", [b"mdat", b"moov", b"stsz", b"stco"])
def test_an_overlay_that_does_not_fit_the_disk_replaces_nothing(lost, tmp_path):
    """The disk fills in the frames, or in one of the tables that follow them."""
    noise = np.random.default_rng(0).integers(0, 256, (20, 96, 128, 3), np.uint8)

    def record():
        with OverlayVideo(tmp_path / "out.mp4", []) as overlay:
            for frame in noise:
                overlay.write(Marked(0, 0, 10, frame, frame[..., 0], False, 1.0))

    record()
    earlier, limits = (tmp_path / "out.mp4").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CosodrtError, match="free disk space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (earlier.rindex(lost) + 8, limits[1]))
        try:
            record()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_an_overlay_never_replaces_an_input(tmp_path):
    (original := tmp_path / "in.mp4").touch()
    (link := tmp_path / "link.mp4").symlink_to(original)
    for output, given in ((original, original), (original, link), (link, original)):
        with pytest.raises(InputError, match="would replace the input"):
            OverlayVideo(output, [given])


def test_an_overlay_replaces_only_an_earlier_overlay(clip, read_clip, tmp_path):
    with pytest.raises(InputError, match="did not write it"):
        OverlayVideo(clip, [])
    for count in (3, 2):
        with OverlayVideo(tmp_path / "out.mp4", []) as overlay:
            for _ in range(count):
                overlay.write(marked())
    assert len(read_clip(overlay.path)) == 2


def test_unusable_outputs_are_refused_before_any_frame(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"ending in \.mp4"):
        OverlayVideo(tmp_path / "out.gif", [])
    with pytest.raises(InputError, match="not a folder"):
        OverlayVideo(file / "out.mp4", [])
    with pytest.raises(InputError, match="not a folder"):
        MapFolder(file)


def test_maps_are_named_by_index_and_never_replace_frames(tmp_path):
    path = MapFolder(tmp_path).write(marked(12))
    assert path == tmp_path / "000012.png"
    np.testing.assert_array_equal(Image.open(path), marked().map)
    with pytest.raises(InputError, match=r"000012\.png"):
        MapFolder(tmp_path)
