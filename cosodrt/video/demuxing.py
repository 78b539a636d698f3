"""Taking a picture's packets out of a container with PyAV, and judging whether the container was whole."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cosodrt.system import extras

_MP4 = "mov,mp4,m4a,3gp,3g2,mj2"
_STATE_THEIR_LENGTH = {"matroska,webm", "flv", "asf", "mxf", "ogg"}  # For most others, FFmpeg only guesses it.
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_CUT_SHORT = re.compile("ended prematurely|partial file")
# The HEVC decoder gives only this warning when it cannot decode a part of a picture. Such parts have types under 32.
_SPOILT_PICTURE = re.compile(r"undecodable NALU: ([12]?\d|3[01])\b")
_OGG_PAGE, _OGG_LAST_PAGE_FLAG, _OGG_MOST_PAGE_BYTES = b"OggS\0", 4, 65307
_SLACK_FRAMES = 1.5  # Headers round their lengths, and not every packet says how long it lasts.


def pyav() -> Any:
    return extras.require("av", "video", "Reading or writing a video file")


def _has_last_ogg_page(path: Path, size: int) -> bool:
    """An Ogg file marks its last page, and FFmpeg does not say when that is missing."""
    with path.open("rb") as file:
        file.seek(max(0, size - _OGG_MOST_PAGE_BYTES))
        _, found, page = file.read().rpartition(_OGG_PAGE)
    return bool(found and page and page[0] & _OGG_LAST_PAGE_FLAG)


class Demuxer:
    """Reads one video stream of an open container. `log` is the list in which FFmpeg's messages arrive."""

    def __init__(self, container: Any, stream: Any, log: list[tuple[int, str, str]]) -> None:
        self._av, self._container, self._stream, self._log = pyav(), container, stream, log
        self._format = container.format.name
        self.has_times = not container.format.flags & self._av.format.Flags.no_timestamps.value
        """A bare stream, such as raw H.264, has none."""
        self.has_show_times = self.has_times and self._format != "avi"
        """AVI stores only the times at which frames are decoded, and they may be shown in another order."""
        self.may_have_skipped = self._format == "mxf"
        """Whether a gap in the times may mean that packets have vanished. MXF hides damage, but has no other gaps."""
        self._can_be_joined = bool(container.format.flags & self._av.format.Flags.ts_discont.value)
        self._broke_off = False
        self._decoder_complained = collections.deque([False, False], maxlen=2)
        self._count, self._end_byte, self._last_size = 0, 0, 1
        self._end_time = 0.0
        self._last_dts: int | None = None
        self._end_ticks = self._added_ticks = 0

    def _note_damage(self) -> None:
        self.may_have_skipped = self._format not in (_MP4, "avi")  # These two are read by their index.

    def _errors_from(self, component: str) -> list[str]:
        return [message for level, name, message in self._log if name == component and level <= self._av.logging.ERROR]

    def decoder_spoilt_a_picture(self) -> bool:
        """Whether the decoder has said so since the last packet was handed out."""
        return any(_SPOILT_PICTURE.search(message) for _, _, message in self._log)

    def _read_log(self) -> None:
        """Look for the container's complaints. A bare stream has the name of its codec, and makes none of its own."""
        if self._format != self._stream.codec_context.name:
            for message in self._errors_from(self._format):
                self._broke_off |= bool(_CUT_SHORT.search(message))
                self._note_damage()
        self._log.clear()

    def _keep_times_rising(self, packet: Any) -> None:
        """Times start again where two recordings were joined. Move the later one to the end of the earlier."""
        went_back = None not in (packet.dts, self._last_dts) and packet.dts < self._last_dts
        if packet.dts is not None:
            self._last_dts = packet.dts
        if packet.pts is not None:
            if went_back and packet.is_keyframe and self._can_be_joined:
                self._added_ticks = self._end_ticks - packet.pts
            packet.pts += self._added_ticks
            self._end_ticks = max(self._end_ticks, packet.pts + (packet.duration or 1))

    def packets(self) -> Iterator[Any]:
        try:
            for packet in self._container.demux():
                self._read_log()
                is_picture = packet.stream_index == self._stream.index
                self._count += is_picture and packet.dts is not None
                if not packet.size:  # The decoder would take an empty packet for the end of the file.
                    continue
                if packet.pts is not None:  # The sound counts too, as it may outlast the picture in a whole file.
                    end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    self._end_time = max(self._end_time, end)
                if is_picture:
                    if packet.is_corrupt:
                        self._note_damage()
                    self._end_byte, self._last_size = (packet.pos or 0) + packet.size, packet.size
                    self._keep_times_rising(packet)
                    yield packet
                    errors = self._errors_from(self._stream.codec_context.name)
                    self._decoder_complained.append(bool(errors) or self.decoder_spoilt_a_picture())
        except self._av.FFmpegError:
            self._broke_off = True

    def is_cut_short(self, period: float) -> bool:
        """Whether the file should have gone on after its last packet. `period` is the seconds between frames."""
        container, stream = self._container, self._stream
        size = max(container.size or 0, 0)  # A pipe has none.
        if self._broke_off:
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
        if self._format in _STATE_THEIR_LENGTH and container.duration and self.may_have_skipped:
            # Without damage, a length beyond the last packet only means that the last frame is shown for long.
            return container.duration / self._av.time_base - self._end_time > _SLACK_FRAMES * period
        # Nothing says how long this file is. But if only its very last packet upset the decoder, that was cut off.
        return list(self._decoder_complained) == [False, True]
