"""Correct bundles pass, and each planted fault is named at its own stage."""

import shutil

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import cosodrt
from cosodrt import images, sample
from cosodrt.batch.groups import Group
from cosodrt.bundle.folder import Bundle
from cosodrt.io.ownership import Claim
from cosodrt.runtime import file_reader, pca
from cosodrt.runtime.devices import cpu
from cosodrt.runtime.reference import reference_errors
from cosodrt.verification import recording, verification
from cosodrt.verification.checks import STAGES, checks_for
from tests.backends import EVERYWHERE, require_backend
from tests.runtime.emulation import EmulatedDevice
from tests.verification import faults

GROUP = Group("", tuple(images.list_images(sample.IMAGES)[:2]))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """Verifies a bundle on two sample images. PyTorch runs once for each model."""
    saved = {}

    def verify(bundle, pipeline=None, masks=None):
        method = verification.method_of(bundle)
        if method.model not in saved:
            saved[method.model] = tmp_path_factory.mktemp("reference")
            recording.save(
                verification.recorder(bundle, method)([GROUP], lambda _: None),
                method,
                saved[method.model],
                Claim.of(GROUP.images),
            )
        pipeline = pipeline or verification.load_subject(bundle, device="cpu")
        return verification.verify_recording(bundle, pipeline, recording.load(saved[method.model], method), masks)

    return verify


def failures(findings):
    return [(result.check.stage, result.check.name) for result in findings.results if not result.passed]


@pytest.mark.parametrize(("backend", "device"), EVERYWHERE)
@pytest.mark.parametrize("model", ["dino", "slim"])
def test_a_correct_bundle_passes_every_stage(request, judge, model, backend, device):
    bundle = request.getfixturevalue(f"{model}_bundle")
    pipeline = verification.load_subject(bundle, backend=require_backend(backend, device), device=device)
    findings = judge(bundle, pipeline, verification.find_masks([GROUP], sample.MASKS))
    assert not failures(findings) and tuple(findings.stages()) == STAGES
    assert findings.metrics["s"][0] > 0.5
    if backend == "onnxruntime":  # FP16's rounding shows, so it is the graphs that ran
        assert findings.stages()["features"].error > 5e-4


@pytest.mark.parametrize(
    ("model", "network", "fault", "stage"),
    [
        ("slim", "encoder", faults.flipped_kernel(0), "features"),
        ("slim", "encoder", faults.flipped_kernel(-1), "prior"),
        ("dino", "encoder", faults.flipped_kernel(0), "features"),
        ("dino", "head", faults.flipped_kernel(9), "refinement"),
        ("slim", "encoder", faults.swap_after_normalising, "preprocessing"),
        ("slim", "encoder", faults.swap_in_the_weights, "preprocessing"),
        ("dino", "head", faults.swap_before_normalising, "preprocessing"),
        ("dino", "encoder", faults.resize_convention(0, "align_corners"), "preprocessing"),
        ("dino", "head", faults.resize_convention(-1, "align_corners"), "refinement"),
    ],
)
def test_a_fault_in_a_graph_is_named_at_its_stage(request, judge, tmp_path, model, network, fault, stage):
    faulty = faults.plant(request.getfixturevalue(f"{model}_bundle"), tmp_path / "b", fault, network)
    findings = judge(faulty)
    assert findings.divergence.check.stage == stage
    assert f"the first stage that diverges is {stage}." in findings.verdict()


def test_an_overflow_that_the_cpu_hides_fails_with_and_without_images(judge, slim_bundle, slim, tmp_path):
    faulty = faults.plant(slim_bundle, tmp_path / "b", faults.overflow(5))
    hidden, sound = (one.predict(GROUP.images)[0] for one in (cosodrt.load(faulty.folder, device="cpu"), slim))
    assert np.abs(hidden.astype(int) - sound).mean() < 1

    pipeline = verification.load_subject(faulty, device="cpu")
    for findings in (judge(faulty, pipeline), verification.verify_stored(faulty, pipeline)):
        assert findings.divergence.check.stage == "features" and findings.divergence.error > 0.5
        assert findings.divergence.worst in findings.cases


def test_values_that_are_not_finite_are_a_finding_and_name_the_image(judge, slim_bundle, slim, monkeypatch):
    runner = slim.stages.runners["encoder"]

    def spoil_the_second_image(inputs, run=runner.run):
        outputs = run(inputs)
        outputs["prior"][1:, 0, 0] = np.nan
        return outputs

    monkeypatch.setattr(runner, "run", spoil_the_second_image)
    findings = judge(slim_bundle, slim)
    assert (findings.divergence.check.stage, findings.divergence.worst) == ("prior", GROUP.images[1].name)
    assert "not finite" in findings.verdict() and findings.as_json()["stages"][2]["error"] is None


def bilinear(pixels, size):
    return cv2.resize(pixels, size[::-1])


def unswapped(self, frames, size, bgr=False, out=None):
    return np.stack([cpu.downscale_frame(frame, size) for frame in frames], out=out)


def against(xp, direction, mean):
    return -direction if (direction * mean).sum() > 0 else direction


def nearest(self, maps, sizes):
    return [cv2.resize(m, size[::-1], interpolation=cv2.INTER_NEAREST) for m, size in zip(maps, sizes, strict=True)]


@pytest.mark.parametrize(
    ("owner", "name", "fault", "first"),
    [
        (file_reader, "downscale_frame", bilinear, ("preprocessing", "resize")),
        (cpu, "downscale_frame", bilinear, ("preprocessing", "resize")),
        (cpu.CpuOperations, "downscale", unswapped, ("preprocessing", "resize")),
        (pca, "_oriented", against, ("principal axis", "direction")),
        (cpu.CpuOperations, "upscale", nearest, ("final map", "upscaling")),
    ],
)
def test_a_fault_in_the_runtime_cannot_hide_on_both_sides(slim_bundle, slim, monkeypatch, owner, name, fault, first):
    monkeypatch.setattr(owner, name, fault)
    expected = verification.recorder(slim_bundle, verification.method_of(slim_bundle))([GROUP], lambda _: None)
    assert failures(verification.verify_recording(slim_bundle, slim, expected))[0] == first


@pytest.mark.skipif(not shutil.which("g++"), reason="running the kernels on the CPU needs g++")
def test_the_gpus_kernels_pass_against_the_libraries(judge, slim_bundle, slim, monkeypatch):
    monkeypatch.setattr(slim.stages.device, "operations", EmulatedDevice().operations)
    findings = judge(slim_bundle, slim)
    assert "refinement" in findings.stages() and not failures(findings)


def test_a_fault_in_the_devices_ranking_is_named_at_refinement(judge, slim_bundle, slim, monkeypatch):
    monkeypatch.setattr(slim.stages.device.operations, "solve", lambda diagonal, *_: np.zeros_like(diagonal))
    findings = judge(slim_bundle, slim, verification.find_masks([GROUP], sample.MASKS))
    assert failures(findings)[0] == ("refinement", "gate") and ("metrics", "S") in failures(findings)


def test_the_stored_sample_shows_swapped_colours_and_a_flipped_axis(slim_bundle, slim, tmp_path, monkeypatch):
    assert not failures(verification.verify_stored(slim_bundle, slim))
    faulty = faults.plant(slim_bundle, tmp_path / "b", faults.swap_before_normalising)
    findings = verification.verify_stored(faulty, cosodrt.load(faulty.folder, device="cpu"))
    assert failures(findings)[0] == ("preprocessing", "colour order")
    monkeypatch.setattr(pca, "_oriented", against)
    assert failures(verification.verify_stored(slim_bundle, slim)) == [("principal axis", "direction")]


def test_only_a_quantised_bundle_takes_its_tolerances_from_the_manifest(slim_bundle):
    def tolerances(precision, stated):
        networks = {"encoder": replace(slim_bundle.network("encoder"), tolerance=stated)}
        manifest = replace(slim_bundle.manifest, precision=precision, networks=networks)
        checks = checks_for(manifest, precision, manifest.refinement, on_gpu=False)
        return np.array([check.tolerance for check in (*checks.outputs.values(), checks.axis, checks.gate, checks.map)])

    assert (tolerances("fp16", 0.03) == tolerances("fp16", 0.9)).all()
    assert tolerances("int8", 0.2) == pytest.approx(2 * tolerances("int8", 0.1))
    assert (tolerances("fp32", 0.03) < tolerances("fp16", 0.03)).all()


def test_a_quantised_bundle_is_held_to_its_own_tolerance_on_the_sample(judge, slim_bundle, tmp_path):
    """An error of twice the tolerance is allowed on an unseen image, but not on the sample."""
    faulty = faults.plant(slim_bundle, tmp_path / "b", faults.flipped_kernel(-1))
    pipeline = cosodrt.load(faulty.folder, device="cpu")
    error = reference_errors(faulty, pipeline.stages.runners["encoder"], pipeline.stages.device)["prior"]
    networks = {"encoder": replace(faulty.network("encoder"), tolerance=error / 2)}
    findings = judge(Bundle(faulty.folder, replace(faulty.manifest, precision="int8", networks=networks)), pipeline)
    assert failures(findings) == [("prior", "prior on the sample")]
