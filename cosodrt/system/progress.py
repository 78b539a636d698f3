"""Reporting the progress of long work through the log, so that it shows in a pipe or a notebook too."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
SECONDS_BETWEEN_REPORTS = 5.0


def counted(items: Iterable[Item], total: int, done: str) -> Iterator[Item]:
    """Yield the items, and every few seconds log a line such as "12 of 93 layers tried". `done` is its last words."""
    last_report = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_report >= SECONDS_BETWEEN_REPORTS:
            logger.info("  %d of %d %s", count, total, done)
            last_report = time.monotonic()
