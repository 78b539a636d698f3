"""Keeping a forked child from freeing objects that only its parent can use.

A child gets a copy of every object, but none of the threads behind them, and no working CUDA context. The destructor of
an ONNX Runtime session waits for its threads, so a child that freed its copy, as it does on exit, would never end.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

Kept = TypeVar("Kept")
_parents_objects: list[weakref.ref[object]] = []


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` first thing in every child that this process forks."""
    os.register_at_fork(after_in_child=action)


def never_freed_by_children(kept: Kept) -> Kept:
    """Register an object that a forked child must never free, and return it. This process frees it as usual."""
    _parents_objects.append(weakref.ref(kept, _parents_objects.remove))
    return kept


def _keep_parents_objects() -> None:
    for reference in list(_parents_objects):
        # A reference from a Python object would not do, because the interpreter frees all of those on exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference()))


after_fork(_keep_parents_objects)
