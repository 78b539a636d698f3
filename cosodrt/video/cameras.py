"""Reading a camera or a GStreamer pipeline with OpenCV."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cosodrt.errors import InputError
from cosodrt.images import opencv
from cosodrt.video.decoding import VideoFile
from cosodrt.video.shots import Loss, Shot, plausible_rate
from cosodrt.video.sources import Source, is_video


def _is_damaged(path: Path) -> bool:
    try:
        with VideoFile(Source.parse(path)) as video:
            return any(isinstance(found, Loss) for found in video.read())
    except InputError:
        return True


class OpenCvSource:
    """Use it in a `with` block, and from one thread. Any of its calls may block for good."""

    def __init__(self, source: Source) -> None:
        self._cv2, self._source = opencv(), source

    def __enter__(self) -> "OpenCvSource":
        cv2, source = self._cv2, self._source
        self._capture = cv2.VideoCapture(source.address, cv2.CAP_V4L2 if source.kind == "camera" else cv2.CAP_GSTREAMER)
        if not self._capture.isOpened():
            raise source.failure("cannot be opened")
        self._announced_frames = self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.rate = plausible_rate(self._capture.get(cv2.CAP_PROP_FPS))
        self.is_live = not (source.waits or self._announced_frames > 0)
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.release()

    def _to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[2:] != (3,):  # OpenCV passes on YUV planes, Bayer and BGRx as they come.
            raise InputError(
                f"The source, {self._source}, gives frames of shape {pixels.shape}; expected three colour channels. "
                "Put 'videoconvert ! video/x-raw,format=BGR' before the appsink of a GStreamer pipeline."
            )
        return self._cv2.cvtColor(pixels, self._cv2.COLOR_BGR2RGB)

    def read(self) -> Iterator[Shot | Loss]:
        count = 0
        while (pixels := self._capture.read()[1]) is not None:
            seconds = 0.0 if self.is_live else self._capture.get(self._cv2.CAP_PROP_POS_MSEC) / 1000
            yield Shot(count, seconds, self._to_rgb(pixels))
            count += 1
        if count and self._source.kind == "camera":
            raise self._source.failure(f"stopped after {count} frames")
        # OpenCV does not tell a pipeline's failure from its end, and a whole recording may fall short of its announced
        # length too, as when its sound outlasts its picture. The files that the pipeline read settle which it was.
        if count < self._announced_frames and any(map(_is_damaged, filter(is_video, set(self._source.files())))):
            yield Loss(count, None)
