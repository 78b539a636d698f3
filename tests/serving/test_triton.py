"""The real Triton, through the official client. tools/test-triton makes the environment for these."""

import io
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from cosodrt import images
from cosodrt.serving import triton_model, triton_server

psutil = pytest.importorskip("psutil", reason="tools/test-triton runs these")
pytest.importorskip("tritonclient", reason="tools/test-triton runs these")

from benchmarks.server import PROTOCOLS, Server, ask, connect, free_endpoints  # noqa: E402
from tritonclient.utils import InferenceServerException  # noqa: E402

QUEUE = 8


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with closing(Server(tiny_bundle.folder, "--device=cpu", f"--queue={QUEUE}")) as running:
        yield running


def encoded(folder):
    return [path.read_bytes() for path in images.list_images(folder)]


def assert_same(files, expected):
    for file, wanted in zip(files, expected, strict=True):
        with Image.open(io.BytesIO(file), formats=["PNG"]) as found:
            assert found.mode == "L" and found.size == wanted.shape[::-1]
            assert np.abs(np.asarray(found, int) - wanted).max() <= 1


def blank(side):
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return file.getvalue()


def test_concurrent_clients_each_get_the_maps_of_their_own_group(server, tiny, groups):
    expected = [tiny.predict(images.list_images(folder)) for folder in groups]
    assert np.abs(expected[0][0].astype(int) - expected[1][0]).max() > 1  # so a mix-up would show

    def client(number):
        for _ in range(3):
            assert_same(ask(server.endpoints, PROTOCOLS[number % 2], encoded(groups[number])), expected[number])

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(client, range(8)))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_bad_requests_get_a_clear_error_and_the_server_carries_on(server, tiny, groups, protocol):
    good = encoded(groups[0])
    for files, message in [
        ([], "has no images"),
        ([good[0], b""], r"images\[1\] is not a readable image"),
        ([good[0][:2000], good[1]], r"Cannot read images\[0\]"),
        ([b"x"] * (triton_model.MAX_IMAGES + 1), "1025 images; the limit is 1024"),
        ([blank(5000)] * 41, "1,025 megapixels; the limit is 1,000"),
        ([blank(13000)], "the limit is 160 megapixels"),
    ]:
        with pytest.raises(InferenceServerException, match=message) as refusal:
            ask(server.endpoints, protocol, files)
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    assert_same(ask(server.endpoints, protocol, good), tiny.predict(images.list_images(groups[0])))


def test_it_listens_on_loopback_alone_with_metrics_and_no_remote_control(server, groups):
    listening = {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port)
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {("127.0.0.1", port) for port in server.endpoints.ports().values()}
    ask(server.endpoints, "grpc", encoded(groups[0]))
    assert server.metric("nv_inference_request_success") > 0
    for protocol in PROTOCOLS:
        with connect(server.endpoints, protocol) as client:
            assert client.is_server_ready() and client.is_model_ready("cosodrt")
            for call in (lambda: client.unload_model("cosodrt"), client.get_system_shared_memory_status):
                with pytest.raises(InferenceServerException, match="restricted"):
                    call()


def test_a_full_queue_refuses_at_once(server, groups):
    instance, count = server.processes()[-1], 3 * QUEUE
    instance.suspend()
    with ThreadPoolExecutor(count) as clients:
        try:
            requests = [clients.submit(ask, server.endpoints, "grpc", encoded(groups[0])) for _ in range(count)]
            assert "queue size" in str(next(as_completed(requests, 30)).exception())
        finally:
            instance.resume()
    assert QUEUE <= sum(request.exception() is None for request in requests) < count


def test_a_taken_port_is_named(cli, server, tiny_bundle):
    run = cli("serve", tiny_bundle.folder, "--port", server.endpoints.http)
    assert run.returncode == 1 and f"Cannot listen on 127.0.0.1:{server.endpoints.http}" in run.stderr


def test_a_dead_instance_is_replaced_and_sigterm_finishes_the_work_and_leaves_nothing(tiny_bundle, tiny, groups):
    with closing(Server(tiny_bundle.folder, "--device=cpu")) as server:
        seen = server.processes()
        seen[-1].kill()
        server.wait_until_ready()
        seen += server.processes()
        seen[-1].suspend()  # holds the requests in the server
        with ThreadPoolExecutor(4) as clients, socket.create_connection(("127.0.0.1", server.endpoints.http)):
            requests = [clients.submit(ask, server.endpoints, name, encoded(groups[1])) for name in PROTOCOLS]
            sightings, deadline = 0, time.monotonic() + 10
            while sightings < 5:  # one request is held, and the other stays behind it
                assert time.monotonic() < deadline
                sightings += server.metric("nv_inference_pending_request_count")
                time.sleep(0.02)
            server.process.send_signal(signal.SIGTERM)
            time.sleep(0.2)
            seen[-1].resume()
            for request in requests:
                assert_same(request.result(), tiny.predict(images.list_images(groups[1])))
            assert server.process.wait(30) == 0
    assert not [process for process in seen if process.is_running()]


def test_a_written_repository_loads_by_itself(cli, tiny_bundle, tiny, groups, tmp_path):
    bundle = shutil.copytree(tiny_bundle.folder, tmp_path / "bundle")
    assert cli("serve", bundle, "--repository", tmp_path / "written").returncode == 0
    shutil.rmtree(bundle)
    repository, endpoints = (tmp_path / "written").rename(tmp_path / "moved"), free_endpoints()
    with closing(triton_server.Triton(repository, endpoints)) as triton:
        assert triton.wait_until_ready(threading.Event())
        assert_same(ask(endpoints, "http", encoded(groups[2])), tiny.predict(images.list_images(groups[2])))
    assert sys.dont_write_bytecode or any(repository.glob("cosodrt/1/cosodrt/runtime/__pycache__/pipeline*"))
