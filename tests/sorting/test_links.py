import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.batch.groups import find_groups
from cosodrt.errors import InputError
from cosodrt.io.files import BusyError, Drafts
from cosodrt.io.ownership import Claim
from cosodrt.masks import normalise_name
from cosodrt.sorting.links import SortedFolder, group_names, link_names

OUT = Path("sorted")


@pytest.fixture(autouse=True)
def photographs(tmp_path, monkeypatch):
    """Two folders of photographs, which every test must leave as they were."""
    monkeypatch.chdir(tmp_path)
    files = [Path(folder, f"{name}.jpg") for folder in ("photos", "others") for name in "abcd"]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text(str(file))
    yield
    assert [file.read_text() for file in files if not file.is_symlink()] == list(map(str, files))


def write(*groups, strays="", source="photos", out=OUT, overwrite=False):
    """Write a sorted folder. Each letter of a group stands for one photograph."""
    *groups, strays = [[Path(source, f"{name}.jpg") for name in names] for names in (*groups, strays)]
    files = [file for members in (*groups, strays) for file in members]
    SortedFolder(out, files, Claim.of([Path(source)], overwrite=overwrite)).write(groups, strays)


def contents():
    return {
        folder.name: "".join(sorted(p.stem for p in folder.iterdir())) for folder in OUT.iterdir() if folder.is_dir()
    }


def test_links_lead_to_the_photographs_even_after_the_folder_has_moved():
    write("ab", "c", strays="d")
    assert contents() == {"group-01": "ab", "group-02": "c", "strays": "d"}
    Path("deeper").mkdir()
    link = OUT.rename("deeper/moved") / "group-02/c.jpg"
    assert link.is_symlink() and link.samefile("photos/c.jpg")


def test_the_strays_are_a_group_only_if_they_are_named_alone():
    write("ab", "c", strays="d")
    for paths in ([OUT], sorted(filter(Path.is_dir, OUT.iterdir()))):
        assert [group.name for group in find_groups(paths)] == ["group-01", "group-02"]
    assert find_groups([OUT / "strays"])[0].images == (OUT / "strays/d.jpg",)
    shutil.copytree("photos", "pets/strays")
    assert [group.name for group in find_groups([Path("pets")])] == ["strays"]


def test_a_second_run_leaves_nothing_stale_and_keeps_what_the_user_added(caplog):
    write("ab", "c", strays="d")
    (OUT / "group-02/mine.jpg").write_text("mine")
    (OUT / "group-01/link.jpg").symlink_to(Path("others/a.jpg").absolute())
    write("bcd")
    assert contents() == {"group-01": "bcdlink", "group-02": "mine"}
    assert "group-01/link.jpg, group-02/mine.jpg" in caplog.text


def test_other_inputs_need_overwrite():
    write("ab", "cd")
    with pytest.raises(InputError, match="other inputs"):
        write("ab", source="others")
    assert contents() == {"group-01": "ab", "group-02": "cd"}
    write("ab", source="others", overwrite=True)
    assert contents() == {"group-01": "ab"}
    assert (OUT / "group-01/a.jpg").samefile("others/a.jpg")


def test_a_link_that_the_user_moved_needs_overwrite():
    write("ab", "cd")
    (OUT / "group-01/a.jpg").rename(OUT / "group-02/a.jpg")
    with pytest.raises(InputError, match="did not put it there"):
        write("ab", "cd")
    write("ab", "cd", overwrite=True)
    assert contents() == {"group-01": "ab", "group-02": "cd"}


def test_a_file_that_took_the_place_of_a_link_survives_overwrite():
    write("ab")
    (edited := OUT / "group-01/a.jpg").unlink()
    edited.write_text("edited")
    with pytest.raises(InputError, match="is not a link"):
        write("ab", overwrite=True)
    write("b", overwrite=True)
    assert edited.read_text() == "edited"


@pytest.mark.parametrize("out", ["photos", ".", "alias"])
def test_an_output_that_holds_the_photographs_is_refused(out):
    Path("alias").symlink_to("photos")
    with pytest.raises(InputError, match="holds the photographs"):
        write("ab", out=Path(out), overwrite=True)


def test_links_cannot_be_sorted_into_their_own_folder():
    write("ab")
    with pytest.raises(InputError, match="holds the photographs"):
        write("a", "b", source="sorted/group-01", overwrite=True)


def test_a_subfolder_that_is_a_link_is_not_followed():
    OUT.mkdir()
    (OUT / "group-01").symlink_to(Path("others").absolute())
    with pytest.raises(InputError, match="is a file or a link"):
        write("ab", overwrite=True)


def test_a_record_that_names_other_files_removes_none():
    write("ab")
    Path("link.jpg").symlink_to("photos/a.jpg")
    record = json.loads((OUT / "links.json").read_text())
    record["links"] += [["../link.jpg", "photos/a.jpg"], ["../photos/a.jpg", ""]]
    (OUT / "links.json").write_text(json.dumps(record))
    write("cd")
    assert Path("link.jpg").is_symlink()


def test_the_run_after_an_interrupted_one_cleans_up(monkeypatch):
    write("ab", "cd")
    symlink_to, calls = Path.symlink_to, iter([True, False])

    def fail_the_second_time(link, target):
        if not next(calls):
            raise KeyboardInterrupt
        symlink_to(link, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "symlink_to", fail_the_second_time)
        write("cd", "ab")
    write("abcd")
    assert contents() == {"group-01": "abcd"}


def test_two_runs_do_not_write_at_once():
    with Drafts.for_folder(OUT), pytest.raises(BusyError):
        write("ab")


def test_odd_names_survive_the_record():
    files = [Path("photos", name) for name in ('"1e3"\n.jpg', os.fsdecode(b"\xff.jpg"), "猫.jpg")]
    folder = SortedFolder(OUT, files, Claim.of([Path("photos")]))
    folder.write([files], [])
    folder.write([], files)
    assert {link.name for link in OUT.glob("*/*")} == {file.name for file in files}
    assert list(contents()) == ["strays"]


@given(st.lists(st.sampled_from(["a.jpg", "A.JPG", "a-2.jpg", "a-3.jpg", ".a.jpg", "a", "é.png", "e\u0301.png"])))
def test_link_names_are_visible_and_differ_on_any_file_system(names):
    links = link_names([Path(name) for name in names])
    assert len(set(map(normalise_name, links))) == len(names)
    assert not any(link.startswith(".") for link in links)


def test_only_a_repeated_name_gets_a_number():
    assert link_names([Path("x/a.jpg"), Path("y/a.jpg"), Path("y/a-2.jpg")]) == ["a.jpg", "a-3.jpg", "a-2.jpg"]


def test_groups_sort_by_their_numbers():
    assert group_names(120) == sorted(group_names(120))
