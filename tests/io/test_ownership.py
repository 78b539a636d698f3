import io
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosodrt import images
from cosodrt.errors import InputError
from cosodrt.io.ownership import UNKNOWN_INPUTS, Claim, Stamp, read_stamps, stamp_png


def test_a_stamped_png_is_a_sound_one_and_its_stamp_names_no_path(tmp_path):
    pixels, claim = np.arange(12, dtype=np.uint8).reshape(3, 4), Claim.of([tmp_path / "private"])
    png = stamp_png(images.encode_png(pixels), claim.stamp("a.png"))
    Image.open(io.BytesIO(png)).verify()
    assert np.array_equal(Image.open(io.BytesIO(png)), pixels) and b"private" not in png


def test_what_files_were_made_from(tmp_path):
    claim, plain = Claim.of([tmp_path]), images.encode_png(np.zeros((4, 4), np.uint8))
    stamped = stamp_png(plain, claim.stamp("map.png"))
    contents = {"map.png": stamped, "copy.png": stamped, "old.png": plain, "mine.png": b"mine", "empty.png": b""}
    contents["long.mp4"] = bytes(100_000) + claim.stamp("long.mp4").encode()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe.png")
    found = {path.rpartition("/")[2]: stamp for path, stamp in read_stamps(map(str, tmp_path.iterdir())).items()}
    assert found == {
        "map.png": Stamp(claim.inputs),
        "long.mp4": Stamp(claim.inputs),
        "old.png": UNKNOWN_INPUTS,
        **dict.fromkeys(["copy.png", "mine.png", "pipe.png"]),
    }


def test_inputs_are_the_same_by_any_route_but_a_pipe_never_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, link, pipe = (tmp_path / name for name in ("a", "b", "link", "pipe"))
    link.symlink_to(a)
    os.mkfifo(pipe)
    assert Claim.of([a, b]) == Claim.of([b.relative_to(tmp_path), link]) != Claim.of([a])
    assert Claim.of([pipe]) != Claim.of([pipe])


STAMPS = st.none() | st.builds(Stamp, st.sampled_from(["this", "other", "third", ""]), st.sampled_from(["", "p", "q"]))


@given(found=st.dictionaries(st.sampled_from("abcdef"), STAMPS), overwrite=st.booleans(), data=st.data())
def test_nothing_is_lost_unasked(found, overwrite, data):
    in_the_way = [path for path in found if data.draw(st.booleans())]
    own = {path for path, stamp in found.items() if stamp and (stamp.inputs == "this" or stamp.photo == "p")}
    claim = Claim("this", overwrite, ("p",))
    if not overwrite and not own.issuperset(in_the_way):
        with pytest.raises(InputError, match="--overwrite"):
            claim.superseded(found, in_the_way)
        return
    superseded = claim.superseded(found, in_the_way)
    assert all(found[path] is not None for path in superseded)
    assert superseded >= own | {path for path in in_the_way if found[path]}
    assert overwrite or superseded == own
