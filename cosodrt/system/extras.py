"""Optional dependencies, imported when a feature needs them."""

import importlib
import importlib.util
from types import ModuleType

from cosodrt.errors import MissingExtraError, first_line


def installed(module: str) -> bool:
    """Tell whether a top-level module is installed, without the cost of importing it."""
    return importlib.util.find_spec(module) is not None


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Import `module`, or raise a MissingExtraError that says that `feature` needs `extra`, and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs the '{extra}' extra ({first_line(error)}). "
            f'In the cosodrt checkout, run: pip install ".[{extra}]"'
        ) from error
