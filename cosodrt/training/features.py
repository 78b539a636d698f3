"""The feature maps of a frozen backbone, which are either computed for each batch or read from a cache on disk."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from cosodrt.models.layers import imagenet_input
from cosodrt.training.cache import ArrayCache
from cosodrt.training.hardware import Batch, Hardware, in_order
from cosodrt.training.pairs import Progress
from cosodrt.training.scenes import SceneViews

_BATCH = 8


def _quantise(feature_maps: list[Tensor]) -> np.ndarray:
    """Return a record for each image, which holds its feature maps in 8 bits with a scale for each channel."""
    fields = {}
    for index, feature_map in enumerate(feature_maps):
        values = feature_map.float().movedim(1, 3)
        scale = values.abs().amax((1, 2), keepdim=True).clamp(min=1e-6) / 127
        fields[f"scale{index}"] = scale.cpu().numpy()
        fields[f"map{index}"] = (values / scale).round().to(torch.int8).cpu().numpy()
    records = np.empty(len(feature_maps[0]), [(name, array.dtype, array.shape[1:]) for name, array in fields.items()])
    for name, array in fields.items():
        records[name] = array
    return records


class BackboneFeatures:
    """Gives a backbone's feature maps for batches that come from `views`."""

    def __init__(self, backbone: nn.Module, views: SceneViews, hardware: Hardware) -> None:
        self.backbone, self.views, self.hardware = backbone, views, hardware
        self.normalise = imagenet_input().to(hardware.device)
        self.caches: list[ArrayCache] = []
        """Entry n holds the feature maps for view n of every sample."""

    def fill_cache(self, count: int, backbone_hash: str, progress: Progress) -> None:
        """Compute the feature maps of each sample's first views, unless an earlier run has cached them.

        Args:
            count: The number of views.
            backbone_hash: Identifies the backbone's weights, so that another backbone's features are not reused.
            progress: Reports the work.
        """
        samples = self.views.cache.path
        for view in range(count):
            depends_on = (samples.name, type(self.views).__name__, self.views.seed, view, backbone_hash)
            grid = getattr(self.backbone, "grid", None)  # Only a transformer has a choice of grids.
            cache = ArrayCache(samples.parent, "features", *depends_on, grid, self.hardware.precision)
            self.caches.append(cache.fill(len(self.views), self._records(view, progress)))

    def _records(self, view: int, progress: Progress) -> Iterator[np.ndarray]:
        with progress(f"Computing features of view {view + 1}", len(self.views)) as advance:
            for batch in self.hardware.batches(self.views, in_order(len(self.views), _BATCH, view)):
                yield from map(np.asarray, _quantise(self(batch)))
                advance(len(batch.keys))

    @torch.no_grad()
    def __call__(self, batch: Batch, which: slice = slice(None)) -> list[Tensor]:
        """Return the batch's N×C×h×w feature maps, from shallow to deep. `which` selects some of them."""
        if any(view >= len(self.caches) for view, _ in batch.keys):
            with self.hardware.autocast():
                return self.backbone(self.normalise(batch.image))[which]
        records = [self.caches[view].rows[index] for view, index in batch.keys]

        def field(name: str) -> Tensor:
            return torch.from_numpy(np.stack([record[name] for record in records])).to(self.hardware.device)

        return [
            field(f"map{index}").to(self.hardware.dtype).mul_(field(f"scale{index}")).movedim(3, 1)
            for index in range(len(records[0]) // 2)[which]
        ]
