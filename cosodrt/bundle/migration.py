"""Reading the manifests of earlier formats. The files of a bundle are never changed."""

from typing import Any

import msgspec

from cosodrt.bundle.contract import Role, Stage


class _Network(msgspec.Struct):
    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]


class _Outline(msgspec.Struct):
    """As much of format 1 as the migration relies on."""

    networks: dict[str, _Network]


def from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest in format 2, which declares each network's stage and each tensor's role.

    In format 1, every tensor is named after its role, and a network decodes if it takes the attention.
    """
    msgspec.convert(manifest, _Outline)  # This names what is missing from a damaged manifest.
    for network in manifest["networks"].values():
        network["stage"] = (Stage.DECODE if Role.ATTENTION.value in network["inputs"] else Stage.ENCODE).value
        for name, tensor in (*network["inputs"].items(), *network["outputs"].items()):
            tensor["role"] = name
    return manifest | {"format": 2}
