"""Real Ray clusters, held to the loopback address."""

import dataclasses
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from cosodrt import __version__, images
from cosodrt.batch import ray_cluster, ray_pool
from cosodrt.batch.groups import find_groups
from cosodrt.batch.outputs import OutputOptions
from cosodrt.batch.planning import plan_tasks
from cosodrt.errors import CosodrtError
from cosodrt.system import extras

if not extras.installed("ray"):  # importing it here would settle its address before the fixtures do
    pytest.skip("needs the ray extra", allow_module_level=True)

import psutil


@pytest.fixture(scope="module")
def outside():
    """A proxy that answers nothing: whatever Ray would ask of the web ends up in its backlog instead."""
    with socket.create_server(("127.0.0.1", 0)) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        with tempfile.TemporaryDirectory() as logs:  # pytest's folders are too deep for Ray's sockets
            patch.setenv("RAY_TMPDIR", logs)
            proxy.setblocking(False)
            yield proxy


@pytest.fixture(scope="module")
def cluster(outside, tiny_bundle, tmp_path_factory):
    """Two nodes with one CPU each."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ray_cluster.private_environment(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        from ray.cluster_utils import Cluster

        nodes = Cluster(initialize_head=True, head_node_args={"include_dashboard": False}, shutdown_at_exit=True)
        try:
            nodes.add_node()
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture
def collection(groups, tmp_path):
    """24 groups, as links to the eight."""
    (tmp_path / "in").mkdir()
    for number in range(24):
        (tmp_path / f"in/{number:02d}").symlink_to(groups[number % 8])
    return tmp_path / "in"


@pytest.fixture(scope="module")
def assert_maps(tiny, groups):
    expected = [tiny.predict(images.list_images(folder)) for folder in groups]

    def check(out, numbers):
        assert sorted(path.name for path in out.iterdir()) == [f"{number:02d}" for number in numbers]
        for number in numbers:
            for path, wanted in zip(sorted((out / f"{number:02d}").iterdir()), expected[number % 8], strict=True):
                assert np.abs(np.asarray(Image.open(path), int) - wanted).max() <= 1

    return check


def start_predict(collection, bundle, *options):
    """With relative paths, which mean nothing to a worker."""
    arguments = ["predict", "in", "-o", "out", "--model", os.path.relpath(bundle.folder, collection.parent), "--json"]
    return psutil.Popen(
        [sys.executable, "-m", "cosodrt", *arguments, "--device=cpu", *options],
        cwd=collection.parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@contextmanager
def paused_midway(process, out):
    deadline = time.monotonic() + 120
    while not any(out.rglob("*.png")):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_local_stays_on_loopback_asks_nothing_and_leaves_nothing(outside, collection, tiny_bundle, assert_maps):
    out = collection.with_name("out")
    with start_predict(collection, tiny_bundle, "--ray=local") as process:
        with paused_midway(process, out):
            family, addresses = [process, *process.children(recursive=True)], set()
            for connection in psutil.net_connections():
                if connection.pid in {member.pid for member in family}:
                    ends = filter(None, (connection.laddr, connection.raddr))
                    addresses |= {end.ip.removeprefix("::ffff:") for end in ends}
        stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0 and json.loads(stdout)["device"] == "cpu", stderr
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    with pytest.raises(BlockingIOError):
        outside.accept()
    assert_maps(out, range(24))
    alive = psutil.wait_procs(family[1:], timeout=10)[1]
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in alive)


def test_a_killed_worker_and_a_bad_group_then_resume(cli, cluster, collection, tiny_bundle, assert_maps):
    out = collection.with_name("out")
    (collection / "bad").mkdir()
    (collection / "bad/cut.jpg").write_bytes(b"\xff\xd8\xff")

    with start_predict(collection, tiny_bundle, f"--ray={cluster.address}") as process:
        with paused_midway(process, out):
            for member in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if member.name().startswith("ray::Worker"):
                        member.kill()
        stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 1 and "Starting 2 Ray workers" in stderr and "will be tried again" in stderr
    assert "1 of 25 groups failed" in stderr and "cut.jpg" in json.loads(stdout)["groups"][-1]["error"]
    assert_maps(out, range(24))

    (out / "03/0.png").unlink()
    for options in ([f"--ray={cluster.address}"], []):
        run = cli("predict", collection, "-o", out, "--model", tiny_bundle.folder, "--device=cpu", "--resume", *options)
        assert f"Skipped {23 if options else 24} finished groups of 25" in run.stderr
    assert_maps(out, range(24))


def test_several_states_and_labels_come_out_as_they_do_without_ray(cli, cluster, groups, tiny, tiny_bundle, tmp_path):
    for name, folder in zip(("cup", "duck"), groups, strict=False):
        tiny.fit(images.list_images(folder)).save(tmp_path / name)
    command = ["predict", *groups[:2], "-o", tmp_path / "out", "--model", tiny_bundle.folder, "--device=cpu"]
    command += ["--state", tmp_path / "cup", "--state", tmp_path / "duck", "--coco", "--yolo", "--detail=off"]
    assert cli(*command, f"--ray={cluster.address}", "--workers=1").returncode == 0
    labels = (tmp_path / "out/coco.json").read_text()
    assert json.loads(labels)["annotations"] and len(list(tmp_path.glob("out/yolo/labels/*"))) == 5
    assert "Skipped 2 finished groups" in cli(*command, "--resume").stderr  # So the worker ran at the same detail.
    assert cli(*command).returncode == 0 and (tmp_path / "out/coco.json").read_text() == labels


def test_a_model_that_does_not_load_is_one_clear_error(cli, cluster, collection):
    run = cli("predict", collection, "-o", collection.with_name("out"), "--model=absent", f"--ray={cluster.address}")
    assert run.returncode == 1 and re.search("No Ray worker can start.*neither a model nor a bundle", run.stderr)
    assert "Traceback" not in run.stderr


def test_an_address_that_does_not_answer_fails_at_once(cli, cluster, collection):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = cli("predict", collection, "-o", collection.with_name("out"), f"--ray=127.0.0.1:{deaf.getsockname()[1]}")
    assert run.returncode == 1 and "Cannot use Ray at" in run.stderr and "refused" in run.stderr


class Fatal:
    """Ends the process that receives it, as running out of memory would."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_lost_node_and_a_group_that_kills_its_workers(cluster, collection, tiny_bundle, assert_maps):
    out = collection.with_name("out")
    tasks = plan_tasks(find_groups([collection]), out, OutputOptions())
    tasks[-1] = dataclasses.replace(tasks[-1], state=Fatal())
    reports = []
    with ray_cluster.connected(cluster.address):
        for outcome in ray_pool.Pool({"model": tiny_bundle.folder, "device": "cpu"}).run(tasks, resume=False):
            reports.append(outcome.report)
            if len(reports) == 8:
                cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    assert [report.group for report in reports if report.error] == ["23"] and "died 3 times" in reports[-1].error
    assert_maps(out, range(23))


@pytest.mark.parametrize(("given", "used"), [(None, 2), (1, 1)])
def test_a_cpu_worker_has_a_thread_for_each_core_unless_told_otherwise(monkeypatch, given, used):
    ray = Mock(nodes=lambda: [{"Alive": True, "Resources": {"CPU": 4}}])
    monkeypatch.setattr(ray_pool, "require_ray", lambda: ray)
    assert ray_pool.Pool({"threads": given})._arguments["threads"] == used


@pytest.mark.parametrize(
    ("nodes", "device", "cores", "expected"),
    [
        ([{"CPU": 8}, {"CPU": 5}, {}], "auto", None, (6, {"num_cpus": 2})),
        ([{"CPU": 8}, {"CPU": 1}], "auto", None, (9, {"num_cpus": 1})),
        ([{"CPU": 8}, {"CPU": 1}], "auto", 4, (2, {"num_cpus": 4})),
        ([{"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 1}], "auto", None, (3, {"num_gpus": 1, "num_cpus": 0})),
        ([{"CPU": 8, "GPU": 2}], "cpu", None, (4, {"num_cpus": 2})),
    ],
)
def test_one_worker_for_each_gpu_or_set_of_cores(nodes, device, cores, expected):
    assert ray_pool.plan_workers(nodes, "auto", device, cores) == expected


@pytest.mark.parametrize(
    ("backend", "device", "cores", "message"),
    [
        ("auto", "cuda", None, "has no GPU"),
        ("tensorrt", "auto", None, "has no GPU"),
        ("auto", "cuda:1", None, "Ray gives each worker its GPU"),
        ("auto", "cpu", 9, "has 9 CPUs"),
    ],
)
def test_what_the_cluster_lacks_is_an_error(backend, device, cores, message):
    with pytest.raises(CosodrtError, match=message):
        ray_pool.plan_workers([{"CPU": 8}], backend, device, cores)


def test_a_worker_refuses_folders_that_are_not_shared_and_another_release(tmp_path):
    with pytest.raises(CosodrtError, match="shared file system"):
        ray_pool.Worker().check(__version__, [tmp_path, tmp_path / "marker"])
    with pytest.raises(CosodrtError, match="one release"):
        ray_pool.Worker().check("0.0", [])
