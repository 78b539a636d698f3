"""Puts a server, or anything else that answers requests, under the load of several clients at once."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import seconds_of
from benchmarks.server import Server, connect, infer

CLIENTS = 8

Request = list[bytes]
"""The encoded images of one group."""
Connector = Callable[[], AbstractContextManager[Callable[[Request], object]]]
"""Opens one client's connection. The context gives a function that sends a request and waits for its answer."""


class Times(NamedTuple):
    """The seconds that a series of requests took in all, and that each of them took."""

    total: float
    latencies: list[float]


def start_server(bundle: Path, device: str, instances: int | None) -> Server:
    """Serve a bundle on a device. If `instances` is None, the server chooses their number."""
    return Server(bundle, f"--device={device}", *([f"--instances={instances}"] if instances else []))


@contextmanager
def connection(server: Server, protocol: str) -> Iterator[Callable[[Request], object]]:
    """Connect to the server over "http" or "grpc", and yield a function that sends a request."""
    with connect(server.endpoints, protocol) as client:
        yield partial(infer, client, protocol)


def send_requests(connector: Connector, clients: int, requests: list[Request], count: int) -> Times:
    """Send `count` requests, taking `requests` in turn. Each client waits for an answer before it sends again."""
    numbers = itertools.count()

    def client(_: int) -> list[float]:
        latencies = []
        with connector() as send:
            while (number := next(numbers)) < count:
                latencies.append(seconds_of(send, requests[number % len(requests)]))
        return latencies

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies = [latency for part in pool.map(client, range(clients)) for latency in part]
    return Times(time.perf_counter() - start, latencies)
