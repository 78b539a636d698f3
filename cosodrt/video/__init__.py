"""Fit once, then stream: mark a group's object in each frame of a video file, a camera or a GStreamer pipeline."""

from cosodrt.video.marking import Marked, stream
from cosodrt.video.recording import MapFolder, OverlayVideo
from cosodrt.video.sources import Source

__all__ = ["MapFolder", "Marked", "OverlayVideo", "Source", "stream"]
