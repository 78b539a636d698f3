"""Decoding a source's frames on a background thread, while the model works on the previous frame."""

import collections
import logging
import threading
import time
from collections.abc import Callable, Iterator

from cosodrt.errors import first_few
from cosodrt.video.cameras import OpenCvReader
from cosodrt.video.decoding import VideoFile
from cosodrt.video.frames import DEFAULT_RATE, DecodedFrame, LostFrames, LostFramesError
from cosodrt.video.sources import VideoSource

logger = logging.getLogger(__name__)
_POLL_INTERVAL, _CLOSE_TIMEOUT, _OPEN_TIMEOUT = 0.1, 2.0, 30.0  # All three are in seconds.


class Capture:
    """Reads a source on a background thread, and buffers one frame.

    With a live source, a newer frame replaces the buffered one. With any other, the thread waits until it is taken.
    """

    def __init__(self, source: VideoSource, live: bool | None = None) -> None:
        self._source, self._live = source, live
        self._video = VideoFile(source) if source.type == "file" else OpenCvReader(source)
        self.rate = DEFAULT_RATE
        """The frames per second. It is the source's own rate, if it has one, once the first frame has arrived."""
        self._changed = threading.Condition()
        self._waiting: DecodedFrame | None = None
        self._lost_ahead = collections.deque[LostFrames]()
        self._lost_reported: list[LostFrames] = []
        self._error: Exception | None = None
        self._opened = self._ended = self._closed = False
        self._reader = threading.Thread(target=self._read, name="cosodrt-capture", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        """Open and read the source. Only this thread touches it, because any call to it may block for ever."""
        try:
            with self._video:
                self._opened, self.rate = True, self._video.rate
                self._read_all(self._video.is_live if self._live is None else self._live)
        except Exception as error:  # It is raised again in the caller's thread.
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _read_all(self, live: bool) -> None:
        start = None
        for found in self._video.read():
            if isinstance(found, LostFrames):
                self._lost_ahead.append(found)
                continue
            now = time.monotonic()
            start = start or now
            with self._changed:
                self._changed.wait_for(lambda: live or self._waiting is None or self._closed)
                if self._closed:
                    return
                self._waiting = found._replace(time=now - start) if live else found
                self._changed.notify_all()
        if start is None:
            raise self._source.failure("gave no frames")

    def _report_lost_frames(self, before: float) -> None:
        """Log and record the lost frames that come before the frame with this number.

        The reading thread may have found later ones, but those do not count if the caller stops before it reaches them.
        """
        while self._lost_ahead and self._lost_ahead[0].first < before:
            lost = self._lost_ahead.popleft()
            if lost.frames is not None:
                logger.warning("Going on without %s of %s, which cannot be decoded.", lost, self._source)
            if self._lost_reported and (joined := self._lost_reported[-1].joined_with(lost)):
                self._lost_reported[-1] = joined
            else:
                self._lost_reported.append(lost)

    def frames(self, stop: Callable[[], bool]) -> Iterator[DecodedFrame]:
        """Yield frames until the source ends or `stop` returns True. `stop` is called even while no frames arrive."""
        deadline = time.monotonic() + _OPEN_TIMEOUT
        while not stop():
            with self._changed:
                self._changed.wait_for(lambda: self._waiting is not None or self._ended, _POLL_INTERVAL)
                frame, self._waiting, ended = self._waiting, None, self._ended
                self._changed.notify_all()
            if frame is not None:
                self._report_lost_frames(frame.number)
                yield frame
            elif ended:
                if self._error:
                    raise self._error
                self._report_lost_frames(float("inf"))
                return
            elif not self._opened and self._source.type != "file" and time.monotonic() > deadline:
                raise self._source.failure(f"did not start in {_OPEN_TIMEOUT:g} seconds")

    def check_nothing_was_lost(self) -> None:
        """Raise `LostFramesError` if any are missing from the part of the source that `frames` has been through."""
        if lost_frames := self._lost_reported:
            fault = "is cut short or damaged" if lost_frames[-1].frames is None else "is damaged"
            raise LostFramesError(
                f"The source, {self._source}, {fault}: {first_few(list(map(str, lost_frames)), 10)} could not be read. "
                "The results of the other frames are kept. For the rest, find a whole copy of the video.",
                tuple(lost_frames),
            )

    def close(self) -> None:
        """Stop reading. If the thread is stuck in a call to the source, wait only a short time for it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._reader.join(_CLOSE_TIMEOUT)
