"""Finding damaged packets that the H.264, HEVC and JPEG decoders accept without complaint.

An intact picture ends exactly where its data ends. So it is damaged if bytes that are added after its data change it,
or if the end of its data can be taken away without changing it. Both are tried on a separate decoder.
"""

import re
from typing import Any

from cosodrt.video.demuxing import pyav

# Most decoders flag a frame in which they concealed errors. The Motion JPEG decoder does not, but it can be told to
# fail.
DECODER_OPTIONS = {"mjpeg": {"err_detect": "explode"}}

_START_CODE = b"\0\0\1"
_HEVC_PARAMETER_SET = re.compile(rb"\0\0\x01[\x40\x42\x44].*?(?=\0\0[\0\x01]|\Z)", re.DOTALL)
_HEVC_FIRST_NON_SLICE = 32
_HEVC_WITHOUT_REFERENCES = {"flags": "+output_corrupt", "flags2": "+showall"}
_FILLER = bytes(range(255, 3, -1))
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\0]")
_ZEROS = bytes(256)
_SPARE_BYTES = 64  # Some cameras leave a few unused bytes at the end of each picture.


def _picture(codec: str, data: bytes, options: dict[str, str]) -> bytes | None:
    """Decode one packet on a new decoder, and return its pixels, or None if it gives none."""
    av = pyav()
    with av.logging.Capture():  # This keeps the messages apart from those about the file itself.
        decoder = av.CodecContext.create(codec, "r")
        decoder.thread_count, decoder.options = 1, dict(options)
        packet = av.Packet(len(data))  # Unlike a packet made from bytes, this has the padding that decoders expect.
        packet.update(data)
        try:
            frames = [*decoder.decode(packet), *decoder.decode(None)]
            return frames[-1].to_ndarray(format="rgb24").tobytes() if frames else None
        except av.FFmpegError:
            return None


def _has_spare_bytes(jpeg: bytes, start: int) -> bool:
    """Tell whether a picture stays the same without the end of the coded data from `start` to the next marker."""
    coded = _JPEG_MARKER.split(jpeg[start:], maxsplit=1)[0]
    if (length := len(coded.rstrip(b"\0\xff"))) < _SPARE_BYTES:
        return False
    shortened = jpeg[: start + length - _SPARE_BYTES] + jpeg[start + len(coded) :]
    picture = _picture("mjpeg", shortened, DECODER_OPTIONS["mjpeg"])
    return picture is not None and picture == _picture("mjpeg", jpeg, DECODER_OPTIONS["mjpeg"])


def _jpeg_is_wiped(data: bytes) -> bool:
    """Tell whether a picture holds many zeros and ends wrongly. Zeros alone can also code a plain area."""
    zeros = data.find(_ZEROS, max(data.find(_JPEG_SCAN), 0))
    if zeros < 0 or data.rfind(_JPEG_SCAN, 0, zeros) <= data.rfind(_JPEG_END, 0, zeros):
        return False  # There are no zeros within the coded picture.
    if (end := data.find(_JPEG_END, zeros)) < 0:  # Without an end marker, the zeros may be mere padding.
        return _picture("mjpeg", data.rstrip(b"\0") + _JPEG_END, DECODER_OPTIONS["mjpeg"]) is None
    after_zeros = end - len(data[zeros:end].lstrip(b"\0"))
    # The decoder starts afresh at each marker, so bytes are left over either before the next one or before the last.
    last_part = max((marker.end() for marker in _JPEG_MARKER.finditer(data, after_zeros, end)), default=after_zeros)
    return any(_has_spare_bytes(data, start) for start in {after_zeros, last_part})


def _byte_stream_is_wiped(data: bytes) -> bool:
    """Tell whether H.264 or HEVC data goes on after many zeros, which may only pad the space before a start code."""
    zeros = data.find(_ZEROS)
    return zeros >= 0 and data[zeros:].lstrip(b"\0")[:1] not in (b"", b"\1", b"\xff")


def is_partly_wiped(codec: str, packet: Any, has_start_codes: bool) -> bool:
    """Tell whether zeros have replaced a part of a packet. They may also hide the start of the next frames."""
    if codec == "mjpeg":
        return _jpeg_is_wiped(bytes(packet))
    return has_start_codes and codec in ("h264", "hevc") and _byte_stream_is_wiped(bytes(packet))


class HevcEnding:
    """Tells whether an HEVC stream whose packets have no stated length ends in the middle of a picture."""

    def __init__(self) -> None:
        self._parameter_sets: dict[bytes, None] = {}
        self._last = b""

    def add(self, data: bytes) -> None:
        """Note the stream's next packet."""
        self._last = data
        for parameter_set in _HEVC_PARAMETER_SET.findall(data):
            self._parameter_sets.pop(parameter_set, None)  # The newest must come last, as it replaces earlier ones.
            self._parameter_sets[parameter_set] = None

    def is_cut_off(self) -> bool:
        """Tell whether the decoder reads beyond the last packet. What it reads does not depend on other pictures."""
        _, found, unit = self._last.rpartition(_START_CODE)
        if not (found and unit) or unit[0] >> 1 >= _HEVC_FIRST_NON_SLICE:
            return False
        data = b"".join(self._parameter_sets) + self._last.rstrip(b"\0")
        as_it_is, extended = (_picture("hevc", data + end, _HEVC_WITHOUT_REFERENCES) for end in (b"", _FILLER))
        return as_it_is != extended
