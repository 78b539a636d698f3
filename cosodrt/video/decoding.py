"""Reading a video file with PyAV, which shows FFmpeg's errors, times and display matrix."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from cosodrt import images
from cosodrt.video.demuxing import Demuxer, pyav
from cosodrt.video.shots import Loss, Shot, plausible_rate
from cosodrt.video.sources import Source
from cosodrt.video.timeline import Timeline

# This makes FFmpeg read an AVI file by its index. Otherwise it passes over a frame with a damaged header in silence.
_CONTAINER_OPTIONS = {"fflags": "+sortdts"}
# Most decoders mark a frame that they had to patch up. The Motion JPEG decoder does not, but it can be told to fail.
_DECODER_OPTIONS = {"mjpeg": {"err_detect": "explode"}}


def upright(pixels: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    """Turn and mirror a picture as its display matrix says, to the nearest quarter turn.

    The matrix shows the stored pixel (x, y) at (a·x + c·y, b·x + d·y).
    """
    if matrix is None:
        return pixels
    a, b, _, c, d = matrix[:5].tolist()
    if abs(b) + abs(c) > abs(a) + abs(d):
        pixels, a, d = pixels.transpose(1, 0, 2), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


class VideoFile:
    """Use it in a `with` block, and from one thread, because FFmpeg's messages are gathered by thread."""

    is_live = False

    def __init__(self, source: Source) -> None:
        self._av, self._source = pyav(), source
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._layout: tuple[int, int, int] | None = None
        self._matrix: np.ndarray | None = None
        self._spoilt: set[int] = set()
        """The times of the frames that the decoder could not finish, but does not mark."""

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
        start = self._seconds(stream.start_time) if self._demuxer.has_show_times else None
        self._timeline = Timeline(1 / self.rate, start)

    def _seconds(self, ticks: int | None) -> float | None:
        return None if ticks is None else ticks * float(self._stream.time_base)

    def _decode(self, packet: Any) -> list[Any]:
        """Decode one packet, or drain the decoder if it is None."""
        has_time = packet is not None and packet.pts is not None and self._demuxer.has_show_times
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
            if not self._demuxer.has_show_times:
                packet.pts = number  # The decoder copies it to the frame, which tells whose frame it is.
            frames = self._decode(packet)
            if packet.pts is not None and self._demuxer.decoder_spoilt_a_picture():
                self._spoilt.add(packet.pts)
            yield from frames
        yield from self._decode(None)

    def _pixels(self, frame: Any) -> np.ndarray:
        # PyAV frees a frame late once its side data has been looked at, so the matrix is read only upon a change.
        if (layout := (frame.height, frame.width, frame.rotation)) != self._layout:
            images.check_pixel_count(layout[:2], f"A frame of {self._source}")
            matrix = frame.side_data.get("DISPLAYMATRIX")
            self._layout, self._matrix = layout, None if matrix is None else np.frombuffer(bytes(matrix), np.int32)
        try:
            rgb = self._reformatter.reformat(frame, format="rgb24", src_color_range=frame.color_range)
        except self._av.FFmpegError as error:
            raise self._source.failure(f"has colours that cannot be converted to RGB ({error.strerror})") from error
        return np.ascontiguousarray(upright(rgb.to_ndarray(), self._matrix))

    def read(self) -> Iterator[Shot | Loss]:
        """Yield every frame that is whole, each at its own size, and a `Loss` in the place of those that are not."""
        demuxer, timeline = self._demuxer, self._timeline
        for frame in self._frames():
            is_corrupt = frame.is_corrupt or frame.pts in self._spoilt
            timeline.damaged |= is_corrupt
            ticks = frame.pts if demuxer.has_show_times else frame.dts if demuxer.has_times else None
            if (place := timeline.place(self._seconds(ticks))) is None:
                continue
            if lost := place.lost_before + is_corrupt:
                yield Loss(place.number - place.lost_before, lost)
            if not is_corrupt:
                yield Shot(place.number, place.time, self._pixels(frame))
        if demuxer.is_cut_short(1 / self.rate):
            yield Loss(timeline.count, None)
        elif lost := timeline.lost_at_end():
            yield Loss(timeline.count, lost)
