"""Frames from a source, decoded on a thread while the last one is being marked."""

import collections
import logging
import threading
import time
from collections.abc import Callable, Iterator

from cosodrt.errors import some
from cosodrt.video.cameras import OpenCvSource
from cosodrt.video.decoding import VideoFile
from cosodrt.video.shots import USUAL_RATE, Loss, LostFramesError, Shot
from cosodrt.video.sources import Source

logger = logging.getLogger(__name__)
_POLL, _PATIENCE, _OPENING = 0.1, 2.0, 30.0  # seconds


class Capture:
    """Holds one waiting frame. A live source replaces it with a newer one; any other waits until it is taken."""

    def __init__(self, source: Source, live: bool | None = None) -> None:
        self._source, self._live = source, live
        self._video = VideoFile(source) if source.kind == "file" else OpenCvSource(source)
        self.rate = USUAL_RATE
        """The source's own, if it has one, from the first frame on."""
        self._changed = threading.Condition()
        self._waiting: Shot | None = None
        self._losses_ahead = collections.deque[Loss]()
        self._losses_passed: list[Loss] = []
        self._error: Exception | None = None
        self._opened = self._ended = self._closed = False
        self._reader = threading.Thread(target=self._read, name="cosodrt-capture", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        """Only this thread touches the source, whose every call may block for good."""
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
            if isinstance(found, Loss):
                self._losses_ahead.append(found)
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

    def _pass_losses(self, before: float) -> None:
        """Name the lost frames up to a frame's number. The reader may be further on, where the caller never gets."""
        while self._losses_ahead and self._losses_ahead[0].first < before:
            loss = self._losses_ahead.popleft()
            if loss.frames is not None:
                logger.warning("Going on without %s of %s, which cannot be decoded.", loss, self._source)
            if self._losses_passed and (joined := self._losses_passed[-1].joined_with(loss)):
                self._losses_passed[-1] = joined
            else:
                self._losses_passed.append(loss)

    def shots(self, stop: Callable[[], bool]) -> Iterator[Shot]:
        """Yield frames until the source ends or `stop` says so. It is asked even while the source is silent."""
        deadline = time.monotonic() + _OPENING
        while not stop():
            with self._changed:
                self._changed.wait_for(lambda: self._waiting is not None or self._ended, _POLL)
                shot, self._waiting, ended = self._waiting, None, self._ended
                self._changed.notify_all()
            if shot is not None:
                self._pass_losses(shot.number)
                yield shot
            elif ended:
                if self._error:
                    raise self._error
                self._pass_losses(float("inf"))
                return
            elif not self._opened and self._source.kind != "file" and time.monotonic() > deadline:
                raise self._source.failure(f"did not start in {_OPENING:g} seconds")

    def check_nothing_was_lost(self) -> None:
        """Raise `LostFramesError` if frames are missing from the part of the source that `shots` has been through."""
        if losses := self._losses_passed:
            fault = "is cut short or damaged" if losses[-1].frames is None else "is damaged"
            raise LostFramesError(
                f"The source, {self._source}, {fault}: {some(list(map(str, losses)), 10)} could not be read. "
                "The results of the other frames are kept. For the rest, find a whole copy of the video.",
                tuple(losses),
            )

    def close(self) -> None:
        """Does not wait long for a source that has gone silent."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._reader.join(_PATIENCE)
