"""CuPy frames in, CuPy maps out, on a stream of the caller's. Usage: python cupy_frames.py [MODEL|BUNDLE]"""

import sys

import cupy

import cosodrt
from cosodrt import images, sample

pipeline = cosodrt.load(sys.argv[1] if sys.argv[1:] else None, device="cuda")
paths = images.list_images(sample.IMAGES)

with cupy.cuda.Stream(non_blocking=True):
    frames = [cupy.asarray(images.read_photo(path).pixels) for path in paths]
    maps = pipeline.predict(frames)  # waits for what is queued on CuPy's current stream
    for path, saliency in zip(paths, maps, strict=True):
        print(f"{path.name}: {float((saliency > 127).mean()):.1%}")
