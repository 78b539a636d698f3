"""Finding TensorRT or TensorRT-RTX, and collecting its log messages."""

import functools
import importlib
import logging
import threading
from dataclasses import dataclass
from typing import Any

from cosodrt.errors import DeviceError, EngineError, MissingExtraError, first_line
from cosodrt.system import extras

logger = logging.getLogger(__name__)
_RTX = ("tensorrt_rtx", "tensorrt_rtx_bindings")
_MODULES = ("tensorrt", *_RTX)
_OLDEST = (10, 3)


@dataclass(frozen=True)
class Library:
    trt: Any
    rtx: bool
    logger: Any
    """TensorRT keeps the first logger that it is given, so there is only this one."""

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.trt.__version__}"

    def start(self, constructor: Any) -> Any:
        """Return a new Builder or Runtime, and forget the messages that were logged so far."""
        self.logger.take()
        try:
            return constructor(self.logger)
        except TypeError as error:  # This is how the bindings report a constructor that returned null.
            raise self.failure("start", "Run `cosodrt doctor`, or use --device cpu.") from error

    def failure(self, what: str, remedy: str) -> EngineError:
        """Return an error that quotes TensorRT's log, because most of its calls fail by returning None or False."""
        said = "\n  ".join(self.logger.take()[:5]) or "(it gave no message)"
        return EngineError(f"{self.name} could not {what}:\n  {said}\n{remedy}")


def _make_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self._lock, self._errors = threading.Lock(), list[str]()

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                with self._lock:
                    self._errors.append(message.strip())
            elif int(severity) == int(trt.ILogger.WARNING):
                logger.debug("%s", message)

        def take(self) -> list[str]:
            with self._lock:
                errors, self._errors = self._errors, []
            return errors

    return Logger()


def is_installed() -> bool:
    return any(map(extras.installed, _MODULES))


def check_version(version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise DeviceError(
            f"TensorRT {version} is too old; cosodrt needs 10.3 or later. On a Jetson, install JetPack 6.1 or "
            'later; elsewhere, run pip install ".[tensorrt]". Or use --device cpu.'
        )


@functools.cache
def _import(module: str) -> Library:
    try:
        trt = importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"{module} is installed but does not load ({first_line(error)}). Run `cosodrt doctor`, or use --device cpu."
        ) from error
    if module not in _RTX:
        check_version(trt.__version__)
    return Library(trt, module in _RTX, _make_logger(trt))


def load(rtx_only: bool = False) -> Library:
    """Return TensorRT if it is installed, and otherwise TensorRT-RTX."""
    for module in filter(extras.installed, _RTX if rtx_only else _MODULES):
        return _import(module)
    feature, extra = ("Building for a --target", "rtx") if rtx_only else ("Building or running engines", "tensorrt")
    raise MissingExtraError(
        f"{feature} needs the '{extra}' extra. In the cosodrt checkout, run: pip install \".[{extra}]\""
    )
