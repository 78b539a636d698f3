from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosodrt import images
from cosodrt.batch.groups import find_groups
from cosodrt.batch.outputs import OutputOptions, output_names
from cosodrt.batch.planning import plan_tasks
from cosodrt.errors import InputError


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["set/a/1.jpg", "set/a/2.jpg", "set/b/1.png", "set/none/x.txt", "set/__MACOSX/1.jpg", "other/a/3.jpg"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def found(*paths, out="out"):
    return {
        group.name: [path.name for path in group.images] for group in find_groups(list(map(Path, paths)), Path(out))
    }


def test_what_counts_as_a_group(tree, caplog):
    assert found("set/a") == found("set/a/1.jpg", "set/a/2.jpg", "set/a/1.jpg") == {"": ["1.jpg", "2.jpg"]}
    assert found("set") == found("set/a", "set/b") == {"a": ["1.jpg", "2.jpg"], "b": ["1.png"]}
    assert "set/none holds no images" in caplog.text


def test_a_mixed_folder_says_what_was_left(tree, caplog):
    Path("set/cover.jpg").touch()
    assert found("set") == {"": ["cover.jpg"]}
    assert "left out: a, b, none" in caplog.text


def test_the_output_folder_is_not_read_back(tree):
    only_a = {"a": ["1.jpg", "2.jpg"]}
    assert found("set", out="set/../set/b") == found("set/a", "set/b", out="set/b") == only_a
    Path("set/b/1.png").write_bytes(images.encode_png(np.zeros((4, 4), np.uint8)))
    assert found("set") == only_a


@pytest.mark.parametrize("ours", ["1.jpg", "2.jpg"])
def test_an_earlier_output_among_photographs_does_not_hide_their_group(tree, ours):
    Path("set/a", ours).write_bytes(images.encode_png(np.zeros((4, 4, 3), np.uint8)))
    assert found("set")["a"] == ["1.jpg", "2.jpg"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["set/none"], "holds no images"),
        (["absent"], "does not exist"),
        (["set/a", "set/b/1.png"], "among files"),
        (["set/a", "other/a"], "2 folders are named 'a'"),
    ],
)
def test_bad_paths_get_a_clear_error(tree, paths, message):
    with pytest.raises(InputError, match=message):
        found(*paths)


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("set/b", "set/b", "among the inputs"),
        ("set", "set", "among the inputs"),
        ("set/a", "alias", "among the inputs"),
        ("links", "set/b", "would replace the input links/1.png"),
        ("set/a", "set/b/1.png/maps", "is a file"),
        ("set", "loops", "loops/a leads into a loop"),
        ("set/b", "loops/nowhere", "link that leads nowhere"),
    ],
)
def test_outputs_never_land_on_inputs(tree, source, out, message):
    Path("alias").symlink_to("set/a")
    Path("loops").mkdir()
    Path("loops/a").symlink_to("a")
    Path("loops/nowhere").symlink_to("absent")
    Path("links").mkdir()
    Path("links/1.png").symlink_to("../set/b/1.png")
    with pytest.raises(InputError, match=message):
        plan_tasks(find_groups([Path(source)]), Path(out), OutputOptions())


@pytest.mark.parametrize("paths", [["clips/cup.MOV"], ["clips"], ["set/a/1.jpg", "clips/cup.MOV"]])
def test_a_video_is_sent_to_stream(tree, paths):
    Path("clips").mkdir()
    Path("clips/cup.MOV").write_bytes(b"\0\0\0\x14ftypqt  ")
    with pytest.raises(InputError, match=r"cup\.MOV is a video.*cosodrt stream"):
        found(*paths)


def test_a_video_among_photographs_can_be_skipped_and_a_misnamed_photograph_is_no_video(tree):
    Path("cup.mp4").write_bytes(b"\0\0\0\x14ftypisom")
    assert len(find_groups([Path("set/a/1.jpg"), Path("cup.mp4")], skip_unreadable=True)[0].images) == 2
    Image.new("RGB", (4, 4)).save("cup.mp4", "JPEG")
    assert found("cup.mp4") == {"": ["cup.mp4"]}


def test_a_missing_prior_map_names_its_image(tree):
    with pytest.raises(InputError, match=r"2\.jpg: no prior map"):
        plan_tasks(find_groups([Path("set/a")]), Path("out"), OutputOptions(), prior_maps=Path("set/b"))


@given(
    st.lists(
        st.sampled_from(["a.jpg", "a.png", "A.JPG", "x/a.jpg", "a.jpg.png", "a.jpg-2.bmp", "b.c.jpg"]), unique=True
    )
)
def test_no_two_images_share_an_output(names):
    outputs = output_names(list(map(Path, names)))
    assert len({name.lower() for name in outputs}) == len(names)
    assert ("b.c.jpg" in names) == ("b.c.png" in outputs)
