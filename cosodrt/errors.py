"""The errors that users are meant to read. Each says what was given, what was expected and what to do."""

from collections.abc import Sequence


class CosodrtError(Exception):
    """The base class of every error that cosodrt raises on purpose."""


class InputError(CosodrtError, ValueError):
    """An image, array, folder or option cannot be used."""


class WeightsError(CosodrtError):
    """A checkpoint is missing, damaged, or belongs to another network."""


class BundleError(CosodrtError):
    """A bundle is damaged, or of a format that this release cannot read."""


class EngineError(CosodrtError):
    """TensorRT could not build, load or run an engine."""


class DeviceError(CosodrtError):
    """The device or back end is unavailable, or out of memory."""


class MissingExtraError(CosodrtError, ImportError):
    """An optional dependency is not installed."""


class NumericalError(CosodrtError):
    """A network gave values that are not finite, or that differ from its reference."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, shortened so that one of our messages can quote it."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def first_few(names: Sequence[str], most: int = 3) -> str:
    """Join the first `most` names for a message, and count the rest, as in "a, b, c and 4 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
