"""Short clips, and a state fitted on the sample."""

import cv2
import numpy as np
import pytest
from PIL import Image

from cosodrt import sample
from cosodrt.video.sources import has_gstreamer


@pytest.fixture(scope="session")
def write_clip():
    def write(path, frames, codec="mp4v"):
        writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 10, frames[0].shape[1::-1])
        for frame in frames:
            writer.write(np.ascontiguousarray(frame[..., ::-1]))
        writer.release()
        return path

    return write


@pytest.fixture(scope="session")
def read_clip():
    def read(path):
        capture, frames = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG), []
        while (frame := capture.read()[1]) is not None:
            frames.append(frame[..., ::-1])
        return frames

    return read


@pytest.fixture(scope="session")
def state(dino, cups):
    """Fitted without the cat, which the clip shows beside the cup."""
    return dino.fit([*cups[:2], *cups[3:]])


@pytest.fixture(scope="session")
def state_file(state, tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "cup.json"
    state.save(path)
    return path


@pytest.fixture(scope="session")
def cup_mask():
    return np.array(Image.open(sample.MASKS / "cat.png").convert("L"))


@pytest.fixture(scope="session")
def clip(write_clip, cups, tmp_path_factory):
    """The cup, the cup mirrored, and a grey frame."""
    frames = [cups[2], cups[2][:, ::-1], np.full_like(cups[2], 128)]
    return write_clip(tmp_path_factory.mktemp("clip") / "cup.mp4", frames)


@pytest.fixture
def gstreamer():
    if not has_gstreamer():
        pytest.skip("needs an OpenCV with GStreamer, such as the system's python3-opencv")
