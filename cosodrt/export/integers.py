"""Making the bundle that runs in 8-bit integers on a CPU. It needs neither PyTorch nor images to calibrate with."""

from pathlib import Path

from msgspec.structs import replace

from cosodrt.bundle.folder import Bundle, draft_bundle
from cosodrt.export.networks import check_networks, describe_network
from cosodrt.passes.dynamic_integers import DynamicIntegers
from cosodrt.passes.editing import read, rewrite
from cosodrt.passes.fuse_gelu import FuseGelu
from cosodrt.passes.tensor_types import ForgetTypes
from cosodrt.runtime.reference import CPU_INTEGER_TOLERANCE


def with_integer_products(source: Bundle, folder: Path) -> Bundle:
    """Write a copy of an FP32 bundle whose large matrix products are in integers, check it, and return it.

    A network that has no such product, as a convolutional head, stays as it is. If anything fails, nothing on disk
    changes.
    """
    reference, networks = source.reference(), dict(source.manifest.networks)
    with draft_bundle(folder) as draft:
        for file in source.manifest.files():
            if file not in [network.file for network in networks.values()]:
                draft.add(file.name, source.path(file).read_bytes())
        for name, network in source.manifest.networks.items():
            model = read(serialised := source.path(network.file).read_bytes())
            if not DynamicIntegers()(model).modified:
                draft.add(network.file.name, serialised)
                continue
            graph = rewrite(model, FuseGelu(), ForgetTypes())
            file = draft.add(network.file.name, graph.SerializeToString())
            networks[name] = describe_network(graph, network.signature, file, reference, CPU_INTEGER_TOLERANCE)
        written = draft.finish(replace(source.manifest, precision="int8", cpu_only=True, networks=networks))
        check_networks(written)
    return Bundle(folder, written.manifest)
