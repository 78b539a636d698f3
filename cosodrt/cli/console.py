"""What the commands print. Messages and progress go to stderr, and results go to stdout."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != ord("\n")}


def printable(text: str) -> str:
    """Return the text with escapes for control characters and invalid bytes, which a file's name may contain."""
    return text.translate(_CONTROLS).encode(errors="backslashreplace").decode()


def say(message: str) -> None:
    """Print a message for the user on stderr."""
    print(printable(message), file=sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def show_messages() -> None:
    """Print the library's log messages on stderr from now on."""
    logger = logging.getLogger("cosodrt")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
    # cosodrt checks for huge images and odd metadata itself, so Pillow's warnings would only repeat its messages.
    warnings.filterwarnings("ignore", module="PIL")


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if stderr is a terminal, and yield a function that adds finished work to it.

    Args:
        description: The bar's label.
        total: The amount of work, or None if it is unknown.
    """
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(description)), total=total)
        yield lambda amount: bar.advance(task, amount)


def print_json(result: object) -> None:
    """Print a result as standard JSON, which has no NaN or infinity."""
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a header and rows as aligned columns of plain text, which are never wrapped or cut."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())
