import errno
import fcntl
import subprocess
import sys

import pytest

from cosodrt.errors import InputError
from cosodrt.io.files import BusyError, Drafts, atomic_file, atomic_folder, write_atomically


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure):
    path = tmp_path / "map.png"
    path.write_text("old")
    with pytest.raises(type(failure)) as caught, atomic_file(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    assert isinstance(failure, KeyboardInterrupt) or "map.png" in str(caught.value)


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "bundle"
    path.mkdir()
    (path / "old").touch()
    with pytest.raises(KeyboardInterrupt), atomic_folder(path) as temporary:
        (temporary / "half").touch()
        raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == [path, path / "old"]
    with atomic_folder(path) as temporary:
        (temporary / "new").touch()
    assert sorted(tmp_path.rglob("*")) == [path, path / "new"]


def test_a_killed_writers_folder_is_removed_by_the_next_but_a_live_ones_is_not(tmp_path):
    program = """
import sys, pathlib
from cosodrt.io.files import atomic_folder
with atomic_folder(pathlib.Path(sys.argv[1])) as draft:
    (draft / "half").touch()
    print(draft, flush=True)
    sys.stdin.read()
"""
    command = [sys.executable, "-c", program, tmp_path / "bundle"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        half = tmp_path / writer.stdout.readline().strip() / "half"
        write_atomically(tmp_path / "state", b"")
        assert half.exists()
        writer.kill()
    with atomic_folder(tmp_path / "bundle"):
        pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["bundle", "state"]


def test_a_folder_that_a_killed_writer_had_set_aside_is_put_back(tmp_path):
    (aside := tmp_path / ".cosodrt-0a.previous.partial/bundle").mkdir(parents=True)
    (aside / "old").touch()
    (tmp_path / ".cosodrt-0a.new.partial").mkdir()
    (tmp_path / ".cosodrt-0123456789ab.partial").touch()
    Drafts(tmp_path).close()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "bundle", tmp_path / "bundle/old"]


def test_one_run_at_a_time_has_a_folder(tmp_path):
    with Drafts.for_folder(tmp_path), pytest.raises(BusyError, match="Another run is writing"):
        Drafts.for_folder(tmp_path)
    with Drafts.for_folder(tmp_path) as drafts:
        drafts.write("map.png", b"whole")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


def test_a_failed_quick_write_names_its_file_and_leaves_nothing(tmp_path):
    (tmp_path / "map.png").mkdir()
    with Drafts(tmp_path) as drafts, pytest.raises(IsADirectoryError, match=r"directory: '[^']*/map\.png'$"):
        drafts.write("map.png", b"whole")
    assert list(tmp_path.iterdir()) == [tmp_path / "map.png"]


def test_without_locks_writing_works_and_no_other_writer_is_disturbed(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with atomic_file(tmp_path / "slow") as slow:
        slow.write_bytes(b"slow")
        write_atomically(tmp_path / "quick", b"quick")
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"quick", b"slow"]


def test_a_loop_of_links_is_no_place_for_a_folder(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="loop of symbolic links"), atomic_folder(tmp_path / "loop/bundle"):
        pass
