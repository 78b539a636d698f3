"""Frames from a source, decoded on a thread while the last one is being marked."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cosodrt.errors import InputError
from cosodrt.images import opencv
from cosodrt.video.sources import Source

logger = logging.getLogger(__name__)
_POLL, _PATIENCE, _OPENING = 0.1, 2.0, 30.0  # seconds
_USUAL_RATE = 30.0
_WHOLE_SHARE = 0.95  # of the frames that a file announces; for some containers, that count is an estimate


class Shot(NamedTuple):
    number: int
    time: float
    pixels: np.ndarray


class Capture:
    """Holds one waiting frame. A live source replaces it with a newer one; any other waits until it is taken."""

    def __init__(self, source: Source, live: bool | None = None) -> None:
        self._cv2, self._source, self._live = opencv(), source, live
        self.rate = _USUAL_RATE
        """The source's own, if it has one, from the first frame on."""
        self._changed = threading.Condition()
        self._waiting: Shot | None = None
        self._error: Exception | None = None
        self._opened = self._ended = self._closed = False
        self._reader = threading.Thread(target=self._read, name="cosodrt-capture", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        """Only this thread touches OpenCV's capture, whose every call may block for good."""
        try:
            capture = self._source.open()
            self._opened = True
            try:
                self._read_all(capture)
            finally:
                capture.release()
        except Exception as error:  # raised again in the caller's thread
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _read_all(self, capture: Any) -> None:
        cv2 = self._cv2
        announced, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        if 0 < rate <= 1000:
            self.rate = rate
        live = not (self._source.waits or announced > 0) if self._live is None else self._live
        # This release, which Debian 12 and Ubuntu 24.04 ship, makes a quarter turn the wrong way.
        upside_down = cv2.__version__.startswith("4.6.") and capture.get(cv2.CAP_PROP_ORIENTATION_META) in (90, 270)
        count, start = 0, None
        while (pixels := capture.read()[1]) is not None:
            now = time.monotonic()
            start = start or now
            seconds = now - start if live else capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            with self._changed:
                self._changed.wait_for(lambda: live or self._waiting is None or self._closed)
                if self._closed:
                    return
                self._waiting = Shot(count, seconds, pixels[::-1, ::-1] if upside_down else pixels)
                self._changed.notify_all()
            count += 1
        if not count:
            raise self._source.failure("gave no frames")
        if self._source.kind == "camera":
            raise self._source.failure(f"stopped after {count} frames")
        if count < _WHOLE_SHARE * announced - 1:
            logger.warning(
                "The source, %s, ended after %d frames of about %d. It may be damaged or cut short.",
                *(self._source, count, announced),
            )

    def shots(self, stop: Callable[[], bool]) -> Iterator[Shot]:
        """In RGB, until the source ends or `stop` says so. It is asked even while the source is silent."""
        deadline = time.monotonic() + _OPENING
        while not stop():
            with self._changed:
                self._changed.wait_for(lambda: self._waiting is not None or self._ended, _POLL)
                shot, self._waiting, ended = self._waiting, None, self._ended
                self._changed.notify_all()
            if shot is not None:
                yield shot._replace(pixels=self._to_rgb(shot.pixels))
            elif ended:
                if self._error:
                    raise self._error
                return
            elif not self._opened and self._source.kind != "file" and time.monotonic() > deadline:
                raise self._source.failure(f"did not start in {_OPENING:g} seconds")

    def _to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[2:] != (3,):  # OpenCV passes on YUV planes, Bayer and BGRx as they come
            raise InputError(
                f"The source, {self._source}, gives frames of shape {pixels.shape}; expected three colour channels. "
                "Put 'videoconvert ! video/x-raw,format=BGR' before the appsink of a GStreamer pipeline."
            )
        return self._cv2.cvtColor(pixels, self._cv2.COLOR_BGR2RGB)

    def close(self) -> None:
        """Does not wait long for a source that has gone silent."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._reader.join(_PATIENCE)
