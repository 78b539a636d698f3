"""Runs the default model of whichever cosodrt is on the path, for `beside.py`. It uses only what every release has.

Its arguments are a .npy file of frames and the options of `cosodrt.load` as JSON. It prints what it runs, and then
answers each line that it reads with the seconds and the processor's seconds that one prediction took.
"""

import json
import sys
import time

import numpy as np

import cosodrt

if __name__ == "__main__":
    frames, pipeline = list(np.load(sys.argv[1])), cosodrt.load(device="cpu", **json.loads(sys.argv[2]))
    pipeline.predict(frames)
    print(json.dumps([cosodrt.__file__, f"cosodrt {cosodrt.__version__}, {pipeline}"]), flush=True)
    for _ in sys.stdin:
        start, processor_start = time.perf_counter(), time.process_time()
        pipeline.predict(frames)
        print(json.dumps([time.perf_counter() - start, time.process_time() - processor_start]), flush=True)
