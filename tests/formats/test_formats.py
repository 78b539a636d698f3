"""Files of every released format still open whole. Never edit the ones beside this; add new ones."""

import json
import shutil
from pathlib import Path

import msgspec

import cosodrt
from cosodrt.bundle.folder import read_manifest

HERE = Path(__file__).parent


def holds(found, stored):
    if isinstance(stored, dict):
        return all(holds(found[name], value) for name, value in stored.items())
    return found == stored


def test_bundle_format_1(tmp_path):
    stored = json.loads(shutil.copy(HERE / "bundle-1.json", tmp_path / "manifest.json").read_text())
    assert holds(json.loads(msgspec.json.encode(read_manifest(tmp_path))), stored)


def test_state_format_1():
    state = cosodrt.GroupState.load(HERE / "state-1.json")
    assert holds(json.loads(msgspec.json.encode(state)), json.loads((HERE / "state-1.json").read_text()))
