"""Finding a group's object in each frame of a video file, a camera or a GStreamer pipeline.

Learn the object from photographs with `Pipeline.fit`, and give the state to `stream`. `MapFolder` and `OverlayVideo`
save the results.
"""

from cosodrt.video.frames import LostFramesError
from cosodrt.video.map_folder import MapFolder
from cosodrt.video.overlay import OverlayVideo
from cosodrt.video.sources import VideoSource
from cosodrt.video.streaming import FrameResult, stream

__all__ = ["FrameResult", "LostFramesError", "MapFolder", "OverlayVideo", "VideoSource", "stream"]
