"""Reading a video stream's packets from a container with PyAV, and detecting whether the file is cut short."""

import collections
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from cosodrt.system import extras
from cosodrt.video import structure

_MP4 = "mov,mp4,m4a,3gp,3g2,mj2"
# These containers state their duration. For most others, FFmpeg only estimates it.
_FORMATS_WITH_DURATION = {"matroska,webm", "flv", "asf", "mxf", "ogg"}
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_CUT_SHORT = re.compile("ended prematurely|partial file")
# The HEVC decoder gives only this warning when it cannot decode a slice. The NAL unit types of slices are below 32.
_UNDECODABLE_SLICE = re.compile(r"undecodable NALU: ([12]?\d|3[01])\b")
# The decoders of MPEG-1 to MPEG-4, H.263 and WMV log this, and then build their frames on a grey picture.
_NO_KEY_FRAME = "first frame is no keyframe"
_SLACK_FRAMES = 1.5  # Headers round their lengths, and not every packet says how long it lasts.


def pyav() -> Any:
    """Import PyAV, or raise an error that says which extra installs it."""
    return extras.require("av", "video", "Reading or writing a video file")


class Demuxer:
    """Reads one video stream of an open container.

    `log` is the list in which FFmpeg's messages arrive. `file` is the container's file, opened a second time, or None
    if it can be read only once, as a pipe can.
    """

    def __init__(self, container: Any, stream: Any, log: list[tuple[int, str, str]], file: BinaryIO | None) -> None:
        self._av, self._container, self._stream, self._log = pyav(), container, stream, log
        self._format, self._file = container.format.name, file
        self.has_timestamps = not container.format.flags & self._av.format.Flags.no_timestamps.value
        """Whether the packets have timestamps. Those of an elementary stream, such as raw H.264, have none."""
        self.has_pts = self.has_timestamps and self._format != "avi"
        """Whether they have presentation timestamps. AVI has only decoding timestamps, whose order may differ."""
        self.may_have_skipped = self._format == "mxf"
        """Whether a gap in the timestamps may mean that damaged packets were skipped.

        For MXF it always may, because its demuxer skips damage silently, and an intact file has no gaps.
        """
        self.counts_from_zero = self._format == "asf"
        """Whether the timestamps start at 0, so that they show how many frames were skipped before the first."""
        self.has_start_codes = self._format in ("h264", "hevc", "mpegts", "mpeg")
        """Whether a frame simply runs up to the next start code, so that nothing says how long it should be."""
        self._asf_packets = structure.asf_packets(file) if file and self._format == "asf" else range(0)
        """The positions of the packets that have not been checked yet."""
        self._stated_bytes = self._asf_packets.stop
        self._can_be_joined = bool(container.format.flags & self._av.format.Flags.ts_discont.value)
        self._ended_early = False
        self._decoder_failures = collections.deque([False, False], maxlen=2)
        self._count, self._end_byte, self._last_size = 0, 0, 1
        self._end_time = 0.0
        self._last_dts: int | None = None
        self._end_ticks = self._added_ticks = 0

    def _note_damage(self) -> None:
        self.may_have_skipped = self._format not in (_MP4, "avi")  # These two are read by their index.

    def _look_for_wiped_packets(self, up_to_byte: int) -> None:
        """Note the container's packets that zeros have replaced, which the ASF demuxer skips silently."""
        unchecked = self._asf_packets
        reached = range(unchecked.start, min(unchecked.stop, up_to_byte + 1), unchecked.step)
        self._asf_packets = unchecked[len(reached) :]
        if self._file and structure.has_wiped_asf_packet(self._file, reached):
            self._note_damage()

    def _errors_from(self, component: str) -> list[str]:
        return [message for level, name, message in self._log if name == component and level <= self._av.logging.ERROR]

    def decoder_logged_corruption(self) -> bool:
        """Tell whether the decoder has logged an undecodable slice since the last packet was yielded."""
        return any(_UNDECODABLE_SLICE.search(message) for _, _, message in self._log)

    def decoder_missed_key_frame(self) -> bool:
        """Tell whether the decoder has logged, since the last packet was yielded, that it had no key frame."""
        return any(_NO_KEY_FRAME in message for _, _, message in self._log)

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
                    self._look_for_wiped_packets(packet.pos or 0)
                    self._end_byte, self._last_size = (packet.pos or 0) + packet.size, packet.size
                    self._keep_times_rising(packet)
                    yield packet
                    errors = self._errors_from(self._stream.codec_context.name)
                    self._decoder_failures.append(bool(errors) or self.decoder_logged_corruption())
            self._look_for_wiped_packets(self._container.size or 0)
        except self._av.FFmpegError:
            self._ended_early = True

    def is_cut_short(self, period: float) -> bool:
        """Tell whether the file should have gone on after its last packet. `period` is the seconds between frames."""
        container, stream = self._container, self._stream
        size = max(container.size or 0, 0)  # A pipe has no size.
        if self._ended_early or size < self._stated_bytes:
            return True
        if self._format == _MP4:
            return self._count < len(stream.index_entries)
        if self._format in ("avi", "ivf"):  # The header counts ticks, which may be shorter than frames.
            ticks_left = stream.frames - (self._last_dts or 0)
            if not size or ticks_left * float(stream.time_base) <= _SLACK_FRAMES * period:
                return False
            if self._format == "avi" and self._file:  # The last frame may be shown for longer than the others.
                return ticks_left > 1 + structure.count_empty_avi_frames(self._file, self._end_byte, stream.index)
            return True
        if self._format == "mpegts":
            return all(size % length for length in _TRANSPORT_PACKET_BYTES)
        if self._format == "dv":  # All its frames have one size.
            return size % self._last_size > 0
        if self._format == "yuv4mpegpipe":  # Bytes after its last frame belong to one that was cut off.
            return self._end_byte < size
        if self._format == "ogg" and self._file and not structure.has_last_ogg_page(self._file):
            return True
        if self._format == "gif" and self._file and structure.ends_before_gif_trailer(self._file):
            return True
        if self._format in _FORMATS_WITH_DURATION and container.duration and self.may_have_skipped:
            # Without damage, a length beyond the last packet only means that the last frame is shown for long.
            return container.duration / self._av.time_base - self._end_time > _SLACK_FRAMES * period
        # Nothing says how long this file should be. But if the decoder failed on the last packet and not on the one
        # before it, the last packet was cut off.
        return list(self._decoder_failures) == [False, True]
