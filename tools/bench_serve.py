"""Time `cosodrt serve` beside the pipeline in this process, from the same encoded images to PNG files.

    python tools/bench_serve.py BUNDLE GROUPS             # fails under 80 % of the in-process throughput
    python tools/bench_serve.py BUNDLE --soak 10000       # fails on an error, or if memory grows by 2 %

Run it in the environment of the serve extra. A request is the first images of one folder of GROUPS.
"""

import argparse
import io
import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from serving_load import PROTOCOLS, Server, connect, infer

import cosodrt
from cosodrt import images, sample
from cosodrt.batch.groups import find_groups
from cosodrt.cli.console import print_table

Request = list[bytes]
Caller = Callable[[], AbstractContextManager[Callable[[Request], object]]]
CLIENTS = 8


def drive(caller: Caller, clients: int, requests: list[Request], count: int) -> tuple[float, list[float]]:
    """Send `count` requests, each client waiting for its last answer. Gives the seconds of all, and of each."""
    numbers = itertools.count()

    def client(_: int) -> list[float]:
        latencies = []
        with caller() as send:
            while (number := next(numbers)) < count:
                start = time.perf_counter()
                send(requests[number % len(requests)])
                latencies.append(time.perf_counter() - start)
        return latencies

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies = [latency for part in pool.map(client, range(clients)) for latency in part]
    return time.perf_counter() - start, latencies


@contextmanager
def remote(server: Server, protocol: str) -> Iterator[Callable[[Request], object]]:
    with connect(server.endpoints, protocol) as client:
        yield partial(infer, client, protocol)


def compare(server: Server, options: argparse.Namespace) -> bool:
    groups = find_groups([options.groups])
    requests = [[path.read_bytes() for path in group.images[: options.images]] for group in groups]
    pipeline = cosodrt.load(options.bundle, device=options.device)

    def local(files: Request) -> list[bytes]:
        return list(map(images.encode_png, pipeline.predict([images.Encoded(data, "") for data in files])))

    runs: list[tuple[str, int, Caller]] = [
        *(("In process", clients, lambda: nullcontext(local)) for clients in (1, CLIENTS)),
        *((f"Triton, {protocol}", CLIENTS, partial(remote, server, protocol)) for protocol in PROTOCOLS),
    ]
    for _, _, caller in runs[1:]:
        drive(caller, 2, requests, 2)
    rounds = [[drive(caller, n, requests, options.requests) for _, n, caller in runs] for _ in range(options.repeats)]
    sent = sum(len(requests[number % len(requests)]) for number in range(options.requests))
    rates, rows = [], []
    for (name, clients, _), results in zip(runs, zip(*rounds, strict=True), strict=True):
        rates.append(sent / np.median([seconds for seconds, _ in results]))
        quantiles = np.percentile(np.concatenate([latencies for _, latencies in results]), [50, 99])
        rows.append([name, str(clients), f"{rates[-1]:.1f}", *(f"{1000 * value:.0f}" for value in quantiles)])
    print(f"{pipeline}\n{options.repeats} rounds of {options.requests} requests, with {sent} images in each round")
    print_table(["Run", "Clients", "Images/s", "p50 ms", "p99 ms"], rows)
    share = min(rates[2:]) / max(rates[:2])
    print(f"The slower protocol has {share:.0%} of the faster in-process figure.")
    return share >= 0.8


def held_bytes(server: Server) -> int:
    """Heaps and shared memory. Pages of files are left out: the kernel drops them at will, which could hide a leak."""
    total = 0
    for process in server.processes():
        status = Path(f"/proc/{process.pid}/status").read_text()
        total += 1024 * sum(map(int, re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status, re.MULTILINE)))
    return total


def soak(server: Server, count: int) -> bool:
    """Thumbnails in many sizes. Only one request in twenty is a pair, as fits are slow. A failure raises."""
    thumbnails = []
    for number, path in zip(range(40), itertools.cycle(images.list_images(sample.IMAGES))):
        Image.open(path).resize((64 + number, 96 - number)).save(file := io.BytesIO(), "JPEG")
        thumbnails.append(file.getvalue())
    requests = [thumbnails[number : number + (1 if number % 20 else 2)] for number in range(len(thumbnails))]
    megabytes = []
    for part in range(10):
        drive(partial(remote, server, PROTOCOLS[part % 2]), CLIENTS, requests, count // 10)
        megabytes.append(held_bytes(server) / 1e6)
        print(f"{(part + 1) * (count // 10)} requests: {megabytes[-1]:.1f} MB", flush=True)
    answered, failed = (server.metric(f"nv_inference_request_{name}") for name in ("success", "failure"))
    growth = megabytes[-1] / megabytes[1] - 1  # from when both protocols are warm
    print(f"Triton counts {answered:.0f} successes and {failed:.0f} failures. Memory changed by {growth:+.1%}.")
    return answered == count // 10 * 10 and not failed and growth < 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("groups", type=Path, nargs="?", default=sample.IMAGES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--instances", type=int)
    parser.add_argument("--images", type=int, default=5, help="in a request")
    parser.add_argument("--requests", type=int, default=16, help="in a round")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    options = parser.parse_args()
    instances = [f"--instances={options.instances}"] if options.instances else []
    with closing(Server(options.bundle, f"--device={options.device}", *instances)) as server:
        passed = soak(server, options.soak) if options.soak else compare(server, options)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
