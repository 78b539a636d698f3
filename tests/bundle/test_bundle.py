import json
import shutil

import pytest

import cosodrt
from cosodrt.bundle.folder import draft_bundle, open_bundle
from cosodrt.errors import BundleError, InputError


@pytest.fixture
def copy(slim_bundle, tmp_path):
    return shutil.copytree(slim_bundle.folder, tmp_path / "bundle")


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def rename(name):
    return lambda folder: edit(folder, lambda manifest: manifest["networks"]["encoder"]["file"].update(name=name))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "encoder.onnx").write_bytes(b"x"), r"encoder\.onnx is damaged"),
        (lambda folder: (folder / "reference.npz").unlink(), r"reference\.npz is missing"),
        (lambda folder: (folder / "manifest.json").unlink(), "is not a bundle"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": 1,'), r"manifest\.json is damaged"),
        (lambda folder: edit(folder, lambda manifest: manifest.pop("size")), "missing required field `size`"),
        (lambda folder: edit(folder, lambda manifest: manifest.update(size=[64, 64])), "does not fit together"),
        (lambda folder: edit(folder, lambda manifest: manifest["grouping"].update(decoder="head")), "does not fit"),
        (lambda folder: edit(folder, lambda manifest: manifest.update(format=3, new=1)), "format 3.*Upgrade"),
        (lambda folder: edit(folder, lambda manifest: manifest.update(format=1, networks=[])), "damaged.*networks"),
        (rename("../encoder.onnx"), r"file\.name"),
        (rename("/tmp/encoder.onnx"), r"file\.name"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_cause(copy, damage, message):
    damage(copy)
    with pytest.raises(BundleError, match=message):
        open_bundle(copy)


def test_a_manifest_saved_by_a_windows_editor_opens(copy, slim_bundle):
    path = copy / "manifest.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert open_bundle(copy).manifest == slim_bundle.manifest


def test_running_writes_nothing_into_the_bundle(copy, cups):
    before = {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))}
    assert len(cosodrt.load(copy, device="cpu").predict(cups[:1])) == 1
    assert {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))} == before


def test_a_bundle_names_no_path_of_the_exporting_machine(slim_bundle, dino_bundle):
    for path in (*slim_bundle.folder.iterdir(), *dino_bundle.folder.iterdir()):
        assert b"cosodrt/models" not in path.read_bytes() and b"site-packages" not in path.read_bytes()


@pytest.mark.parametrize("name", ["notes.txt", "engines/notes.txt"])
def test_only_a_bundle_with_nothing_else_in_it_is_replaced(copy, name):
    (copy / "engines").mkdir()
    (copy / "engines/old.engine").touch()
    (copy / name).write_text("mine")
    with (
        pytest.raises(InputError, match=f"{name}, which would be lost: it is not part of a bundle"),
        draft_bundle(copy),
    ):
        pass
    (copy / name).unlink()
    with draft_bundle(copy) as draft:
        draft.add("new", b"")
    assert [path.name for path in copy.iterdir()] == ["new"]
