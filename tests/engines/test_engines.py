"""Real builds with TensorRT-RTX, which needs no GPU for them."""

import collections
import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from cosodrt.bundle.folder import open_bundle
from cosodrt.engines import library
from cosodrt.engines.builder import BuildSettings, Target, build_plan, profiles
from cosodrt.engines.store import Engines, Loader
from cosodrt.errors import DeviceError, EngineError, NumericalError

pytest.importorskip("tensorrt_rtx")
SETTINGS = BuildSettings(2)
PLAN = Loader(bytes, None)  # the store's own decisions need no GPU to load on


def refuse(error):
    def raising(_):
        raise error

    return raising


@pytest.fixture
def engines(dino_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("COSODRT_CACHE", str(tmp_path / "cache"))
    bundle = open_bundle(shutil.copytree(dino_bundle.folder, tmp_path / "bundle"))
    return Engines(bundle, "head", Target.absent(library.load(rtx_only=True), "sm86"))


@pytest.mark.parametrize("model", ["dino", "slim"])
def test_build_engine_writes_valid_engines_once(cli, request, tmp_path, model):
    bundle = shutil.copytree(request.getfixturevalue(f"{model}_bundle").folder, tmp_path / "bundle")
    command = "build-engine", bundle, "--target", "sm86", "--max-batch", 3, "--workspace", 512, "--json"
    paths = list(map(Path, json.loads(cli(*command).stdout)["engines"].values()))
    assert sorted(paths) == sorted(bundle.glob("engines/*"))
    assert sum(path.stat().st_size for path in paths) > 0.9 * sum(path.stat().st_size for path in bundle.glob("*.onnx"))
    assert cli(*command).stderr.count("up to date") == len(paths)


def test_every_block_of_both_profiles_has_fused_attention_and_one_copy_kernel(engines):
    network = engines.bundle.network("encoder")
    plan = bytes(build_plan(engines.bundle.path(network.file), network, engines.target, BuildSettings(20)))
    assert len(re.findall(rb"struct _gemm_mha_v\d+_params_t", plan)) == 12 * len(profiles(20)) == 24

    # A generated kernel is named after its operations, and the plan mentions each launch of one equally often.
    mentions = collections.Counter(re.findall(rb"__myl_([A-Za-z]+)", plan))
    copies = sum(count for name, count in mentions.items() if re.fullmatch(rb"(Resh|Tran|Slic|Move)+", name))
    (of_the_first_kernel,) = (count for name, count in mentions.items() if b"Resi" in name)
    assert copies == 12 * of_the_first_kernel


def test_a_build_reports_progress_and_stops_on_ctrl_c(engines):
    network, shares = engines.bundle.network("head"), []
    path = engines.bundle.path(network.file)
    build_plan(path, network, engines.target, BuildSettings(2, progress=shares.append))
    assert 0 < sum(shares) <= 1.001
    with pytest.raises(KeyboardInterrupt):
        build_plan(
            path, network, engines.target, BuildSettings(2, progress=lambda _: signal.raise_signal(signal.SIGINT))
        )


def test_a_failure_carries_tensorrts_own_message(engines, tmp_path):
    import onnx

    network = engines.bundle.network("head")
    model = onnx.load(engines.bundle.path(network.file))
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(EngineError, match=r"(?s)could not parse.*Unheard"):
        build_plan(tmp_path / "odd.onnx", network, engines.target, SETTINGS)


def test_a_damaged_or_outdated_engine_is_replaced(engines):
    path = engines.install(SETTINGS, PLAN)
    outdated = shutil.copy(path, path.with_name(f"head-{'0' * 16}-{engines.target.key}-b2.engine"))
    other_gpu = Engines(engines.bundle, "head", Target.absent(engines.target.library, "sm89")).install(SETTINGS, PLAN)
    path.write_bytes(b"cut")
    assert engines.install(SETTINGS, PLAN).stat().st_size > 10**6
    assert other_gpu.exists() and not outdated.exists()


def test_automatic_builds_go_to_the_cache_and_are_reused(engines, tmp_path):
    with pytest.raises(EngineError, match="--no-build"):
        engines.obtain(PLAN, None, None, False)
    plan = engines.obtain(PLAN, None, SETTINGS, False)
    assert engines.obtain(PLAN, None, None, False) == plan == engines.path(tmp_path / "cache", 2).read_bytes()
    assert not (engines.bundle.folder / "engines").exists()
    assert engines.obtain(PLAN, 1, None, False) == plan


def test_an_engine_is_reused_where_no_lock_or_note_can_be_written(engines, tmp_path, monkeypatch):
    def read_only(name):
        raise OSError(f"Cannot write to {name}")

    plan, checked = engines.obtain(PLAN, None, SETTINGS, False), []
    monkeypatch.setattr("cosodrt.io.cache.folder", read_only)
    assert [engines.obtain(Loader(bytes, checked.append), None, None, False)] == checked == [plan]


def test_an_engine_for_streaming_does_not_slow_later_groups(engines, tmp_path):
    for max_batch in (1, None, None, 1):
        plan = engines.obtain(PLAN, max_batch, BuildSettings(max_batch or 20), False)
        assert plan == engines.path(tmp_path / "cache", max_batch or 20).read_bytes()
    assert len(list(tmp_path.glob("cache/engines/*"))) == 2


def test_someone_elses_engine_loads_only_on_trust(engines, tmp_path, monkeypatch, caplog):
    path = engines.install(SETTINGS, PLAN)
    monkeypatch.setenv("COSODRT_CACHE", str(tmp_path / "another-user"))
    with pytest.raises(EngineError, match="no usable head engine"):
        engines.obtain(Loader(refuse(AssertionError("loaded")), None), None, None, False)
    assert "--trust-engines" in caplog.text
    assert engines.obtain(PLAN, None, None, True) == path.read_bytes()


def test_an_engine_that_fails_its_check_is_neither_used_nor_kept(engines, tmp_path):
    engines.install(SETTINGS, PLAN)
    with pytest.raises(NumericalError):
        engines.obtain(Loader(bytes, refuse(NumericalError("wrong"))), None, SETTINGS, False)
    assert not list(tmp_path.glob("cache/engines/*"))


def test_an_engine_is_checked_once(engines):
    checked = []
    engines.install(SETTINGS, PLAN)
    for _ in range(2):
        engines.obtain(Loader(len, checked.append), None, None, False)
    assert len(checked) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "sm87"], "builds for sm75"),
        (["--device", "cpu"], "--target sm86"),
        (["--max-batch", 9999], "1 to 255"),
    ],
)
def test_bad_options_get_a_clear_error(cli, dino_bundle, options, message):
    run = cli("build-engine", dino_bundle.folder, *options)
    assert run.returncode == 1 and message in run.stderr


def test_tensorrt_below_10_3_is_refused():
    library.check_version("10.16.1.11")
    with pytest.raises(DeviceError, match=r"JetPack 6\.1"):
        library.check_version("8.6.2")
