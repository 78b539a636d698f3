import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from benchmarks.evaluate import reference_group, reference_summary
from PIL import Image, ImageFilter
from pytest import approx

from cosodrt.evaluation.metrics import NAMES

MASK = np.repeat([[0, 0, 255, 255, 0, 0, 0, 0]], 4, axis=0).astype(np.uint8)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def trees(tmp_path, monkeypatch):
    """Three groups, whose maps have an MAE of 0, 1 and 1/4."""
    monkeypatch.chdir(tmp_path)
    maps = {"cat/a": MASK, "cat/b": MASK, "cat/c": MASK, "dog/a": ~MASK, "pear/a": MASK * 0}
    for name, saliency in maps.items():
        save(f"maps/{name}.png", saliency)
        save(f"gt/{name}.png", MASK)


@pytest.fixture
def scores(cli):
    def scores(*arguments):
        result = cli("evaluate", *arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return scores


@pytest.fixture
def refusal(cli):
    def refusal(*arguments):
        result = cli("evaluate", *arguments)
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    return refusal


def test_json_averages_per_group_and_class(scores):
    Path("classes.csv").write_text("group,class\ncat,Animal\ndog,Animal\npear,Fruit\n")
    result = scores("maps", "gt", "--classes", "classes.csv")
    assert set(NAMES) < set(result)
    assert (result["images"], result["mae"]) == (5, approx(1.25 / 3))
    assert {name: row["mae"] for name, row in result["groups"].items()} == {"cat": 0, "dog": 1, "pear": 0.25}
    assert [result["groups"][name]["boundary_iou"] for name in ("cat", "dog", "pear")] == [1, 0, 0]
    assert [(row["images"], row["mae"]) for row in result["classes"].values()] == [(4, 0.5), (1, 0.25)]


def test_flat_folders_are_one_group(scores):
    result = scores("maps/cat", "gt/cat")
    assert (list(result["groups"]), result["max_f"]) == (["cat"], approx(1))
    assert result["mean_f"] < 1


def test_methods_stand_side_by_side(cli, scores):
    shutil.copytree("gt", "other/maps")
    methods = scores("maps", "other/maps", "gt")["methods"]
    assert [(row["method"], row["mae"]) for row in methods] == [("maps", approx(1.25 / 3)), ("other/maps", 0)]
    header, *rows = cli("evaluate", "maps", "gt", "gt", "--per-group").stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["maps", "gt"] * 4
    assert rows[-2][header.index("MAE") :].startswith("0.4167")


def test_names_stay_text_in_csv(cli):
    for tree in ("maps", "gt"):
        Path(tree, "dog").rename(Path(tree, '=SUM(1,2) "x"'))
    Path("maps").rename("@maps")
    rows = list(csv.DictReader(io.StringIO(cli("evaluate", "@maps", "gt", "--csv", "--per-group").stdout)))
    assert (rows[0]["method"], rows[0]["name"], rows[0]["mae"]) == ("'@maps", '\'=SUM(1,2) "x"', "1.0")
    assert (rows[-1]["level"], float(rows[-1]["mae"])) == ("all", approx(1.25 / 3))


def test_other_spellings_of_the_masks_give_the_same_scores(scores):
    expected = scores("maps", "gt")
    shutil.rmtree("gt")
    for name in ("CAT/A.PNG", "CAT/b.bmp", "CAT/c.tif", "dog/a.gif", "pear/a.png", "__MACOSX/dog/._a.png"):
        save(f"gt/{name}", MASK // 255)
    result = scores("maps", "gt", "--workers", 1)
    assert [result[name] for name in NAMES] == [expected[name] for name in NAMES]


def test_missing_maps_of_every_group_are_listed(refusal):
    Path("maps/cat/b.png").unlink()
    Path("maps/dog/a.png").rename("maps/dog/z.png")
    for options in ([], ["--common-groups"]):
        assert refusal("maps", "gt", *options).splitlines()[1:] == ["  gt/cat/b.png: no map", "  gt/dog/a.png: no map"]


def test_maps_of_some_groups_are_explained_briefly_and_scored_on_request(cli, refusal, scores):
    for number in range(40):
        save(f"gt/more{number}/a.png", MASK)
    first, second = refusal("maps", "gt").splitlines()
    assert "maps for 3 of the 43 groups" in first and "more0, more1" in first and "--common-groups" in second
    assert scores("maps", "gt", "--common-groups")["mae"] == approx(1.25 / 3)
    assert "Scoring 3 of the 43 groups" in cli("evaluate", "maps", "gt", "--common-groups").stderr
    assert "1 of the 43 groups" in refusal("maps/dog", "gt")
    assert list(scores("maps/dog", "gt", "--common-groups")["groups"]) == ["dog"]


def test_methods_are_compared_on_the_same_groups(refusal, scores):
    shutil.copytree("maps", "other", ignore=shutil.ignore_patterns("dog"))
    methods = scores("maps", "other", "gt", "--common-groups")["methods"]
    assert [(row["images"], row["mae"]) for row in methods] == [(4, 0.125)] * 2
    assert "from every method" in refusal("maps/dog", "other", "gt", "--common-groups")
    assert "has no maps for the masks" in refusal("maps", "gt/cat", "--common-groups")


def test_a_map_without_a_mask_is_named(cli):
    for name in ("eel/a", "eel/b", "cat/d"):
        save(f"maps/{name}.png", MASK)
    result = cli("evaluate", "maps", "gt")
    assert result.returncode == 0 and "maps/cat/d.png" in result.stderr and result.stderr.count("maps/eel") == 1


@pytest.mark.parametrize(
    ("path", "pixels", "message"),
    [
        ("gt/loose.png", MASK, "gt/loose.png"),
        ("gt/cat/more/d.png", MASK, "gt/cat/more"),
        ("maps/cat/a.jpg", MASK, "could be maps/cat/a.jpg or maps/cat/a.png"),
        ("maps/cat/a.png", MASK.T, "turned"),
    ],
)
def test_a_doubtful_file_stops_the_run(refusal, path, pixels, message):
    save(path, pixels)
    assert message in refusal("maps", "gt")


def test_unusable_arguments_are_explained(refusal):
    Path("empty").mkdir()
    assert "nowhere is not a folder" in refusal("nowhere", "gt")
    assert "has no masks" in refusal("maps", "empty")
    assert "given twice" in refusal("maps", "maps", "gt")
    assert "Choose one" in refusal("maps", "gt", "--json", "--csv")
    assert ".png, .svg, .pdf" in refusal("maps", "gt", "--curves", "curves.txt")
    Path("maps/dog/a.png").write_bytes(b"")
    assert "maps/dog/a.png is not a readable image" in refusal("maps", "gt")


def test_a_map_of_another_size_is_resized_and_no_file_changes(scores):
    save("maps/cat/a.png", MASK.repeat(3, axis=0))
    before = contents()
    assert scores("maps", "gt")["groups"]["cat"]["mae"] == 0
    assert contents() == before


def test_curves_are_drawn_but_never_over_an_input(scores, refusal):
    scores("maps", "gt", "--curves", "out/curves.png")
    with Image.open("out/curves.png") as picture:
        assert (picture.format, picture.width) == ("PNG", 1500)
    Path("gt/dog/a.png").rename("linked.png")
    Path("gt/dog/a.png").symlink_to(Path("linked.png").resolve())
    before = contents()
    for target in ("gt/cat/a.png", "maps/curves.png"):
        assert "among the maps or masks" in refusal("maps", "gt", "--curves", target)
    assert "would replace the input" in refusal("maps", "gt", "--curves", "linked.png", "--overwrite")
    assert contents() == before


@pytest.mark.parametrize("name", ["curves.png", "curves.svg", "curves.pdf"])
def test_curves_replace_only_curves_of_the_same_folders(scores, refusal, name):
    assert scores("maps", "gt", "--curves", name) == scores("maps", "gt", "--curves", name)
    assert "from other inputs" in refusal("maps/cat", "gt/cat", "--curves", name)
    Path(name).write_text("mine")
    assert "did not write it" in refusal("maps", "gt", "--curves", name)
    assert Path(name).read_text() == "mine"
    scores("maps", "gt", "--curves", name, "--overwrite")
    assert Path(name).read_bytes() != b"mine"


@pytest.mark.parametrize("name", ["icoseg-dev", "pascal-dev", "pairs-dev"])
def test_agrees_with_pysodmetrics_on_labelled_groups(shared, scores, name):
    expected = []
    for count, group in enumerate(sorted((shared / "data" / name / "gt").iterdir())[:3], 1):
        pairs = []
        for file in sorted(group.iterdir())[:count]:
            pair = Path("real/maps", group.name, file.name), Path("real/gt", group.name, file.name)
            with Image.open(file) as mask:
                blurred = np.asarray(mask.convert("L").filter(ImageFilter.BoxBlur(15)))
            save(pair[0], np.roll(blurred, 25, axis=1) // 2 + np.uint8(count))
            pair[1].parent.mkdir(parents=True, exist_ok=True)
            pair[1].symlink_to(file)
            pairs.append(pair)
        expected.append(reference_group(pairs, with_ber=True))
    result = scores("real/maps", "real/gt")
    reference = reference_summary(expected)
    assert {key: result[key] for key in NAMES.keys() - {"boundary_iou"}} == approx(reference, abs=0.001)


def test_maps_with_fewer_bits_than_their_files_declare_are_scored_once_the_depth_is_stated(cli, scores):
    expected = scores("maps", "gt")
    for path in Path("maps").rglob("*.png"):
        save(path, (np.asarray(Image.open(path)) > 0) * np.uint16(1023))
    refused = cli("evaluate", "maps", "gt")
    assert refused.returncode == 1 and "--bit-depth 10" in refused.stderr
    assert scores("maps", "gt", "--bit-depth", 10, "--threads", 1) == expected
