"""The trust store, which records the engines that this user built and those that passed their check.

An engine is native code, so one from elsewhere is not loaded unless the user allows it.
"""

import hashlib
import os
from pathlib import Path
from typing import Literal

from cosodrt.io import cache

_FOLDER = "ledger"
Fact = Literal["built", "checked-in-every-profile"]


def digest(plan: bytes | memoryview) -> str:
    return hashlib.sha256(plan).hexdigest()


def _entry(plan_digest: str, fact: Fact) -> Path:
    return cache.root() / _FOLDER / f"{plan_digest}.{os.getuid()}.{fact}"


def check_writable() -> None:
    """Raise an error that says what to do if the store cannot be written, as in a read-only cache."""
    cache.folder(_FOLDER)


def record(plan_digest: str, fact: Fact) -> None:
    check_writable()
    _entry(plan_digest, fact).touch()


def holds(plan_digest: str, fact: Fact) -> bool:
    """Tell whether the fact is on record. In a cache that several users share, only this user's entries count."""
    entry = _entry(plan_digest, fact)
    return entry.exists() and entry.lstat().st_uid == os.getuid()
