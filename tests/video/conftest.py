"""Short clips, and a state fitted on the sample."""

import cv2
import numpy as np
import pytest
from PIL import Image

from cosodrt import sample
from cosodrt.video.sources import has_gstreamer


@pytest.fixture(scope="session", autouse=True)
def av():
    return pytest.importorskip("av")


@pytest.fixture(scope="session")
def encode_clip(av):
    """Writes a clip in any of FFmpeg's formats, at 10 frames a second unless `ticks` gives each frame's time."""

    def encode(path, frames, codec, *, ticks=None, sound_seconds=0, options=(), **settings):
        with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
            stream = container.add_stream(codec, rate=25 if codec == "dvvideo" else 10, options=dict(options))
            sound = container.add_stream("aac", rate=8000) if sound_seconds else None
            height, width = frames[0].shape[:2]
            layout = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            settings = {"width": width, "height": height, "pix_fmt": layout, "gop_size": 5} | settings
            for name, value in settings.items():
                setattr(stream.codec_context, name, value)
            colours = {"dst_colorspace": "ITU709" if settings.get("colorspace") == 1 else None}
            for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
                frame = frame.reformat(
                    format=settings["pix_fmt"], dst_color_range=settings.get("color_range"), **colours
                )
                frame.pts = tick
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
            if sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), "f4"), "fltp", "mono")
                silence.sample_rate, silence.pts = 8000, 0
                container.mux([*sound.encode(silence), *sound.encode()])
        return path

    return encode


@pytest.fixture(scope="session")
def packet_spans(av):
    """Finds the first byte and the length of each frame's packet in a clip, in the order of showing them."""

    def find(path):
        with av.open(str(path)) as container:
            packets = [packet for packet in container.demux(video=0) if packet.size]
            return [(packet.pos, packet.size) for packet in sorted(packets, key=lambda packet: packet.pts or 0)]

    return find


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
