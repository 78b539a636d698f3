"""Fit once, then stream: mark a group's object in each frame of a video file, a camera or a GStreamer pipeline."""

from cosodrt.video.map_folder import MapFolder
from cosodrt.video.marking import Marked, stream
from cosodrt.video.overlay import OverlayVideo
from cosodrt.video.shots import LostFramesError
from cosodrt.video.sources import Source

__all__ = ["LostFramesError", "MapFolder", "Marked", "OverlayVideo", "Source", "stream"]
