"""Reading a camera or a GStreamer pipeline with OpenCV."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cosodrt.errors import InputError
from cosodrt.images import opencv
from cosodrt.video.decoding import VideoFile
from cosodrt.video.frames import DecodedFrame, LostFrames, plausible_rate
from cosodrt.video.sources import VideoSource, is_video


def _is_damaged(path: Path) -> bool:
    """Decode a whole video file, and tell whether any of it is unreadable."""
    try:
        with VideoFile(VideoSource.parse(path)) as video:
            return any(isinstance(found, LostFrames) for found in video.read())
    except InputError:
        return True


class OpenCvReader:
    """Reads a camera or a GStreamer pipeline.

    Use it in a `with` block, and from one thread. Any of its calls may block for ever.
    """

    def __init__(self, source: VideoSource) -> None:
        self._cv2, self._source = opencv(), source

    def __enter__(self) -> "OpenCvReader":
        cv2, source = self._cv2, self._source
        self._capture = cv2.VideoCapture(source.address, cv2.CAP_V4L2 if source.type == "camera" else cv2.CAP_GSTREAMER)
        if not self._capture.isOpened():
            raise source.failure("cannot be opened")
        self._announced_frames = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.rate = plausible_rate(self._capture.get(cv2.CAP_PROP_FPS))
        self.is_live = not (source.waits_for_reader or self._announced_frames > 0)
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.release()

    def _to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[2:] != (3,):  # OpenCV passes YUV planes, Bayer and BGRx on without converting them.
            raise InputError(
                f"The source, {self._source}, gives frames of shape {pixels.shape}; expected three colour channels. "
                "Put 'videoconvert ! video/x-raw,format=BGR' before the appsink of a GStreamer pipeline."
            )
        return self._cv2.cvtColor(pixels, self._cv2.COLOR_BGR2RGB)

    def read(self) -> Iterator[DecodedFrame | LostFrames]:
        """Yield the frames until the source ends, and then a `LostFrames` if a damaged file ended it early."""
        count = 0
        while (pixels := self._capture.read()[1]) is not None:
            seconds = 0.0 if self.is_live else self._capture.get(self._cv2.CAP_PROP_POS_MSEC) / 1000
            yield DecodedFrame(count, seconds, self._to_rgb(pixels))
            count += 1
        if count and self._source.type == "camera":
            raise self._source.failure(f"stopped after {count} frames")
        # OpenCV does not tell a pipeline's failure from its end. An undamaged recording may also have fewer frames than
        # it announces, as when its audio outlasts its video. So the files that the pipeline read are checked for
        # damage.
        if count < self._announced_frames and any(map(_is_damaged, filter(is_video, set(self._source.files())))):
            yield LostFrames(count, None)
