"""Files of every released format still open whole. Never edit the ones beside this; add new ones."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np

import cosodrt
from cosodrt.bundle.contract import Role, Signature, Stage
from cosodrt.bundle.folder import read_manifest
from cosodrt.bundle.manifest import FORMAT

HERE = Path(__file__).parent


def holds(found, stored):
    if isinstance(stored, dict):
        return all(holds(found[name], value) for name, value in stored.items())
    return found == stored


def test_bundle_format_1(tmp_path):
    stored = json.loads(shutil.copy(HERE / "bundle-1.json", tmp_path / "manifest.json").read_text())
    manifest = read_manifest(tmp_path)
    assert holds(json.loads(msgspec.json.encode(manifest)), stored | {"format": FORMAT})
    assert manifest.networks["encoder"].signature == Signature(
        Stage.ENCODE, {"image": Role.IMAGE}, {"descriptors": Role.DESCRIPTORS, "prior": Role.PRIOR}
    )


def test_a_default_bundle_of_format_1_gives_the_same_maps(dino_bundle, dino, cups, tmp_path):
    """Format 1 is today's manifest without its stages and roles."""
    path = shutil.copytree(dino_bundle.folder, tmp_path / "bundle") / "manifest.json"
    manifest = json.loads(path.read_text()) | {"format": 1}
    for network in manifest["networks"].values():
        del network["stage"]
        for tensor in (*network["inputs"].values(), *network["outputs"].values()):
            del tensor["role"]
    path.write_text(json.dumps(manifest))
    assert read_manifest(path.parent) == dino_bundle.manifest
    assert all(map(np.array_equal, cosodrt.load(path.parent, device="cpu").predict(cups[:2]), dino.predict(cups[:2])))


def test_state_format_1():
    state = cosodrt.GroupState.load(HERE / "state-1.json")
    assert holds(json.loads(msgspec.json.encode(state)), json.loads((HERE / "state-1.json").read_text()))
