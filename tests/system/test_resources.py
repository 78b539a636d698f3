"""Threads and memory stay within what a container, or the user, allows."""

import os
import subprocess
import sys

import pytest

import cosodrt
from cosodrt import sample
from cosodrt.system import resources


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Gives a function that lays out control groups on a machine with 32 cores."""

    def forget():
        resources._cpu_quota.cache_clear()
        resources.memory.cache_clear()

    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        forget()

    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(resources, "_visible_cores", lambda: 32)
    yield lay_out
    forget()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 32),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 32),
        ("0::/", {}, 32),
    ],
)
def test_cores_follow_the_cpu_quota(container, membership, files, cores):
    container(membership, files)
    assert resources.cores() == cores


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/pod/app", "pod/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_memory_follows_the_containers_limit(container, membership, file):
    container(membership, {file: 500_000_000})
    assert resources.memory() == 500_000_000


def test_a_bad_number_of_threads_is_refused():
    with pytest.raises(cosodrt.CosodrtError, match="expected 1 or more"):
        cosodrt.load(threads=0)


REPORT_THREADS = """
import atexit, cv2, threadpoolctl
from cosodrt.runtime.backends.onnx_runtime import sessions
from cosodrt.system import resources

counts, open_session = [], sessions.open_session
sessions.open_session = lambda *arguments: counts.append(arguments[-1]) or open_session(*arguments)

@atexit.register
def report():
    import scipy.linalg  # It brings a BLAS of its own, which starts only now.
    libraries = [library["num_threads"] for library in threadpoolctl.threadpool_info()]
    print(len(counts), {*counts, *libraries, cv2.getNumThreads(), resources.cores()})
"""


@pytest.mark.parametrize(
    "start",
    [
        "from cosodrt.cli import main; main()",
        "import cosodrt, sys; resources._cpu_quota = lambda: 1; cosodrt.load(sys.argv[-1], device='cpu')",
    ],
    ids=["option", "quota"],
)
def test_every_library_keeps_to_the_limit(tiny_bundle, tmp_path, start):
    arguments = "predict", sample.IMAGES, "-o", tmp_path, "--threads=1", "--device=cpu", "--model", tiny_bundle.folder
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", REPORT_THREADS + start, *arguments]
    assert subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout == "2 {1}\n"
