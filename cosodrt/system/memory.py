"""Keeping large images from using up the process's memory, and naming the image if one does."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from cosodrt.errors import DeviceError
from cosodrt.system import resources

_BYTES_PER_PIXEL = 12  # Decoding takes about this much at its peak, with the copies for rotation and colour conversion.
_SHARE_FOR_DECODING = 0.25  # The rest of the memory is left to the networks, the maps and the caller.
_SMALL_PIXELS = 1 << 20  # Images this small are not counted, which keeps a lock off the usual path.
_OPENCV_OUT_OF_MEMORY = -4  # The `code` of OpenCV's error when an allocation fails.


class PixelBudget:
    """Lets threads hold up to `most` pixels between them. An image larger than that waits until it is alone."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._held: dict[int, int] = {}  # This has the pixels that each thread holds, by the thread's identifier.
        self._changed = threading.Condition()
        self._next_in_line = threading.Lock()  # Without it, a stream of smaller images could starve a large one.

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        """Wait until these pixels fit in the budget, and hold them for the length of the block.

        A thread that holds pixels already does not wait, as it would otherwise wait for itself.
        """
        thread = threading.get_ident()
        if thread in self._held:
            yield
            return
        with self._next_in_line, self._changed:
            self._changed.wait_for(lambda: not self._held or sum(self._held.values()) + pixels <= self._most)
            self._held[thread] = pixels
        try:
            yield
        finally:
            with self._changed:
                del self._held[thread]
                self._changed.notify()


_budgets: dict[int, PixelBudget] = {}
"""Each process's budget, by process ID. A forked child must not wait for pixels that its parent's threads held."""


def room_for(pixels: int) -> AbstractContextManager[None]:
    """Return a context manager that waits until other threads' images leave room for one of this many pixels."""
    if pixels <= _SMALL_PIXELS:
        return nullcontext()
    most = int(_SHARE_FOR_DECODING * resources.memory() / _BYTES_PER_PIXEL)
    return _budgets.setdefault(os.getpid(), PixelBudget(most)).holding(pixels)


def is_exhausted(error: BaseException) -> bool:
    """Tell whether an error means that memory ran out. OpenCV raises its own type of exception for that."""
    from_opencv = type(error).__module__ == "cv2" and getattr(error, "code", None) == _OPENCV_OUT_OF_MEMORY
    return from_opencv or isinstance(error, MemoryError)


def exhausted_by(name: object) -> DeviceError:
    """Return the error which says that memory ran out while working on `name`."""
    return DeviceError(
        f"Memory ran out while working on {name}; this process may use {resources.memory() / 1e9:.1f} GB. "
        "Allow it more, lower --threads or --max-batch, or scale the images down."
    )


@contextmanager
def working_on(name: object, pixels: int) -> Iterator[None]:
    """Wait for room for an image of this many pixels. If memory runs out in the block, raise an error that names it."""
    try:
        with room_for(pixels):
            yield
    except Exception as error:
        if is_exhausted(error):
            raise exhausted_by(name) from error
        raise
