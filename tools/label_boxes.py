"""Write model-labelled boxes in COCO's format, for `cosodrt train coeg-dino --boxes`.

    python tools/label_boxes.py DUTS-TR-Image boxes.json

The detector is DETR, which needs the packages transformers and timm.
"""

import json
from pathlib import Path
from typing import Any

import torch
import typer
from rich.progress import track
from transformers import DetrForObjectDetection

from cosodrt import images
from cosodrt.io.files import write_atomically
from cosodrt.models.layers import imagenet_input
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.training.hardware import Hardware

DETECTOR, REVISION = "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
SIDE, LOWEST_SCORE = 400, 0.3


def detect(detector: DetrForObjectDetection, file: Path) -> list[dict[str, Any]]:
    """Return the objects that the detector finds in an image, as COCO annotations without an image's id."""
    photo = images.read_photo(file, (SIDE, SIDE))
    height, width = (max(32, 32 * round(side * SIDE / max(photo.size) / 32)) for side in photo.size)
    pixels = imagenet_input()(torch.tensor(downscale_frame(photo.pixels, (height, width)))[None])
    found = detector(pixel_values=pixels.to(detector.device, detector.dtype))
    scores, categories = found.logits[0].float().softmax(1)[:, :-1].max(1)
    centres, sizes = found.pred_boxes[0].float().cpu().split(2, 1)
    boxes = torch.cat([centres - sizes / 2, sizes], 1) * torch.tensor(2 * photo.size[::-1])
    return [
        {"category_id": category, "bbox": [round(value, 1) for value in box], "score": round(score, 3)}
        for category, box, score in zip(categories.tolist(), boxes.tolist(), scores.tolist(), strict=True)
        if score >= LOWEST_SCORE
    ]


@torch.inference_mode()
def main(folder: Path, output: Path, device: str = "auto") -> None:
    """Detect the objects in each image of FOLDER, and write their boxes to the JSON file OUTPUT."""
    hardware = Hardware.choose(device, "auto")
    detector = DetrForObjectDetection.from_pretrained(DETECTOR, revision=REVISION).eval()
    detector.to(hardware.device, hardware.dtype, memory_format=torch.channels_last)
    files = images.list_images(folder)
    labels = {
        "info": {"description": f"Model-labelled by {DETECTOR}"},
        "categories": [{"id": number, "name": name} for number, name in detector.config.id2label.items()],
        "images": [{"id": number, "file_name": file.name} for number, file in enumerate(files)],
        "annotations": [
            {"image_id": number, **box} for number, file in enumerate(track(files)) for box in detect(detector, file)
        ],
    }
    write_atomically(output, json.dumps(labels).encode())


if __name__ == "__main__":
    typer.run(main)
