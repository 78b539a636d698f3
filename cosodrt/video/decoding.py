"""Reading a video file with PyAV, which exposes FFmpeg's errors, timestamps and display matrix."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from cosodrt import images
from cosodrt.video.demuxing import Demuxer, pyav
from cosodrt.video.frames import DecodedFrame, LostFrames, plausible_rate
from cosodrt.video.sources import VideoSource
from cosodrt.video.timeline import Timeline

# This makes FFmpeg read an AVI file by its index. Otherwise it silently skips a frame with a damaged header.
_CONTAINER_OPTIONS = {"fflags": "+sortdts"}
# Most decoders flag a frame in which they concealed errors. The Motion JPEG decoder does not, but it can be told to
# fail.
_DECODER_OPTIONS = {"mjpeg": {"err_detect": "explode"}}


def upright(pixels: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    """Rotate and mirror a picture as its display matrix says, to the nearest quarter turn.

    The matrix shows the stored pixel (x, y) at (a·x + c·y, b·x + d·y).
    """
    if matrix is None:
        return pixels
    a, b, _, c, d = matrix[:5].tolist()
    if abs(b) + abs(c) > abs(a) + abs(d):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


class VideoFile:
    """Decodes a video file, and reports the frames that it cannot decode.

    Use it in a `with` block, and from one thread, because PyAV captures FFmpeg's log separately for each thread.
    """

    is_live = False

    def __init__(self, source: VideoSource) -> None:
        self._av, self._source = pyav(), source
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._layout: tuple[int, int, int] | None = None
        self._matrix: np.ndarray | None = None
        self._corrupt_pts: set[int] = set()
        """The timestamps of the frames that the decoder could not finish, but does not flag as corrupt."""

    def __enter__(self) -> "VideoFile":
        av = self._av
        # Some damage shows only in FFmpeg's log, which PyAV discards by default.
        av.logging.set_level(max(av.logging.get_level() or 0, av.logging.WARNING))
        av.logging.set_skip_repeated(False)
        with ExitStack() as stack:
            log = stack.enter_context(av.logging.Capture())
            try:
                container = av.open(str(self._source.address), container_options=_CONTAINER_OPTIONS)
            except av.FFmpegError as error:
                raise self._source.failure(f"cannot be opened ({error.strerror})") from error
            self._start(stack.enter_context(container), log)
            self._close = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._close.close()

    def _start(self, container: Any, log: list[tuple[int, str, str]]) -> None:
        stream = self._stream = container.streams.best("video")
        cover_art = self._av.stream.Disposition.attached_pic
        if stream is None or stream.codec_context is None or stream.disposition & cover_art:
            raise self._source.failure("has no picture that can be decoded")
        decoder = self._decoder = stream.codec_context
        decoder.thread_count = 1  # On several threads, FFmpeg reports an error packets late, or misses the damage.
        decoder.options = dict(_DECODER_OPTIONS.get(decoder.name, {}))
        self._demuxer = Demuxer(container, stream, log)
        self.rate = plausible_rate(stream.guessed_rate or decoder.framerate)
        start = self._seconds(stream.start_time) if self._demuxer.has_pts else None
        self._timeline = Timeline(1 / self.rate, start)

    def _seconds(self, ticks: int | None) -> float | None:
        return None if ticks is None else ticks * float(self._stream.time_base)

    def _decode(self, packet: Any) -> list[Any]:
        """Decode one packet, or drain the decoder if it is None."""
        has_time = packet is not None and packet.pts is not None and self._demuxer.has_pts
        # A trimmed clip starts with packets that later frames refer to, but that are not meant to be shown.
        if has_time and not packet.is_discard and packet.pts >= (self._stream.start_time or 0):
            self._timeline.expect(packet.pts * float(self._stream.time_base))
        try:
            return self._decoder.decode(packet)
        except self._av.FFmpegError:
            self._timeline.damaged = True
            if not has_time:
                self._timeline.note_failed_packet_without_time()
            return []

    def _frames(self) -> Iterator[Any]:
        timeline = self._timeline
        for number, packet in enumerate(self._demuxer.packets()):
            starts_midway = number == 0 and not packet.is_keyframe
            timeline.may_have_gaps = self._demuxer.may_have_skipped
            timeline.damaged |= timeline.may_have_gaps or packet.is_corrupt or starts_midway
            if not self._demuxer.has_pts:
                packet.pts = number  # The decoder copies this to the frame, which links the frame to its packet.
            frames = self._decode(packet)
            if packet.pts is not None and self._demuxer.decoder_logged_corruption():
                self._corrupt_pts.add(packet.pts)
            yield from frames
        yield from self._decode(None)

    def _pixels(self, frame: Any) -> np.ndarray:
        # PyAV frees a frame late once its side data has been read, so the matrix is read only when the layout changes.
        if (layout := (frame.height, frame.width, frame.rotation)) != self._layout:
            images.check_pixel_count(layout[:2], f"A frame of {self._source}")
            matrix = frame.side_data.get("DISPLAYMATRIX")
            self._layout, self._matrix = layout, None if matrix is None else np.frombuffer(bytes(matrix), np.int32)
        try:
            rgb = self._reformatter.reformat(frame, format="rgb24", src_color_range=frame.color_range)
        except self._av.FFmpegError as error:
            raise self._source.failure(f"has colours that cannot be converted to RGB ({error.strerror})") from error
        return np.ascontiguousarray(upright(rgb.to_ndarray(), self._matrix))

    def read(self) -> Iterator[DecodedFrame | LostFrames]:
        """Yield every intact frame, each at its own size, and a `LostFrames` in the place of the damaged ones."""
        demuxer, timeline = self._demuxer, self._timeline
        for frame in self._frames():
            is_corrupt = frame.is_corrupt or frame.pts in self._corrupt_pts
            timeline.damaged |= is_corrupt
            ticks = frame.pts if demuxer.has_pts else frame.dts if demuxer.has_timestamps else None
            if (position := timeline.locate(self._seconds(ticks))) is None:
                continue
            if lost := position.lost_before + is_corrupt:
                yield LostFrames(position.number - position.lost_before, lost)
            if not is_corrupt:
                yield DecodedFrame(position.number, position.time, self._pixels(frame))
        if demuxer.is_cut_short(1 / self.rate):
            yield LostFrames(timeline.count, None)
        elif lost := timeline.lost_at_end():
            yield LostFrames(timeline.count, lost)
