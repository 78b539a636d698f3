"""Working out whether a user's video source is a file, a camera or a GStreamer pipeline."""

import glob
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from cosodrt import images
from cosodrt.errors import InputError, MissingExtraError
from cosodrt.images import opencv

VideoSourceLike = int | str | os.PathLike[str]
"""What a user may give as a source: a camera's number, a path, or the text of a GStreamer pipeline."""
_MOTION_JPEG_SUFFIXES = {".mjpeg", ".mjpg"}  # Such a video starts just as a JPEG photograph does.
_VIDEO_SUFFIXES = _MOTION_JPEG_SUFFIXES | {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dv", ".y4m", ".ivf", ".nut"),
    *(".h264", ".264", ".h265", ".265", ".hevc"),
}
_SINK = " ! videoconvert ! video/x-raw,format=BGR ! appsink sync=false max-buffers=1"
_IS_LIVE = r"(?i)is[-_]live\s*=\s*(true|yes|1)"
_EXPECTED = 'a video file, a camera number, or a GStreamer pipeline such as "v4l2src ! videoconvert"'
_REMEDIES = {
    "file": "Check that it is a whole video, in a format that FFmpeg reads.",
    "camera": "Check that it is plugged in, free, and yours to read. A CSI camera needs a GStreamer pipeline.",
    "pipeline": "To see why, run it with gst-launch-1.0 and a fakesink at its end.",
}


def is_video(path: Path) -> bool:
    """Tell whether a file has a video's extension, and does not turn out to hold a photograph."""
    suffix = path.suffix.lower()
    if suffix not in _VIDEO_SUFFIXES or path.name.startswith(".") or not path.is_file():
        return False
    return suffix in _MOTION_JPEG_SUFFIXES or not images.is_image(path)


def has_gstreamer() -> bool:
    """Tell whether OpenCV was built with GStreamer."""
    cv2 = opencv()
    return cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)


@dataclass(frozen=True)
class VideoSource:
    """A video file, a camera or a GStreamer pipeline that has not been opened yet. Make one with `parse`."""

    type: Literal["file", "camera", "pipeline"]
    address: int | str = field(repr=False)
    """The file's path, the camera's number or device, or the pipeline's text."""

    def __post_init__(self) -> None:
        try:
            if self.type != "file":
                str(self.address).encode()
        except UnicodeEncodeError:
            raise InputError(
                f"The source, {self}, has a name in it that is not UTF-8, which would crash OpenCV. Rename that file."
            ) from None

    def __str__(self) -> str:
        """Name the source for messages. A pipeline's text is never shown, as it may hold a camera's password."""
        return {"file": f"{self.address}", "camera": f"camera {self.address}"}.get(self.type, "the GStreamer pipeline")

    @classmethod
    def parse(cls, given: "VideoSourceLike | VideoSource") -> "VideoSource":
        """Work out which type of source a user means, and check it as far as is possible without opening it.

        Args:
            given: A video file, a camera's number or device, or a GStreamer pipeline. A `Path` is never taken for a
                number or a pipeline.

        Raises:
            InputError: It is a URL, a folder or a photograph, or does not exist.
            MissingExtraError: It is a pipeline, and OpenCV was built without GStreamer.
        """
        if isinstance(given, VideoSource):
            return given
        if not isinstance(given, int | str | os.PathLike):
            raise InputError(f"The source is a {type(given).__name__}; expected {_EXPECTED}.")
        text = str(given) if isinstance(given, int) else os.fspath(given)
        if not isinstance(given, os.PathLike):
            # OpenCV would take the hundreds of a larger number for the ID of a capture API.
            if re.fullmatch(r"[0-9]{1,2}", text):
                return cls("camera", int(text))
            if "!" in text and not os.path.exists(text):  # noqa: PTH110 - Path.exists raises on a long text
                return cls._pipeline(text)
            if "://" in text:
                raise InputError(
                    f"The source is a URL; expected {_EXPECTED}. For a network camera, give "
                    '"uridecodebin uri=URL ! videoconvert".'
                )
        return cls._path(Path(text))

    @classmethod
    def _pipeline(cls, text: str) -> "VideoSource":
        if not has_gstreamer():
            raise MissingExtraError(
                f"The source is no file, and has a '!' like a GStreamer pipeline, but OpenCV {opencv().__version__} "
                "here was built without GStreamer, as all of pip's are. Run `pip uninstall opencv-python-headless` "
                "and use JetPack's OpenCV or the system's python3-opencv, in a venv with --system-site-packages."
            )
        return cls("pipeline", text if re.search(r"(^|[\s!])appsink\b", text) else text + _SINK)

    @classmethod
    def _path(cls, path: Path) -> "VideoSource":
        if not path.exists():
            raise InputError(f"{path} does not exist; expected {_EXPECTED}.")
        if path.is_char_device():
            return cls("camera", str(path.resolve()))
        if path.is_dir() or (images.is_image(path) and path.suffix.lower() != ".gif" and not is_video(path)):
            raise InputError(f"{path} is not a video; expected {_EXPECTED}. For images, use `cosodrt predict --state`.")
        # The path is made absolute, or FFmpeg would take the start of "take:2.mp4" for a protocol.
        return cls("file", str(path.absolute()))

    @property
    def waits_for_reader(self) -> bool:
        """Whether the source gives frames only as fast as they are read, as a file does and a camera does not.

        For a pipeline, this is judged from its text.
        """
        if self.type != "pipeline":
            return self.type == "file"
        text = str(self.address)
        return bool(re.search(r"filesrc|splitmuxsrc|file://|videotestsrc", text)) and not re.search(_IS_LIVE, text)

    def files(self) -> list[Path]:
        """Return the files that the source reads. For a pipeline, these are the existing ones that its text names."""
        if self.type != "pipeline":
            return [Path(str(self.address))] if self.type == "file" else []
        words = shlex.shlex(str(self.address), posix=True)
        words.whitespace, words.whitespace_split, words.commenters, words.quotes = " \t\r\n!=", True, "", '"'
        try:
            names = [unquote(urlsplit(word).path) if word.startswith("file:") else word for word in words]
        except ValueError as error:
            raise InputError(f"The GStreamer pipeline cannot be read ({error}). Check its quotes.") from error
        # Besides plain names, splitmuxsrc takes a glob, and multifilesrc a name with a counter such as %06d.
        patterns = [pattern for name in names for pattern in (glob.escape(name), re.sub(r"%\d*d", "[0-9]*", name))]
        return [Path(found) for pattern in patterns for found in glob.glob(pattern)]  # noqa: PTH207

    def failure(self, what: str) -> InputError:
        """Return an error that says `what` went wrong, with advice for this type of source."""
        return InputError(f"The source, {self}, {what}. {_REMEDIES[self.type]}")
