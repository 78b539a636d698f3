import resource

import numpy as np
import pytest

from cosodrt.errors import CosodrtError, InputError
from cosodrt.video import FrameResult, OverlayVideo
from cosodrt.video.overlay import letterbox


def marked(index=0, size=(48, 64)):
    """A red frame whose left half is the object."""
    saliency = np.zeros(size, np.uint8)
    saliency[:, : size[1] // 2] = 255
    return FrameResult(index, index / 10, 10, np.full((*size, 3), (200, 0, 0), np.uint8), saliency, False, 1.0)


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
    (path := tmp_path / "out.mp4").write_text("earlier")
    with OverlayVideo(path, [], overwrite=True):
        pass
    assert path.read_text() == "earlier"


@pytest.mark.parametrize("missing_bytes", [10, 300, 20_000])
def test_an_overlay_that_does_not_fit_the_disk_replaces_nothing(missing_bytes, tmp_path):
    """The disk fills in the stamp, in the index, or in the frames."""
    noise = np.random.default_rng(0).integers(0, 256, (20, 96, 128, 3), np.uint8)

    def record():
        with OverlayVideo(tmp_path / "out.mp4", [], overwrite=True) as overlay:
            for frame in noise:
                overlay.write(FrameResult(0, 0, 10, frame, frame[..., 0], False, 1.0))

    record()
    earlier, limits = (tmp_path / "out.mp4").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CosodrtError, match="free disk space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) - missing_bytes, limits[1]))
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
            OverlayVideo(output, [given], overwrite=True)


def test_an_overlay_replaces_only_one_of_the_same_inputs(clip, read_clip, tmp_path):
    path = tmp_path / "out.mp4"
    with pytest.raises(InputError, match="did not write it"):
        OverlayVideo(clip, [])
    for count in (3, 2):
        with OverlayVideo(path, [clip]) as overlay:
            for index in range(count):
                overlay.write(marked(index))
    assert len(read_clip(path)) == 2
    for inputs, live in (([tmp_path / "other.mp4"], False), ([clip], True), ([], False)):
        with pytest.raises(InputError, match=r"from other inputs.*--overwrite"):
            OverlayVideo(path, inputs, live=live)


def test_two_runs_never_write_one_overlay(read_clip, tmp_path):
    first, second, third = (OverlayVideo(tmp_path / "out.mp4", []) for _ in range(3))
    with first:
        first.write(marked())
        with pytest.raises(InputError, match="Another run is writing"), second:
            second.write(marked())
        first.write(marked(1))
    with pytest.raises(InputError, match="--overwrite"), third:
        third.write(marked())
    assert len(read_clip(first.path)) == 2 and list(tmp_path.iterdir()) == [first.path]


def test_an_overlay_is_what_browsers_play_and_keeps_the_frames_times(av, tmp_path):
    with OverlayVideo(tmp_path / "out.mp4", []) as overlay:
        for index in (0, 1, 5, 6):
            overlay.write(marked(index))
    with av.open(str(overlay.path)) as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.name, decoder.pix_fmt, decoder.codec_tag) == ("h264", "yuv420p", "avc1")
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 0.1, 0.5, 0.6])
        assert container.duration / av.time_base == pytest.approx(0.7)
    data = overlay.path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


def test_a_frame_of_another_shape_is_not_stretched():
    fitted = letterbox(np.full((96, 48, 3), 255, np.uint8), (48, 64))
    assert fitted.shape == (48, 64, 3)
    assert np.flatnonzero(fitted.all(axis=(0, 2))).tolist() == list(range(20, 44))


def test_unusable_outputs_are_refused_before_any_frame(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"ending in \.mp4"):
        OverlayVideo(tmp_path / "out.gif", [])
    with pytest.raises(InputError, match="is a file; expected a folder"):
        OverlayVideo(file / "out.mp4", [])
