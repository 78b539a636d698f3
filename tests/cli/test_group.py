import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from cosodrt import sample
from cosodrt.sorting.clustering import STRAY


@pytest.fixture
def group(cli, tiny, tmp_path, monkeypatch):
    """Runs `cosodrt group` beside `photos`, which is a link to a folder with the sample's images and a linked one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cosodrt.loading.load", lambda **_: tiny)
    shutil.copytree(sample.IMAGES, "real")
    Path("real/cat.jpg").rename("elsewhere.jpg")
    Path("real/007.jpg").symlink_to("../elsewhere.jpg")
    Path("photos").symlink_to("real")
    return lambda *arguments: cli("group", *arguments)


def test_the_json_has_the_files_as_given_and_predict_takes_the_groups(group, cli, monkeypatch):
    monkeypatch.setattr("cosodrt.sorting.clustering.cluster", lambda _: np.array([0, 0, STRAY, 1, 1]))
    for _ in range(2):  # The second run must not take the output, which lies among the photographs, for an input.
        run = group("photos", "-o", "photos/sorted", "--json")
        assert run.returncode == 0, run.stderr
    assert "Linked 2 groups and 1 stray in photos/sorted." in run.stderr
    result = json.loads(run.stdout)
    assert list(result) == ["groups", "strays"]
    assert sorted(sum(result["groups"], result["strays"])) == sorted(map(str, Path("photos").glob("*.jpg")))

    assert cli("predict", "photos/sorted", "-o", "maps").returncode == 0
    maps = [sorted(path.stem for path in folder.iterdir()) for folder in sorted(Path("maps").iterdir())]
    assert maps == [[Path(file).stem for file in files] for files in result["groups"]]


def test_an_unreadable_file_stops_the_run_unless_it_may_be_skipped(group):
    Path("photos/broken.jpg").write_text("not a picture")
    run = group("photos", "-o", "sorted")
    assert run.returncode == 1 and "broken.jpg" in run.stderr and not Path("sorted").exists()
    run = group("photos", "-o", "sorted", "--skip-unreadable", "--json")
    assert "Skipped: photos/broken.jpg" in run.stderr and "broken" not in run.stdout
    assert {link.resolve() for link in Path("sorted").glob("*/*")} == {
        file.resolve() for file in Path("photos").iterdir() if file.stem != "broken"
    }


@pytest.mark.parametrize(
    ("folder", "out", "message"),
    [
        ("absent", "sorted", "does not exist"),
        ("photos", "real", "holds the photographs"),
        ("photos", "elsewhere.jpg", "is a file"),
    ],
)
def test_bad_paths_are_refused_before_the_model_loads(group, folder, out, message):
    run = group(folder, "-o", out, "--overwrite")
    assert run.returncode == 1 and message in run.stderr and "Running" not in run.stderr


def test_a_missing_library_names_its_extra(group, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.cluster.hierarchy", None)
    run = group("photos", "-o", "sorted")
    assert run.returncode == 1 and 'pip install ".[group]"' in run.stderr and "Running" not in run.stderr
