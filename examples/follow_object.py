"""Learn an object from photographs, then follow it through a video, a camera or a GStreamer pipeline.

Usage: python follow_object.py PHOTOS SOURCE [MODEL|BUNDLE]
"""

import sys
from pathlib import Path

import cosodrt
from cosodrt import images, video

photos, source, *model = sys.argv[1:]
pipeline = cosodrt.load(*model)
state = pipeline.fit(images.list_images(Path(photos)))

try:
    for marked in video.stream(pipeline, source, state):
        print(f"{marked.time:.2f} s: {marked.box or 'not in view'}")
except video.LostFramesError as error:  # This comes last, after every frame that can be read.
    sys.exit(str(error))
