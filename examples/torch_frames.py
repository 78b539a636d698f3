"""PyTorch frames in, PyTorch maps out, with no copy. Usage: python torch_frames.py [MODEL|BUNDLE]"""

import sys

import torch

import cosodrt
from cosodrt import images, sample

pipeline = cosodrt.load(sys.argv[1] if sys.argv[1:] else None, device="cuda")
paths = images.list_images(sample.IMAGES)

with torch.cuda.stream(torch.cuda.Stream()):
    # 3×H×W uint8, as PyTorch's decoders give them.
    planes = [torch.tensor(images.read_photo(path).pixels).permute(2, 0, 1).contiguous().cuda() for path in paths]
    # A view with the channels last will do. DLPack makes cosodrt wait for PyTorch's current stream.
    maps = pipeline.predict([frame.permute(1, 2, 0) for frame in planes])
    for path, saliency in zip(paths, map(torch.from_dlpack, maps), strict=True):
        print(f"{path.name}: {(saliency > 127).float().mean().item():.1%}")
