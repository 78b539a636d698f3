"""Saving a stream as a video with the object tinted. Browsers can play it: it is H.264 in 4:2:0, index first."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cosodrt import results
from cosodrt.errors import CosodrtError, InputError, MissingExtraError
from cosodrt.images import Size, opencv
from cosodrt.io.files import Drafts
from cosodrt.io.ownership import Claim, check_spares_inputs
from cosodrt.models.recipe import PathLike
from cosodrt.results.pictures import TINTS
from cosodrt.video.demuxing import pyav
from cosodrt.video.map_folder import check_writable
from cosodrt.video.streaming import FrameResult

logger = logging.getLogger(__name__)
_CONTAINERS = {".mp4": "mp4", ".mov": "mov"}
_ENCODER = "libx264"
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}  # B-frames would garble the length at uneven rates.
_TICKS_PER_SECOND = 90_000
_BT_601, _LIMITED_RANGE = 6, 1  # These are FFmpeg's constants. A player guesses the colour space unless it is stated.
_OUTLINE = (255, 255, 255)


def letterbox(picture: np.ndarray, size: Size) -> np.ndarray:
    """Scale a picture to fit `size` with the same aspect ratio, and fill the rest with black."""
    if picture.shape[:2] == size:
        return picture
    if not all(0 <= room - side <= 1 for side, room in zip(picture.shape, size, strict=False)):
        scale = min(size[0] / picture.shape[0], size[1] / picture.shape[1])
        height, width = (max(1, round(side * scale)) for side in picture.shape[:2])
        cv2 = opencv()
        picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
    canvas = np.zeros((*size, 3), np.uint8)
    top, left = (size[0] - picture.shape[0]) // 2, (size[1] - picture.shape[1]) // 2
    canvas[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return canvas


def _draw(objects: Sequence[FrameResult]) -> np.ndarray:
    """Return a frame with each of its objects tinted in a colour of its own, boxed, and named if it has a name."""
    picture = objects[0].frame
    for result, tint in zip(objects, itertools.cycle(TINTS)):
        picture = results.overlay(picture, result.map, tint)
    for result in objects:
        if box := result.box:
            opencv().rectangle(picture, (box.left, box.top), (box.right - 1, box.bottom - 1), _OUTLINE, 2)
            if result.name:
                _write_name(picture[box.top :, box.left :], result.name, max(12, len(picture) // 40))
    return picture


def _write_name(picture: np.ndarray, name: str, height: int) -> None:
    """Write a name into the top left corner of a picture."""
    corner = picture[: 2 * height, : (len(name) + 1) * height]
    label = Image.fromarray(corner)
    font = ImageFont.load_default(height)
    ImageDraw.Draw(label).text((4, 2), name, _OUTLINE, font, stroke_width=1, stroke_fill="black")
    corner[...] = label


class OverlayVideo:
    """Saves the frames as a video in which the object is tinted and has a box around it.

    Use it in a `with` block. Even if the block raises, the frames written so far become a playable video at `path`.

    An earlier overlay at `path` is replaced if it was made from the same input paths, has not been renamed, and neither
    run is live. Any other file that is not empty needs `overwrite`. The replacement happens when the block ends, and
    only if at least one frame was written and no write failed.
    """

    def __init__(
        self, path: PathLike, inputs: Iterable[PathLike], *, live: bool = False, overwrite: bool = False
    ) -> None:
        """Check that the file may be written.

        Args:
            path: The name of an .mp4 or .mov file.
            inputs: The files that it is made from, such as `VideoSource.files()`. They are never replaced.
            live: Whether the frames come from a live source, which is never the same as an earlier run's.
            overwrite: Also replace any other file.
        """
        self.path, self.frames = Path(path), 0
        if self.path.suffix.lower() not in _CONTAINERS or self.path.is_dir():
            raise InputError(
                f"The overlay is {path}; expected the name of a file ending in {' or '.join(_CONTAINERS)}."
            )
        given = list(map(Path, inputs))
        check_spares_inputs([self.path], given)
        self._claim = Claim.of(given, live=live, overwrite=overwrite)
        self._claim.check_file(self.path)
        check_writable(self.path.parent)
        self._av = pyav()
        if _ENCODER not in self._av.codecs_available:
            raise MissingExtraError(
                f"An overlay needs FFmpeg's {_ENCODER} encoder, and this PyAV was built without it. "
                "Run: pip install --force-reinstall --only-binary av av"
            )
        self._container: Any = None
        self._cleanup = ExitStack()
        self._last_tick, self._failed = -1, False
        self._waiting: list[FrameResult] = []
        """The named objects of one frame, which is drawn once they have all arrived."""

    def __enter__(self) -> "OverlayVideo":
        return self

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (self._av.FFmpegError, OSError) as error:
            self._failed = True
            raise CosodrtError(
                f"{self.path} could not be written whole ({error.strerror}), and was not kept. "
                "Check the free disk space."
            ) from error

    def _start(self, result: FrameResult) -> None:
        drafts = self._cleanup.enter_context(Drafts.for_file(self.path))
        self._claim.check_file(self.path)  # Another run may have written it since the first look.
        self._partial = drafts.hidden_path("overlay").absolute()
        self._cleanup.callback(self._partial.unlink, missing_ok=True)
        self._start_time, self._period_ticks = result.time, round(_TICKS_PER_SECOND / result.rate)
        height, width = result.map.shape
        self._size = height + height % 2, width + width % 2  # The codec takes only even sides.

        container_name = _CONTAINERS[self.path.suffix.lower()]
        self._container = self._av.open(str(self._partial), "w", container_name, options={"movflags": "+faststart"})
        self._cleanup.callback(self._close_quietly)
        rate = Fraction(result.rate).limit_denominator(1001)
        self._stream = self._container.add_stream(_ENCODER, rate=rate, options=dict(_ENCODER_OPTIONS))
        encoder = self._stream.codec_context
        encoder.height, encoder.width = self._size
        encoder.pix_fmt, encoder.colorspace, encoder.color_range = "yuv420p", _BT_601, _LIMITED_RANGE
        encoder.time_base = Fraction(1, _TICKS_PER_SECOND)

    def _close_quietly(self) -> None:
        with suppress(self._av.FFmpegError):
            self._container.close()

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            # Only the last frame lasts this long. Every other lasts until the next one starts.
            packet.duration = self._period_ticks
            self._container.mux(packet)

    def write(self, result: FrameResult) -> None:
        """Add one result of `stream` to the video.

        Frames keep their timestamps, so the video plays at the source's speed even where some were dropped or lost.
        """
        if any(result.index != other.index or result.name == other.name for other in self._waiting):
            self._add_frame()
        self._waiting.append(result)
        if result.name is None:
            self._add_frame()

    def _add_frame(self) -> None:
        objects, self._waiting = self._waiting, []
        result = objects[0]
        with self._reporting_failure():
            if self._container is None:
                self._start(result)
            frame = self._av.VideoFrame.from_ndarray(letterbox(_draw(objects), self._size), format="rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU601", dst_color_range=_LIMITED_RANGE)
            tick = round((result.time - self._start_time) * _TICKS_PER_SECOND)
            self._last_tick = tick if tick > self._last_tick else self._last_tick + self._period_ticks
            frame.pts, frame.time_base = self._last_tick, Fraction(1, _TICKS_PER_SECOND)
            self._encode(frame)
        self.frames += 1

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            if self._waiting and not self._failed:
                self._add_frame()
            if self.frames and not self._failed:
                with self._reporting_failure():
                    self._finish()
                logger.info("Wrote %s.", self.path)

    def _finish(self) -> None:
        self._encode(None)
        self._container.close()
        stamp = self._claim.stamp(self.path.name).encode()
        # The stamp goes into an MP4 box of the type "free", which players ignore.
        with self._partial.open("ab") as file:
            file.write((8 + len(stamp)).to_bytes(4, "big") + b"free" + stamp)
        self._partial.replace(self.path)
