"""Reading a video stream's packets from a container with PyAV, and detecting whether the file is cut short."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cosodrt.system import extras

_MP4 = "mov,mp4,m4a,3gp,3g2,mj2"
# These containers state their duration. For most others, FFmpeg only estimates it.
_FORMATS_WITH_DURATION = {"matroska,webm", "flv", "asf", "mxf", "ogg"}
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_CUT_SHORT = re.compile("ended prematurely|partial file")
# The HEVC decoder gives only this warning when it cannot decode a slice. The NAL unit types of slices are below 32.
_UNDECODABLE_SLICE = re.compile(r"undecodable NALU: ([12]?\d|3[01])\b")
_OGG_PAGE, _OGG_LAST_PAGE_FLAG, _OGG_MOST_PAGE_BYTES = b"OggS\0", 4, 65307
_SLACK_FRAMES = 1.5  # Headers round their lengths, and not every packet says how long it lasts.


def pyav() -> Any:
    """Import PyAV, or raise an error that says which extra installs it."""
    return extras.require("av", "video", "Reading or writing a video file")


def _has_last_ogg_page(path: Path, size: int) -> bool:
    """Tell whether an Ogg file ends in the page that is flagged as its last. FFmpeg does not report its absence."""
    with path.open("rb") as file:
        file.seek(max(0, size - _OGG_MOST_PAGE_BYTES))
        _, found, page = file.read().rpartition(_OGG_PAGE)
    return bool(found and page and page[0] & _OGG_LAST_PAGE_FLAG)


class Demuxer:
    """Reads one video stream of an open container. `log` is the list in which FFmpeg's messages arrive."""

    def __init__(self, container: Any, stream: Any, log: list[tuple[int, str, str]]) -> None:
        self._av, self._container, self._stream, self._log = pyav(), container, stream, log
        self._format = container.format.name
        self.has_timestamps = not container.format.flags & self._av.format.Flags.no_timestamps.value
        """Whether the packets have timestamps. Those of an elementary stream, such as raw H.264, have none."""
        self.has_pts = self.has_timestamps and self._format != "avi"
        """Whether they have presentation timestamps. AVI has only decoding timestamps, whose order may differ."""
        self.may_have_skipped = self._format == "mxf"
        """Whether a gap in the timestamps may mean that damaged packets were skipped.

        For MXF it always may, because its demuxer skips damage silently, and an intact file has no gaps.
        """
        self._can_be_joined = bool(container.format.flags & self._av.format.Flags.ts_discont.value)
        self._ended_early = False
        self._decoder_failures = collections.deque([False, False], maxlen=2)
        self._count, self._end_byte, self._last_size = 0, 0, 1
        self._end_time = 0.0
        self._last_dts: int | None = None
        self._end_ticks = self._added_ticks = 0

    def _note_damage(self) -> None:
        self.may_have_skipped = self._format not in (_MP4, "avi")  # These two are read by their index.

    def _errors_from(self, component: str) -> list[str]:
        return [message for level, name, message in self._log if name == component and level <= self._av.logging.ERROR]

    def decoder_logged_corruption(self) -> bool:
        """Tell whether the decoder has logged an undecodable slice since the last packet was yielded."""
        return any(_UNDECODABLE_SLICE.search(message) for _, _, message in self._log)

    def _read_log(self) -> None:
        """Note the errors that the demuxer has logged, and clear the log.

        An elementary stream's format has the name of its codec, so messages under that name are the decoder's.
        """
        if self._format != self._stream.codec_context.name:
            for message in self._errors_from(self._format):
                self._ended_early |= bool(_CUT_SHORT.search(message))
                self._note_damage()
        self._log.clear()

    def _keep_times_rising(self, packet: Any) -> None:
        """Shift a packet's timestamp so that time keeps rising where two recordings were joined and it starts again."""
        went_back = None not in (packet.dts, self._last_dts) and packet.dts < self._last_dts
        if packet.dts is not None:
            self._last_dts = packet.dts
        if packet.pts is not None:
            if went_back and packet.is_keyframe and self._can_be_joined:
                self._added_ticks = self._end_ticks - packet.pts
            packet.pts += self._added_ticks
            self._end_ticks = max(self._end_ticks, packet.pts + (packet.duration or 1))

    def packets(self) -> Iterator[Any]:
        """Yield the video stream's packets, until the file ends or the demuxer fails."""
        try:
            for packet in self._container.demux():
                self._read_log()
                is_picture = packet.stream_index == self._stream.index
                self._count += is_picture and packet.dts is not None
                if not packet.size:  # The decoder would take an empty packet for the end of the file.
                    continue
                if packet.pts is not None:  # Audio counts too, as it may outlast the video in an intact file.
                    end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    self._end_time = max(self._end_time, end)
                if is_picture:
                    if packet.is_corrupt:
                        self._note_damage()
                    self._end_byte, self._last_size = (packet.pos or 0) + packet.size, packet.size
                    self._keep_times_rising(packet)
                    yield packet
                    errors = self._errors_from(self._stream.codec_context.name)
                    self._decoder_failures.append(bool(errors) or self.decoder_logged_corruption())
        except self._av.FFmpegError:
            self._ended_early = True

    def is_cut_short(self, period: float) -> bool:
        """Tell whether the file should have gone on after its last packet. `period` is the seconds between frames."""
        container, stream = self._container, self._stream
        size = max(container.size or 0, 0)  # A pipe has no size.
        if self._ended_early:
            return True
        if self._format == _MP4:
            return self._count < len(stream.index_entries)
        if self._format in ("avi", "ivf"):  # The header counts ticks, which may be shorter than frames.
            missing = (stream.frames - (self._last_dts or 0) - 1) * float(stream.time_base)
            return bool(size) and missing > period / 2
        if self._format == "mpegts":
            return all(size % length for length in _TRANSPORT_PACKET_BYTES)
        if self._format == "dv":  # All its frames have one size.
            return size % self._last_size > 0
        if self._format == "yuv4mpegpipe":  # Bytes after its last frame belong to one that was cut off.
            return self._end_byte < size
        if self._format == "ogg" and size and not _has_last_ogg_page(Path(container.name), size):
            return True
        if self._format in _FORMATS_WITH_DURATION and container.duration and self.may_have_skipped:
            # Without damage, a length beyond the last packet only means that the last frame is shown for long.
            return container.duration / self._av.time_base - self._end_time > _SLACK_FRAMES * period
        # Nothing says how long this file should be. But if the decoder failed on the last packet and not on the one
        # before it, the last packet was cut off.
        return list(self._decoder_failures) == [False, True]
