"""The maps of the second look are compared too, if the reference holds them."""

import json
import shutil

import numpy as np
import pytest

from cosodrt import images, sample
from cosodrt.batch.groups import Group
from cosodrt.io.ownership import Claim
from cosodrt.runtime.detail import edges
from cosodrt.verification import recording, verification

GROUP = Group("", tuple(images.list_images(sample.IMAGES)[:2]))


@pytest.fixture(scope="module")
def saved(tiny_bundle, tmp_path_factory):
    """The sample's photographs are far larger than the tiny model's input, so they get a second look."""
    folder, method = tmp_path_factory.mktemp("saved"), verification.method_of(tiny_bundle)
    recorded = verification.recorder(tiny_bundle, method, detail="auto")([GROUP], lambda _: None)
    recording.save(recorded, method, folder, Claim.of(GROUP.images))
    return folder


def verify(cli, model, reference, *options):
    """Return the findings as JSON, and the checks of the final map by name."""
    found = json.loads(cli("verify", model, "--reference", reference, "--device", "cpu", "--json", *options).stdout)
    (final,) = (stage for stage in found["stages"] if stage["stage"] == "final map")
    return found, {check["name"]: check for check in final["checks"]}


def test_it_is_compared_and_scored_unless_the_detail_is_off(cli, tiny_bundle, saved):
    found, checks = verify(cli, tiny_bundle.folder, saved, "--gt", sample.MASKS)
    assert found["passed"] and (found["detail"], found["images"]) == ("auto", 2) and "second look" in checks
    one_pass, checks = verify(cli, tiny_bundle.folder, saved, "--gt", sample.MASKS, "--detail", "off")
    assert one_pass["passed"] and "second look" not in checks and not one_pass["notes"]
    assert one_pass["metrics"]["s"]["result"] != found["metrics"]["s"]["result"]


def test_a_fault_that_only_the_second_look_has_is_found(cli, tiny_bundle, saved, monkeypatch):
    upscale = edges.upscale
    monkeypatch.setattr(edges, "upscale", lambda *arguments, **named: np.roll(upscale(*arguments, **named), 4, 1))
    found, checks = verify(cli, tiny_bundle.folder, saved)
    assert found["first_diverging_stage"] == "final map"
    assert [name for name, check in checks.items() if not check["passed"]] == ["second look"]


def test_a_reference_of_an_earlier_release_verifies_as_one_pass_and_says_so(cli, tiny_bundle, saved, tmp_path):
    path = shutil.copytree(saved, tmp_path / "old") / recording.INDEX
    index = json.loads(path.read_text())
    del index["detail"], index["method"]["earlier_weights"]
    for image in index["groups"][0]["images"]:
        (path.parent / image.pop("second_look")["name"]).unlink()
    path.write_text(json.dumps(index))
    found, checks = verify(cli, tiny_bundle.folder, path.parent)
    assert found["passed"] and found["detail"] == "off" and "second look" not in checks
    assert any("verified as one pass" in note for note in found["notes"])


def test_another_level_than_the_recorded_one_is_refused(cli, tiny_bundle, saved):
    run = cli("verify", tiny_bundle.folder, "--reference", saved, "--detail", "high")
    assert run.returncode == 1 and "recorded with --detail auto" in run.stderr


def test_a_name_is_verified_in_the_precision_that_predict_uses(cli):
    found = json.loads(cli("verify", "coeg-dino", "--device", "cpu", "--json").stdout)
    assert found["passed"] and found["precision"] == "int8"
