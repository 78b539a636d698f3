"""Joining a Ray cluster, or starting a private one on this machine."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from cosodrt.errors import DeviceError, InputError, first_line
from cosodrt.system import extras
from cosodrt.system.resources import cores

# Despite its name, this is Ray's switch for a single machine on any system. It makes 127.0.0.1 the node's address, and
# every server binds to that. Otherwise Ray binds to all interfaces, and finds its address from the route to a public
# DNS server.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_TOKEN = secrets.token_hex(32)  # Ray reads the token only once in a process, so it must not change.
_CONNECT_SECONDS = 10
_OBJECT_STORE = 128 << 20  # Ray's object store can be this small, because only paths and reports pass through it.


def require_ray() -> Any:
    return extras.require("ray", "ray", "--ray")


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def private_environment(home: Path) -> dict[str, str]:
    """Return the environment for a cluster that stays on loopback, sends no usage reports and requires a token.

    Even with usage reports off, Ray asks the clouds' metadata addresses where it runs, unless the home folder has a
    cluster configuration. No setting stops that, so Ray's own processes get `home`, with an empty configuration.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **_LOOPBACK,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def _start(address: str, **settings: object) -> None:
    ray = require_ray()
    try:
        host, _, port = address.rpartition(":")
        if host:  # The address is tried first, because Ray would go on retrying a wrong one for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **settings)
    except Exception as error:  # Ray's exceptions have no common base class.
        remedy = "Give the HOST:PORT of a running cluster's head, from one of its nodes, or use --ray local"
        if address == "local":
            remedy = "See its logs in /tmp/ray, or leave --ray out"
        raise DeviceError(f"Cannot use Ray at '{address}' ({first_line(error)}). {remedy}.") from error


def _start_local(stack: ExitStack) -> None:
    if "ray" in sys.modules and require_ray()._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError(
            "Ray was imported before --ray local could hold it to the loopback address. "
            "Run cosodrt as a process of its own, or start a cluster and give its address."
        )
    variables = private_environment(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cosodrt-ray-"))))
    daemons_only = {"HOME": variables.pop("HOME")}
    workers = {"env_vars": {"HOME": str(Path.home())}}  # The workers need the real home folder, where their caches are.
    stack.enter_context(_environment(variables))
    with _environment(daemons_only):
        _start(
            "local", num_cpus=cores(), include_dashboard=False, object_store_memory=_OBJECT_STORE, runtime_env=workers
        )


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Make the main thread a driver of the cluster at `address`. "local" starts one, and stops it afterwards."""
    if "://" in address or not address:
        raise InputError(
            f"The Ray address is '{address}'; expected HOST:PORT, auto or local. "
            "cosodrt reads the same folders as its workers, so run it on one of the cluster's nodes."
        )
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its notices of dead workers to stdout.
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if address == "local":
            _start_local(stack)
        else:
            # Without this setting, Ray would replace a loopback address with an external one.
            if address.rpartition(":")[0] in ("localhost", "127.0.0.1"):
                stack.enter_context(_environment(_LOOPBACK))
            _start(address)
        stack.callback(require_ray().shutdown)
        # Ray's own handler would print a crash report.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        yield
