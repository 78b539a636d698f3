"""Reading from a container's own bytes the signs of damage that FFmpeg passes over in silence."""

import os
import struct
from typing import BinaryIO
from uuid import UUID

_OGG_PAGE, _OGG_LAST_PAGE_FLAG, _OGG_MOST_PAGE_BYTES = b"OggS\0", 4, 65307
_GIF_IMAGE, _GIF_EXTENSION = b",", b"!"
_ASF_FILE_PROPERTIES = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_ASF_HEADER_FIELD_BYTES, _ASF_DATA_FIELD_BYTES, _ASF_BROADCAST_FLAG = 30, 50, 1
_WIPED_BYTES = 16  # Some encoders leave a stray zero between blocks.


def has_last_ogg_page(file: BinaryIO) -> bool:
    """Tell whether an Ogg file ends in the page that is flagged as its last."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _OGG_MOST_PAGE_BYTES))
    _, found, page = file.read().rpartition(_OGG_PAGE)
    return bool(found and page and page[0] & _OGG_LAST_PAGE_FLAG)


def _read_byte(file: BinaryIO) -> int:
    return int.from_bytes(file.read(1), "big")


def _gif_palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 128 else 0


def ends_before_gif_trailer(file: BinaryIO) -> bool:
    """Tell whether a GIF file's blocks run into the end of the file, or into zeros, before its trailer."""
    file.seek(10)
    file.seek(13 + _gif_palette_bytes(_read_byte(file)))
    while (kind := file.read(1)) in (_GIF_IMAGE, _GIF_EXTENSION):
        if kind == _GIF_IMAGE:
            file.read(8)
            file.read(_gif_palette_bytes(_read_byte(file)))
        file.read(1)  # This is an image's code size, or an extension's label.
        while length := _read_byte(file):
            file.read(length)
    return not any(kind + file.read(_WIPED_BYTES))


def count_empty_avi_frames(file: BinaryIO, start: int, stream_index: int) -> int:
    """Count a stream's empty chunks from the byte `start` on. Each shows the previous frame for one more tick."""
    count, position = 0, start
    while file.seek(position + position % 2) and len(header := file.read(8)) == 8 and any(header):
        name, length = struct.unpack("<4sI", header)
        count += not length and name[:2] == b"%02d" % stream_index
        position = file.tell() + (4 if name in (b"RIFF", b"LIST") else length)
    return count


def asf_packets(file: BinaryIO) -> range:
    """Return the positions that an ASF file's header gives its data packets. A broadcast's header gives none."""
    file.seek(16)
    header_bytes = int.from_bytes(file.read(4), "little")
    file.seek(_ASF_HEADER_FIELD_BYTES)
    while (start := file.tell()) < header_bytes and len(fields := file.read(100)) == 100:
        if fields.startswith(_ASF_FILE_PROPERTIES):
            break
        file.seek(start + max(int.from_bytes(fields[16:20], "little"), 24))
    else:
        return range(0)
    count, flags, least_bytes, most_bytes = struct.unpack("<56xQ24xIII", fields)
    if flags & _ASF_BROADCAST_FLAG or not 0 < least_bytes == most_bytes:
        return range(0)
    first = header_bytes + _ASF_DATA_FIELD_BYTES
    return range(first, first + count * most_bytes, most_bytes)


def has_wiped_asf_packet(file: BinaryIO, positions: range) -> bool:
    """Tell whether zeros have replaced the flags with which any of these ASF packets starts."""
    return any(os.pread(file.fileno(), 2, position) == bytes(2) for position in positions)
