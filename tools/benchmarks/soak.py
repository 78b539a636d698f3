"""Sends `cosodrt serve` many small requests, and fails on an error or if its memory grows by 2 %.

Run it in an environment with the `serve` extra.
"""

import io
import itertools
import re
from contextlib import closing
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.load import CLIENTS, Request, connection, send_requests, start_server
from benchmarks.measuring import BenchmarkError
from benchmarks.server import PROTOCOLS, Server
from cosodrt import images, sample

_ROUNDS = 10
_MOST_GROWTH = 0.02


def _megabytes(server: Server) -> float:
    """Return the server's heaps and shared memory.

    Mapped files are left out, because the kernel may drop their pages at any time, which could hide a leak.
    """
    kibibytes = 0
    for process in server.processes():
        status = Path(f"/proc/{process.pid}/status").read_text()
        kibibytes += sum(map(int, re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status, re.MULTILINE)))
    return kibibytes * 1024 / 1e6


def _small_requests() -> list[Request]:
    """Return thumbnails of many sizes. Only one request in twenty has two images, because fitting a group is slow."""
    thumbnails = []
    for number, path in zip(range(40), itertools.cycle(images.list_images(sample.IMAGES))):
        Image.open(path).resize((64 + number, 96 - number)).save(file := io.BytesIO(), "JPEG")
        thumbnails.append(file.getvalue())
    return [thumbnails[number : number + (1 if number % 20 else 2)] for number in range(len(thumbnails))]


def run(bundle: Path, device: str, instances: int | None, count: int) -> None:
    """Send `count` requests in rounds that alternate between the protocols, and print the memory after each round."""
    requests, per_round, megabytes = _small_requests(), max(1, count // _ROUNDS), []
    with closing(start_server(bundle, device, instances)) as server:
        for number, protocol in zip(range(1, _ROUNDS + 1), itertools.cycle(PROTOCOLS)):
            send_requests(partial(connection, server, protocol), CLIENTS, requests, per_round)
            megabytes.append(_megabytes(server))
            print(f"{number * per_round} requests: {megabytes[-1]:.1f} MB", flush=True)
        answered, failed = (server.metric(f"nv_inference_request_{name}") for name in ("success", "failure"))
    # Growth is measured from the first round after which every protocol has been used.
    growth = megabytes[-1] / megabytes[len(PROTOCOLS) - 1] - 1
    print(f"Triton counts {answered:.0f} successes and {failed:.0f} failures. Memory changed by {growth:+.1%}.")
    if answered != _ROUNDS * per_round or failed or growth >= _MOST_GROWTH:
        raise BenchmarkError(f"The target is an answer to every request, and growth of under {_MOST_GROWTH:.0%}.")
