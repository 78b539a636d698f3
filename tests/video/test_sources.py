import os
from pathlib import Path

import pytest

from cosodrt import sample
from cosodrt.errors import InputError, MissingExtraError
from cosodrt.video import VideoSource
from cosodrt.video.decoding import VideoFile
from cosodrt.video.sources import has_gstreamer


def test_a_number_is_a_camera_unless_it_is_written_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("1").touch()
    assert VideoSource.parse("1") == VideoSource.parse(1) == VideoSource("camera", 1)
    assert VideoSource.parse("./1") == VideoSource.parse(Path("1")) == VideoSource("file", str(tmp_path / "1"))


@pytest.mark.parametrize(
    "name", ["wow ! look.mp4", "take:2.mp4", "кружка 杯.MP4", "100%03d.mp4", os.fsdecode(b"caf\xe9.mp4")]
)
def test_any_name_of_a_file_opens_that_file(name, clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).symlink_to(clip)
    with VideoFile(VideoSource.parse(name)) as video:
        assert len(list(video.read())) == 3


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("absent.mp4", "does not exist"),
        ("", "is not a video"),
        (-1, "does not exist"),
        (1.5, "is a float"),
        (sample.IMAGES, "predict --state"),
        (sample.IMAGES / "cat.jpg", "predict --state"),
    ],
)
def test_what_is_no_source_is_refused(given, said):
    with pytest.raises(InputError, match=said):
        VideoSource.parse(given)


def test_a_name_that_would_crash_opencv_is_refused():
    with pytest.raises(InputError, match="not UTF-8"):
        VideoSource("pipeline", os.fsdecode(b"filesrc location=caf\xe9.mp4 ! appsink"))


def test_a_file_that_is_no_video_is_named(tmp_path):
    (path := tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"notes\.mp4, cannot be opened"), VideoFile(VideoSource.parse(path)):
        pass


def test_messages_leave_out_a_cameras_password():
    with pytest.raises(InputError, match="uridecodebin") as refusal:
        VideoSource.parse("rtsp://me:secret@camera.invalid/")
    pipeline = VideoSource("pipeline", "rtspsrc user-pw=secret ! appsink")
    assert "secret" not in f"{refusal.value} {pipeline} {pipeline!r} {pipeline.failure('fails')}"


@pytest.mark.skipif(has_gstreamer(), reason="this OpenCV has GStreamer")
def test_a_pipeline_without_gstreamer_says_where_to_get_it():
    with pytest.raises(MissingExtraError, match=r"without GStreamer.*python3-opencv"):
        VideoSource.parse(f"videotestsrc name={'x' * 300} ! appsink")


@pytest.mark.parametrize(
    ("text", "waits"),
    [
        ("filesrc location=a.h264 ! decodebin", True),
        ("uridecodebin uri=file:///a.mp4 ! videoconvert", True),
        ("videotestsrc num-buffers=5 ! videoconvert", True),
        ("videotestsrc is-live=TRUE ! videoconvert", False),
        ("nvarguscamerasrc num-buffers=5 ! nvvidconv", False),
    ],
)
def test_recordings_are_told_from_live_pipelines(text, waits):
    assert VideoSource("pipeline", text).waits_for_reader == waits


@pytest.mark.parametrize(
    "text",
    [
        'filesrc location="{}/my take[1].mp4" ! decodebin',
        "filesrc location = {}/my\\ take[1].mp4!decodebin",
        "uridecodebin uri=file://{}/my%20take%5B1%5D.mp4 ! videoconvert",
        'multifilesrc location="{}/my take?%d?.mp4" ! decodebin',
        "splitmuxsrc location={}/my*.mp4 ! decodebin",
    ],
)
def test_a_pipelines_files_are_found(text, tmp_path):
    (path := tmp_path / "my take[1].mp4").touch()
    assert path in VideoSource("pipeline", text.format(tmp_path)).files()
