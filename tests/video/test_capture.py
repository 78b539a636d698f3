import os
import time
from contextlib import closing

import cv2
import numpy as np
import pytest

from cosodrt.errors import InputError
from cosodrt.video import LostFramesError, VideoSource
from cosodrt.video.capture import Capture


def read_frames(source, live=None):
    with closing(Capture(VideoSource.parse(source), live)) as capture:
        return list(capture.frames(lambda: False))


def ramp(count):
    return [np.full((48, 64, 3), (5 * index, 0, 255), np.uint8) for index in range(count)]


def test_a_file_gives_every_frame_in_rgb_to_a_slow_reader(write_clip, tmp_path):
    with closing(Capture(VideoSource.parse(write_clip(tmp_path / "ramp.avi", ramp(12), "MJPG")))) as capture:
        found = list(capture.frames(lambda: time.sleep(0.005)))
    assert [frame.number for frame in found] == list(range(12))
    assert [frame.time for frame in found] == pytest.approx(np.arange(12) / 10)
    np.testing.assert_allclose([frame.pixels for frame in found], ramp(12), atol=4)


def test_losses_are_named_on_the_way_and_raised_only_once_they_are_passed(encode_clip, packet_spans, tmp_path, caplog):
    path = encode_clip(tmp_path / "ramp.avi", ramp(8), "mjpeg")
    data = bytearray(path.read_bytes())
    for start, length in packet_spans(path)[3:5]:
        data[start : start + length] = bytes(length)
    path.write_bytes(data)
    with closing(Capture(VideoSource.parse(path))) as capture:
        frames = capture.frames(lambda: time.sleep(0.005))
        assert [next(frames).number for _ in range(3)] == [0, 1, 2]
        capture.check_nothing_was_lost()
        assert [frame.number for frame in frames] == [5, 6, 7]
        assert "frames 3 to 4 of" in caplog.text
        with pytest.raises(LostFramesError, match=r"ramp\.avi, is damaged: frames 3 to 4 could not be read"):
            capture.check_nothing_was_lost()


def test_a_live_source_gives_its_newest_frame(write_clip, tmp_path):
    with closing(Capture(VideoSource.parse(write_clip(tmp_path / "ramp.mp4", ramp(30))), live=True)) as capture:
        capture._reader.join()  # the caller is busy while all of them arrive
        assert [frame.number for frame in capture.frames(lambda: False)] == [29]


def test_stopping_needs_no_frame_from_a_silent_source(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    answers = iter([False, False, True])
    with closing(Capture(VideoSource.parse(pipe))) as capture, pipe.open("wb"):
        assert not list(capture.frames(lambda: next(answers)))
        assert capture._reader.is_alive()


def test_closing_early_ends_the_thread(write_clip, tmp_path):
    with closing(Capture(VideoSource.parse(write_clip(tmp_path / "ramp.mp4", ramp(30))))) as capture:
        next(capture.frames(lambda: False))
    assert not capture._reader.is_alive()


@pytest.mark.usefixtures("gstreamer")
class TestGStreamer:
    RED = "videotestsrc pattern=red num-buffers=6 ! video/x-raw,width=64,height=48"

    @pytest.mark.parametrize("ending", ["", " ! videoconvert ! appsink"])
    def test_a_pipeline_gives_rgb_with_or_without_its_sink(self, ending):
        found = read_frames(self.RED + ending)
        np.testing.assert_allclose([frame.pixels for frame in found], np.full((6, 48, 64, 3), (255, 0, 0)), atol=4)

    def test_a_live_pipeline_does_not_fall_behind(self):
        """The bar moves a pixel a frame, so a frame shows its own age."""
        text = (
            "videotestsrc is-live=true pattern=bar horizontal-speed=1 ! video/x-raw,width=640,height=8,framerate=50/1"
        )
        with closing(Capture(VideoSource.parse(text))) as capture:
            frames = capture.frames(lambda: False)
            first = next(frames)
            time.sleep(0.5)
            second = next(frames)
        moved = np.roll(first.pixels, first.number - second.number, 1)
        assert second.number > first.number + 2
        assert cv2.absdiff(moved, second.pixels).mean() < 1

    @pytest.mark.parametrize("layout", ["NV12", "BGRx"])
    def test_frames_that_are_not_bgr_are_refused(self, layout):
        with pytest.raises(InputError, match="format=BGR"):
            read_frames(f"{self.RED},format={layout} ! appsink")

    def test_a_recording_that_is_cut_short_counts_as_lost_frames(self, encode_clip, tmp_path):
        noise = np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8)
        path = encode_clip(tmp_path / "cut.mkv", noise, "mjpeg")
        source = VideoSource.parse(f"filesrc location={path} ! matroskademux ! jpegdec")
        with closing(Capture(source)) as capture:
            assert len(list(capture.frames(lambda: False))) == 20
            capture.check_nothing_was_lost()
        os.truncate(path, path.stat().st_size // 2)
        with closing(Capture(source)) as capture, pytest.raises(LostFramesError, match="cut short"):
            assert 0 < len(list(capture.frames(lambda: False))) < 20
            capture.check_nothing_was_lost()

    def test_an_unknown_element_is_reported(self, monkeypatch):
        """Some releases of OpenCV wait for such a pipeline for ever."""
        monkeypatch.setattr("cosodrt.video.capture._OPEN_TIMEOUT", 0.5)
        monkeypatch.setattr("cosodrt.video.capture._CLOSE_TIMEOUT", 0)
        with pytest.raises(InputError, match="gst-launch"):
            read_frames("nosuchelement ! videoconvert")
