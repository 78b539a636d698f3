import errno

import pytest

from cosodrt.files import atomic_file, atomic_folder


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
