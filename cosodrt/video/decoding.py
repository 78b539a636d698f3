"""Reading a video file with PyAV, which exposes FFmpeg's errors, timestamps and display matrix."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cosodrt import images
from cosodrt.video import probing
from cosodrt.video.demuxing import Demuxer, pyav
from cosodrt.video.frames import DecodedFrame, LostFrames, plausible_rate
from cosodrt.video.sources import VideoSource
from cosodrt.video.timeline import Timeline

# This makes FFmpeg read an AVI file by its index. Otherwise it silently skips a frame with a damaged header.
_CONTAINER_OPTIONS = {"fflags": "+sortdts"}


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
        self._lacks_key_frame = False
        """Whether the decoder makes up the picture that the frames build on, because the first key frame is missing."""
        self._is_cut_off = False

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
            stack.enter_context(container)
            path = Path(container.name)
            self._start(container, log, stack.enter_context(path.open("rb")) if path.is_file() else None)
            self._close = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._close.close()

    def _start(self, container: Any, log: list[tuple[int, str, str]], file: BinaryIO | None) -> None:
        stream = self._stream = container.streams.best("video")
        cover_art = self._av.stream.Disposition.attached_pic
        if stream is None or stream.codec_context is None or stream.disposition & cover_art:
            raise self._source.failure("has no picture that can be decoded")
        decoder = self._decoder = stream.codec_context
        decoder.thread_count = 1  # On several threads, FFmpeg reports an error packets late, or misses the damage.
        decoder.options = dict(probing.DECODER_OPTIONS.get(decoder.name, {}))
        self._demuxer = Demuxer(container, stream, log, file)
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
            if not has_time and not self._demuxer.decoder_logged_corruption():
                self._timeline.note_failed_packet_without_time()
            return []

    def _look_for_unflagged_damage(self, packet: Any, is_first: bool) -> None:
        """Note the damage for which the decoder, given `packet`, neither raised an error nor flagged a frame."""
        demuxer = self._demuxer
        gave_up = demuxer.decoder_logged_corruption()
        if packet.is_keyframe:
            self._lacks_key_frame = False
        elif is_first:
            self._lacks_key_frame = demuxer.decoder_missed_key_frame()
        is_wiped = probing.is_partly_wiped(self._decoder.name, packet, demuxer.has_start_codes)
        if gave_up or is_wiped or self._lacks_key_frame:
            self._timeline.damaged = True
            if packet.pts is not None:
                self._corrupt_pts.add(packet.pts)
        if gave_up and not demuxer.has_pts:
            self._timeline.note_doubtful_packet(packet.pts)

    def _frames(self) -> Iterator[Any]:
        demuxer, timeline = self._demuxer, self._timeline
        ending = probing.HevcEnding() if self._decoder.name == "hevc" and demuxer.has_start_codes else None
        last_pts = None
        for number, packet in enumerate(demuxer.packets()):
            starts_midway = number == 0 and not packet.is_keyframe
            timeline.may_have_gaps = demuxer.may_have_skipped
            timeline.damaged |= timeline.may_have_gaps or packet.is_corrupt or starts_midway
            if number == 0 and timeline.may_have_gaps and demuxer.counts_from_zero:
                timeline.start = 0.0
            if not demuxer.has_pts:
                packet.pts = number  # The decoder copies this to the frame, which links the frame to its packet.
            frames = self._decode(packet)
            self._look_for_unflagged_damage(packet, number == 0)
            if ending:
                ending.add(bytes(packet))
            last_pts = packet.pts
            yield from frames
        self._is_cut_off = ending is not None and ending.is_cut_off()
        if self._is_cut_off and last_pts is not None:
            self._corrupt_pts.add(last_pts)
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
            packet_number = None if demuxer.has_pts else frame.pts
            if (position := timeline.locate(self._seconds(ticks), packet_number)) is None:
                continue
            if lost := position.lost_before + is_corrupt:
                yield LostFrames(position.number - position.lost_before, lost)
            if not is_corrupt:
                yield DecodedFrame(position.number, position.time, self._pixels(frame))
        if self._is_cut_off or demuxer.is_cut_short(1 / self.rate):
            yield LostFrames(timeline.count, None)
        elif lost := timeline.lost_at_end():
            yield LostFrames(timeline.count, lost)
