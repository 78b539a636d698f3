"""Compares `cosodrt serve` with a pipeline in this process, from the same encoded images to PNG files.

Run it in an environment with the `serve` extra. Each protocol should reach 80 % of the pipeline's throughput.
"""

from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import numpy as np

import cosodrt
from benchmarks.load import CLIENTS, Connector, Request, connection, send_requests, start_server
from benchmarks.measuring import in_turns, require_throughput
from benchmarks.server import PROTOCOLS
from cosodrt import images
from cosodrt.batch.groups import find_groups
from cosodrt.cli.console import print_table

_LEAST_SHARE = 0.8


def run(
    bundle: Path, device: str, instances: int | None, folder: Path, group_size: int, count: int, repeats: int
) -> None:
    """Print the throughput and latency of `count` requests, each of which is the start of one group in `folder`."""
    requests = [[path.read_bytes() for path in group.images[:group_size]] for group in find_groups([folder])]
    pipeline = cosodrt.load(bundle, device=device)

    def answer_here(files: Request) -> list[bytes]:
        return list(map(images.encode_png, pipeline.predict([images.EncodedImage(data, "") for data in files])))

    with closing(start_server(bundle, device, instances)) as server:
        cases: list[tuple[str, int, Connector]] = [
            *(("In process", clients, lambda: nullcontext(answer_here)) for clients in (1, CLIENTS)),
            *((f"Triton, {protocol}", CLIENTS, partial(connection, server, protocol)) for protocol in PROTOCOLS),
        ]
        for _, _, connector in cases[1:]:
            send_requests(connector, 2, requests, 2)  # These requests warm the pipeline and the server up.
        trials = [partial(send_requests, connector, clients, requests, count) for _, clients, connector in cases]
        results = in_turns(trials, repeats)

    sent = sum(len(requests[number % len(requests)]) for number in range(count))
    rates, rows = [], []
    for (name, clients, _), runs in zip(cases, results, strict=True):
        rates.append(sent / np.median([times.total for times in runs]))
        quantiles = np.percentile(np.concatenate([times.latencies for times in runs]), [50, 99])
        rows.append([name, str(clients), f"{rates[-1]:.1f}", *(f"{1000 * value:.0f}" for value in quantiles)])
    print(f"{pipeline}\n{repeats} runs of {count} requests, with {sent} images in each run")
    print_table(["Run", "Clients", "Images/s", "p50 ms", "p99 ms"], rows)
    require_throughput("The slower protocol", min(rates[2:]), max(rates[:2]), _LEAST_SHARE)
