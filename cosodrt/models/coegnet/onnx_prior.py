"""A user's own ONNX saliency model as CoEG-Net's prior."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cosodrt import images, sample
from cosodrt.errors import WeightsError
from cosodrt.images import Size
from cosodrt.models.onnx_file import EPSILON, OnnxFile, is_float
from cosodrt.runtime.devices.cpu import downscale_frame

CONVENTION = (
    "one float32 input N×3×H×W (RGB, 0 to 1) and one float32 output N×1×H×W or N×H×W (saliency, 0 to 1), "
    "with N dynamic or 1"
)
_ROUNDING = 1e-3
"""How far rounding may move a saliency value between batches. It is a quarter of a map's grey level."""


class OnnxPrior(nn.Module):
    """Runs the user's file unchanged and returns logits. It is the reference for the graph that is exported from it."""

    def __init__(self, path: Path, size: Size | None, default_size: Size) -> None:
        super().__init__()
        self._file = file = OnnxFile(path, CONVENTION, size, default_size)
        if not (len(file.outputs) == 1 and is_float(file.outputs[0]) and file.batch in (None, 1)):
            raise file.wrong_form()
        self.path, self.model, self.batch, self.size = path, file.model, file.batch, file.size
        # This trial run refuses a wrong output before any long work starts.
        self._saliency(np.zeros((1, *self.size, 3), np.uint8))
        if self.batch is None:
            self._check_independence()

    def _saliency(self, frames: np.ndarray) -> np.ndarray:
        """Run the model on N×H×W×3 uint8 frames as one batch, and return N×H×W values."""
        return self._file.maps(frames, self._file.outputs[0].name)

    def _one_by_one(self, frames: np.ndarray) -> np.ndarray:
        return np.concatenate([self._saliency(frame[None]) for frame in frames])

    def _check_independence(self) -> None:
        """Refuse a model whose map of an image depends on the other images in its batch.

        The batch holds a dim and a black picture besides photographs. Scaling by the batch's extremes would not show
        on pictures that all reach those extremes by themselves.
        """
        first, second = (
            downscale_frame(images.read_photo(sample.IMAGES / name).pixels, self.size)
            for name in ("astronaut.jpg", "cat.jpg")
        )
        frames = np.stack([first, second // 4, np.zeros_like(first), second])
        change = np.abs(self._saliency(frames) - self._one_by_one(frames)).max()
        if change > _ROUNDING:
            raise WeightsError(
                f"{self.path} mixes the images of a batch: a map changes by up to {255 * change:.2f} of 255 levels "
                "when its image runs beside others, and a prior must judge each image alone. Export it again in eval "
                "mode and with no statistics taken over the batch, or with N fixed at 1."
            )

    def forward(self, image: Tensor) -> Tensor:
        saliency = torch.from_numpy(self._one_by_one(image.cpu().numpy()))
        return ((saliency + EPSILON).log() - (1 + EPSILON - saliency).log()).to(image.device)
