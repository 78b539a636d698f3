"""PyCUDA frames in, PyCUDA maps out, with no copy. Usage: python pycuda_frames.py [MODEL|BUNDLE]"""

import sys

import pycuda.autoprimaryctx  # noqa: F401 - not autoinit, whose context CuPy and TensorRT do not share
from pycuda import driver, gpuarray

import cosodrt
from cosodrt import images, sample

pipeline = cosodrt.load(sys.argv[1] if sys.argv[1:] else None, device="cuda")
paths = images.list_images(sample.IMAGES)
photos = [images.read_photo(path).pixels for path in paths]

stream = driver.Stream()
frames = [gpuarray.to_gpu_async(photo.copy(), stream=stream) for photo in photos]

for path, saliency in zip(paths, pipeline.predict(frames), strict=True):
    view = gpuarray.GPUArray(saliency.shape, saliency.dtype, gpudata=saliency.data.ptr, base=saliency)
    print(f"{path.name}: {(view.get() > 127).mean():.1%}")
