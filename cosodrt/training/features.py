"""A frozen backbone's taps: computed for each batch, or once for each view and then kept on disk."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from cosodrt.models.layers import imagenet_input
from cosodrt.training.cache import Shelf
from cosodrt.training.hardware import Batch, Hardware, in_order
from cosodrt.training.pairs import Progress
from cosodrt.training.scenes import Scenes

_BATCH = 8


def _pack(taps: list[Tensor]) -> np.ndarray:
    """A record for each image, with its taps in 8 bits and a scale for each channel."""
    fields = {}
    for index, tap in enumerate(taps):
        tap = tap.float().movedim(1, 3)
        scale = tap.abs().amax((1, 2), keepdim=True).clamp(min=1e-6) / 127
        fields[f"scale{index}"] = scale.cpu().numpy()
        fields[f"tap{index}"] = (tap / scale).round().to(torch.int8).cpu().numpy()
    records = np.empty(len(taps[0]), [(name, array.dtype, array.shape[1:]) for name, array in fields.items()])
    for name, array in fields.items():
        records[name] = array
    return records


class Features:
    """The taps of one set of views. `shelves[n]`, where there is one, holds view n of every picture."""

    def __init__(self, backbone: nn.Module, views: Scenes, hardware: Hardware) -> None:
        self.backbone, self.views, self.hardware = backbone, views, hardware
        self.normalise = imagenet_input().to(hardware.device)
        self.shelves: list[Shelf] = []

    def keep(self, count: int, backbone_hash: str, progress: Progress) -> None:
        """Compute and shelve the first `count` views."""
        source = self.views.shelf.path
        for view in range(count):
            depends_on = (source.name, type(self.views).__name__, self.views.seed, view, backbone_hash)
            shelf = Shelf(source.parent, "features", *depends_on, self.hardware.precision)
            self.shelves.append(shelf.fill(len(self.views), self._records(view, progress)))

    def _records(self, view: int, progress: Progress) -> Iterator[np.ndarray]:
        with progress(f"Computing features of view {view + 1}", len(self.views)) as advance:
            for batch in self.hardware.batches(self.views, in_order(len(self.views), _BATCH, view)):
                yield from map(np.asarray, _pack(self(batch)))
                advance(len(batch.keys))

    @torch.no_grad()
    def __call__(self, batch: Batch, taps: slice = slice(None)) -> list[Tensor]:
        if any(view >= len(self.shelves) for view, _ in batch.keys):
            with self.hardware.autocast():
                return self.backbone(self.normalise(batch.image))[taps]
        records = [self.shelves[view].rows[index] for view, index in batch.keys]

        def field(name: str) -> Tensor:
            return torch.from_numpy(np.stack([record[name] for record in records])).to(self.hardware.device)

        return [
            field(f"tap{index}").to(self.hardware.dtype).mul_(field(f"scale{index}")).movedim(3, 1)
            for index in range(len(records[0]) // 2)[taps]
        ]
