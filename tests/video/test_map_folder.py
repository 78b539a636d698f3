import numpy as np
import pytest
from PIL import Image

from cosodrt.errors import InputError
from cosodrt.video import FrameResult, MapFolder


def marked(index, value=255):
    return FrameResult(
        index, index / 10, 10, np.zeros((4, 6, 3), np.uint8), np.full((4, 6), value, np.uint8), False, 1.0
    )


def contents(folder):
    return {path.name: int(np.asarray(Image.open(path)).max()) for path in folder.iterdir()}


def test_maps_are_named_by_index_and_need_no_closing(tmp_path):
    assert MapFolder(tmp_path).write(marked(12)) == tmp_path / "000012.png"
    assert contents(tmp_path) == {"000012.png": 255}


def test_two_runs_that_start_together_never_share_a_folder(tmp_path):
    first, second = MapFolder(tmp_path, ["a.mp4"]), MapFolder(tmp_path, ["b.mp4"])
    with first:
        first.write(marked(0, 1))
        with pytest.raises(InputError, match="Another run is writing"):
            second.write(marked(0, 2))
    with pytest.raises(InputError, match=r"000000\.png would be replaced.*--overwrite"):
        second.write(marked(7, 2))
    assert contents(tmp_path) == {"000000.png": 1}


@pytest.mark.parametrize(("inputs", "overwrite"), [(["a.mp4"], False), (["b.mp4"], True)])
def test_a_shorter_run_leaves_no_frame_of_the_one_that_it_replaces(inputs, overwrite, tmp_path):
    with MapFolder(tmp_path, ["a.mp4"]) as maps:
        maps.write(marked(0, 1))
        maps.write(marked(1, 1))
    with MapFolder(tmp_path, inputs, overwrite=overwrite) as maps:
        assert len(contents(tmp_path)) == 2
        maps.write(marked(0, 2))
    assert contents(tmp_path) == {"000000.png": 2}


def test_a_live_source_is_never_the_same_input(tmp_path):
    MapFolder(tmp_path, ["cup.json"], live=True).write(marked(0))
    with pytest.raises(InputError, match="live source"):
        MapFolder(tmp_path, ["cup.json"], live=True)


def test_a_users_own_frames_are_safe(tmp_path):
    Image.new("L", (4, 4)).save(frame := tmp_path / "000500.png")
    with pytest.raises(InputError, match="did not write it"):
        MapFolder(tmp_path)
    with pytest.raises(InputError, match="would replace the input"):
        MapFolder(tmp_path, [frame], overwrite=True)
    with pytest.raises(InputError, match="is a file; expected a folder"):
        MapFolder(frame)
