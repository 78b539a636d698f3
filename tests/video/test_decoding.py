"""Every frame of a file comes out as a player shows it, with its number and time, or is reported as lost."""

import io
import os
import struct
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosodrt.errors import InputError
from cosodrt.video import VideoSource
from cosodrt.video.decoding import VideoFile
from cosodrt.video.frames import DecodedFrame, LostFrames
from cosodrt.video.timeline import Timeline

COUNT = 20
CLIPS = [
    ("clip.mp4", "libx264"),
    ("clip.mkv", "libx264"),
    ("clip.ts", "libx264"),
    ("clip.flv", "libx264"),
    ("clip.avi", "libx264"),
    ("clip.h264", "libx264"),
    ("clip.avi", "mjpeg"),
    ("clip.mjpeg", "mjpeg"),
    ("clip.webm", "libvpx"),
    ("clip.y4m", "rawvideo"),
    ("clip.ivf", "libvpx"),
    ("clip.ogg", "libvpx"),
]


def numbered(count=COUNT, size=(64, 96)):
    """Frames whose top half shows their number as a grey level. The noise below gives each a packet of some size."""
    frames = np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)
    frames[:, : size[0] // 2] = (10 * np.arange(count) + 20)[:, None, None, None]
    return frames


def shown_number(frame):
    return round((frame.pixels[:16].mean() - 20) / 10)


def read(path):
    with VideoFile(VideoSource.parse(path)) as video:
        found = list(video.read())
    return [one for one in found if isinstance(one, DecodedFrame)], [
        one for one in found if isinstance(one, LostFrames)
    ]


def wipe(path, start, length):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(length))


def lost_numbers(lost_frames):
    return [number for lost in lost_frames for number in range(lost.first, lost.first + lost.frames)]


def hevc(parameters):
    return {"x265-params": f"log-level=0:scenecut=0:{parameters}"}


@pytest.fixture
def copy_packets(av):
    """Copies the packets that `keep` accepts, by their number in decoding order, into another container."""

    def copy(source, path, keep):
        with av.open(str(source)) as old, av.open(str(path), "w") as new:
            stream = new.add_stream_from_template(old.streams.video[0])
            for number, packet in enumerate(old.demux(video=0)):
                if packet.size and keep(number):
                    packet.stream = stream
                    new.mux(packet)
        return path

    return copy


@pytest.mark.parametrize(("name", "codec"), CLIPS)
def test_a_whole_file_gives_each_frame_with_its_time_and_half_of_it_does_not_pass(name, codec, encode_clip, tmp_path):
    path = encode_clip(tmp_path / name, numbered(), codec)
    frames, lost_frames = read(path)
    assert not lost_frames
    assert [frame.number for frame in frames] == list(map(shown_number, frames)) == list(range(COUNT))
    rate = 25 if name == "clip.mjpeg" else 10  # That format cannot state its rate.
    assert [frame.time for frame in frames] == pytest.approx(np.arange(COUNT) / rate)

    os.truncate(path, path.stat().st_size * 53 // 100)
    frames, lost_frames = read(path)
    assert lost_frames and 5 < len(frames) < 15
    assert [frame.number for frame in frames[:5]] == list(range(5))


@pytest.mark.parametrize(("name", "codec"), [("clip.avi", "mjpeg"), ("clip.mp4", "libx264")])
def test_a_file_that_is_cut_exactly_before_its_last_frame_does_not_pass(
    name, codec, encode_clip, packet_spans, tmp_path
):
    path = encode_clip(tmp_path / name, numbered(), codec, max_b_frames=0)
    os.truncate(path, sum(packet_spans(path)[-2]))
    frames, lost_frames = read(path)
    assert (len(frames), lost_frames) == (COUNT - 1, [LostFrames(COUNT - 1, None)])


def test_an_hevc_frame_that_the_decoder_gives_up_on_is_not_given(encode_clip, packet_spans, cups, tmp_path):
    path = encode_clip(tmp_path / "clip.hevc", cups, "libx265", options={"x265-params": "log-level=0"}, gop_size=1)
    frames, lost_frames = read(path)
    assert (len(frames), lost_frames) == (5, [])
    start, length = packet_spans(path)[3]
    os.truncate(path, start + length // 2)
    frames, lost_frames = read(path)
    assert ([frame.number for frame in frames], lost_frames) == ([0, 1, 2], [LostFrames(3, 1), LostFrames(4, None)])


@pytest.mark.parametrize(
    ("name", "codec", "offset", "length"),
    [
        ("clip.avi", "mjpeg", 0, 600),
        ("clip.avi", "mjpeg", -8, 600),  # This takes the container's header of the frame too.
        ("clip.mp4", "libx264", 0, 600),
        ("clip.mp4", "libx264", 100, 600),  # The decoder patches this frame up, and gives no error.
        ("clip.mp4", "mpeg4", 0, 600),
        ("clip.mkv", "mjpeg", 4, 600),
    ],
)
def test_a_bad_frame_is_named_and_the_others_keep_their_numbers(
    name, codec, offset, length, encode_clip, packet_spans, tmp_path
):
    path = encode_clip(tmp_path / name, numbered(), codec, max_b_frames=0)
    wipe(path, packet_spans(path)[9][0] + offset, length)
    frames, lost_frames = read(path)
    assert lost_frames == [LostFrames(9, 1)]
    assert [frame.number for frame in frames] == list(map(shown_number, frames)) == [*range(9), *range(10, COUNT)]
    assert [frame.time for frame in frames] == pytest.approx([frame.number / 10 for frame in frames])


@pytest.mark.parametrize("suffix", [".ts", ".mp4", ".mkv", ".hevc"])
@pytest.mark.parametrize(("missing", "next_key"), [(3, 10), (13, COUNT)])
def test_hevc_frames_that_build_on_a_missing_one_are_lost(
    suffix, missing, next_key, encode_clip, copy_packets, tmp_path
):
    whole = encode_clip(tmp_path / "whole.ts", numbered(), "libx265", options=hevc("bframes=0:keyint=10:open-gop=0"))
    frames, lost_frames = read(copy_packets(whole, tmp_path / f"clip{suffix}", lambda number: number != missing))
    assert list(map(shown_number, frames)) == [*range(missing), *range(next_key, COUNT)]
    assert lost_frames == [LostFrames(missing, next_key - missing - 1)]  # The missing packet itself left no trace.


@pytest.mark.parametrize("suffix", [".ts", ".mp4", ".mkv", ".hevc"])
def test_the_leading_frames_of_an_open_group_are_not_lost(suffix, av, encode_clip, copy_packets, tmp_path):
    whole = encode_clip(tmp_path / "whole.ts", numbered(), "libx265", options=hevc("bframes=3:b-adapt=0:keyint=10"))
    with av.open(str(whole)) as container:
        second_key = [number for number, packet in enumerate(container.demux()) if packet.is_keyframe][1]
    assert second_key < 10  # So frames that are shown before it come after it in the file.
    frames, lost_frames = read(copy_packets(whole, tmp_path / f"clip{suffix}", lambda number: number >= second_key))
    assert (list(map(shown_number, frames)), lost_frames) == (list(range(10, COUNT)), [])


@pytest.mark.parametrize("parameters", ["bframes=0", "bframes=2", "slices=2:ctu=16", "hash=1"])
def test_raw_hevc_is_cut_short_within_a_frame_but_looks_whole_between_two(
    parameters, encode_clip, packet_spans, tmp_path
):
    path = encode_clip(tmp_path / "clip.hevc", numbered(8), "libx265", options=hevc(parameters))
    for count, (start, length) in reversed(list(enumerate(packet_spans(path), 1))[1:]):
        os.truncate(path, start + length)
        frames, lost_frames = read(path)
        assert (len(frames), lost_frames) == (count, [])
        os.truncate(path, start + length * 3 // 4)
        assert read(path)[1][-1].frames is None


@pytest.mark.parametrize("last_ticks", [60, 600])
def test_an_avi_with_ticks_shorter_than_frames_is_whole_until_it_is_cut(
    last_ticks, av, encode_clip, packet_spans, tmp_path
):
    source, path = encode_clip(tmp_path / "clip.mov", numbered(), "mjpeg"), tmp_path / "copy.avi"
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.time_base = Fraction(1, 600)
        for number, packet in zip(range(COUNT), old.demux(video=0), strict=False):
            packet.stream, packet.time_base = stream, Fraction(1, 600)
            packet.pts = packet.dts = 60 * number
            packet.duration = last_ticks if number == COUNT - 1 else 60
            new.mux(packet)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 60 * (COUNT - 1) + last_ticks
    frames, lost_frames = read(path)
    assert (len(frames), lost_frames) == (COUNT, [])
    os.truncate(path, packet_spans(path)[-1][0] - 8)
    assert read(path)[1] == [LostFrames(COUNT - 1, None)]


@pytest.mark.parametrize("wiped", [0, 7])
def test_wmv_frames_in_a_wiped_packet_are_lost_and_the_others_keep_their_numbers(
    wiped, encode_clip, packet_spans, tmp_path
):
    path = encode_clip(tmp_path / "clip.wmv", numbered(), "wmv2", options={"sc_threshold": "1000000000"})
    frames, lost_frames = read(path)
    assert (len(frames), lost_frames) == (COUNT, [])
    wipe(path, packet_spans(path)[wiped][0], 3200)
    frames, lost_frames = read(path)
    assert wiped in lost_numbers(lost_frames)
    assert sorted([frame.number for frame in frames] + lost_numbers(lost_frames)) == list(range(COUNT))
    if wiped == 0:  # Nothing can be shown until the next key frame.
        assert [frame.number for frame in frames] == list(map(shown_number, frames)) == list(range(5, COUNT))


def test_a_wmv_that_is_cut_between_two_packets_does_not_pass(encode_clip, packet_spans, tmp_path):
    path = encode_clip(tmp_path / "clip.wmv", numbered(), "wmv2")
    os.truncate(path, packet_spans(path)[10][0])
    assert read(path)[1][-1].frames is None


def test_a_gif_must_reach_its_trailer_and_may_have_anything_after_it(encode_clip, packet_spans, tmp_path):
    path = encode_clip(tmp_path / "clip.gif", numbered(), "gif", pix_fmt="rgb8")
    whole, (start, length) = path.read_bytes(), packet_spans(path)[9]
    for extra in (b"", bytes(500), b"a comment"):
        path.write_bytes(whole + extra)
        frames, lost_frames = read(path)
        assert (len(frames), lost_frames) == (COUNT, [])
    for damaged in (whole[: start + length], whole[: start + length // 2].ljust(len(whole), b"\0")):
        path.write_bytes(damaged)
        assert read(path)[1][-1] == LostFrames(10, None)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("clip.mjpeg", "mjpeg", {}), ("clip.h264", "libx264", {}), ("clip.hevc", "libx265", hevc("keyint=1"))],
)
def test_zeros_that_join_two_frames_of_a_raw_stream_do_not_pass(
    name, codec, options, encode_clip, packet_spans, cups, tmp_path
):
    path = encode_clip(tmp_path / name, [cups[2]] * 5, codec, options=options, gop_size=1)
    (start, length), (next_start, next_length) = packet_spans(path)[2:4]
    first = start + length * 3 // 4
    wipe(path, first, next_start + next_length * 3 // 4 - first)
    frames, lost_frames = read(path)
    assert (len(frames), lost_frames) == (3, [LostFrames(2, 1)])


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("to_the_end", [False, True])
def test_a_jpeg_whose_end_is_wiped_is_lost(options, to_the_end, cups, tmp_path):
    Image.fromarray(cups[2]).save(file := io.BytesIO(), "JPEG", **options)
    (path := tmp_path / "clip.mjpeg").write_bytes(file.getvalue() * 4)
    length = file.tell()
    wipe(path, 2 * length - 200, 2 * length + 200 if to_the_end else 1200)
    assert read(path)[1][0].first == 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 20}])
def test_zeros_that_code_a_plain_area_or_pad_a_jpeg_are_no_damage(options, tmp_path):
    picture, file = np.full((480, 640, 3), 128, np.uint8), io.BytesIO()
    picture[-32:, -96:] = numbered(1)[0, 32:]
    Image.fromarray(picture).save(file, "JPEG", optimize=True, **options)
    jpeg = file.getvalue()
    assert bytes(256) in jpeg
    (path := tmp_path / "clip.mjpeg").write_bytes(jpeg + jpeg[:-2] + bytes(600) + jpeg[-2:] + jpeg + bytes(600))
    frames, lost_frames = read(path)
    assert (len(frames), lost_frames) == (3, [])


def test_frames_that_the_container_passes_over_are_counted(encode_clip, packet_spans, tmp_path):
    path = encode_clip(tmp_path / "clip.mkv", numbered(), "mjpeg")
    wipe(path, packet_spans(path)[9][0] - 4, 40)
    frames, lost_frames = read(path)
    assert lost_frames[0].first == 9
    assert [frame.number for frame in frames] == list(map(shown_number, frames))
    assert lost_frames[-1].frames is None or len(frames) + sum(lost.frames for lost in lost_frames) == COUNT


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_uneven_times_and_a_longer_sound_track_lose_nothing(name, encode_clip, tmp_path):
    ticks = [0, 1, 2, 7, 8, 20]
    frames, lost_frames = read(encode_clip(tmp_path / name, numbered(6), "libx264", ticks=ticks, sound_seconds=5))
    assert not lost_frames
    assert [(frame.number, round(frame.time * 10)) for frame in frames] == list(enumerate(ticks))


def test_frames_that_an_edit_hides_are_not_lost(encode_clip, tmp_path):
    frames, lost_frames = read(encode_clip(tmp_path / "trimmed.mp4", numbered(8), "libx264", ticks=range(-3, 5)))
    assert not lost_frames
    assert [(frame.number, shown_number(frame)) for frame in frames] == [(number, number + 3) for number in range(5)]


@pytest.mark.parametrize("suffix", [".ts", ".h264"])
def test_a_change_of_size_midway_is_followed_and_time_goes_on(suffix, encode_clip, tmp_path):
    sizes = [(64, 96), (128, 80)]
    parts = [encode_clip(tmp_path / f"part{suffix}", numbered(6, size), "libx264").read_bytes() for size in sizes]
    (path := tmp_path / f"joined{suffix}").write_bytes(b"".join(parts))
    frames, lost_frames = read(path)
    assert not lost_frames
    assert [frame.pixels.shape[:2] for frame in frames] == [size for size in sizes for _ in range(6)]
    assert list(map(shown_number, frames)) == [*range(6), *range(6)]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 10)


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("interlaced.ts", "libx264", {"options": {"flags": "+ildct+ilme"}}),
        ("interlaced.mkv", "mpeg2video", {"options": {"flags": "+ildct+ilme"}}),
        ("interlaced.dv", "dvvideo", {}),
        ("bt709.mp4", "libx264", {"colorspace": 1}),
        ("full-range.webm", "libvpx-vp9", {"color_range": 2}),
        ("ten-bit.mkv", "ffv1", {"pix_fmt": "yuv422p10le"}),
    ],
)
def test_colours_come_out_as_they_went_in(name, codec, settings, encode_clip, tmp_path):
    picture = np.full((576, 720, 3), (230, 40, 90), np.uint8)
    picture[288:] = (20, 200, 60)
    frames, lost_frames = read(encode_clip(tmp_path / name, [picture] * 2, codec, **settings))
    assert len(frames) == 2 and not lost_frames
    for frame in frames:
        np.testing.assert_allclose(frame.pixels[[100, 400], 300], picture[[100, 400], 300], atol=4)


@pytest.mark.parametrize(
    ("a", "b", "c", "d", "as_shown"),
    [
        (0, 1, -1, 0, lambda stored: np.rot90(stored, -1)),
        (-1, 0, 0, -1, lambda stored: np.rot90(stored, 2)),
        (0, -1, 1, 0, np.rot90),
        (-1, 0, 0, 1, np.fliplr),
        (1, 0, 0, -1, np.flipud),
        (0, 1, 1, 0, lambda stored: stored.transpose(1, 0, 2)),
        (0, -1, -1, 0, lambda stored: np.rot90(stored, 2).transpose(1, 0, 2)),
    ],
)
def test_a_phones_turn_and_mirror_are_applied(a, b, c, d, as_shown, clip, tmp_path):
    """Phones store the sensor's frames, and a matrix in the track's header that says how to show them."""
    data = bytearray(clip.read_bytes())
    struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, *(n << 16 for n in (a, b, 0, c, d, 0, 0, 0)), 1 << 30)
    (tmp_path / "phone.mov").write_bytes(data)
    for frame, stored in zip(read(tmp_path / "phone.mov")[0], read(clip)[0], strict=True):
        np.testing.assert_array_equal(frame.pixels, as_shown(stored.pixels))


def test_a_file_with_only_sound_is_refused(tmp_path):
    header = struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", 136, b"WAVEfmt ", 16, 1, 1, 8000, 8000, 1, 8, b"data", 100)
    (tmp_path / "voice.wav").write_bytes(header + bytes(100))
    with pytest.raises(InputError, match="has no picture"):
        read(tmp_path / "voice.wav")


@given(fates=st.lists(st.sampled_from(["shown", "failed", "skipped"]), min_size=1, max_size=30))
def test_every_frame_keeps_its_number_whatever_happens_to_the_others(fates):
    timeline = Timeline(period=0.04, start=5.0)
    lost = 0
    for number, fate in enumerate([*fates, "shown"]):
        timeline.damaged |= fate != "shown"
        timeline.may_have_gaps |= fate == "skipped"
        if fate != "skipped":
            timeline.expect(5.0 + 0.04 * number)
        if fate == "shown":
            place = timeline.locate(5.0 + 0.04 * number)
            assert (place.number, place.time) == (number, pytest.approx(0.04 * number))
            lost += place.lost_before
    assert lost + timeline.lost_at_end() == len(fates) - fates.count("shown")
