"""Finding a usable engine, or building one. None is kept or used before it has passed its check."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from cosodrt.bundle.folder import ENGINES, Bundle
from cosodrt.engines import trust_store
from cosodrt.engines.builder import BuildSettings, Target, build_plan, default_batch
from cosodrt.errors import EngineError, NumericalError
from cosodrt.io import cache
from cosodrt.io.files import write_atomically

logger = logging.getLogger(__name__)
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Loader(Generic[Loaded]):
    """How to load a serialised engine, and how to check the result."""

    load: Callable[[bytes | memoryview], Loaded]
    """This raises an EngineError if TensorRT refuses the plan."""
    check: Callable[[Loaded], None] | None
    """This raises a NumericalError if the outputs are wrong. It is None if the engine's GPU is not in this machine."""


@dataclass(frozen=True)
class Engines:
    """The engines of one network for one target."""

    bundle: Bundle
    network: str
    target: Target

    @property
    def _graph(self) -> str:
        return f"{self.network}-{self.bundle.network(self.network).file.sha256[:16]}"

    @property
    def _stem(self) -> str:
        return f"{self._graph}-{self.target.key}"

    def path(self, folder: Path, max_batch: int) -> Path:
        return folder / ENGINES / f"{self._stem}-b{max_batch}.engine"

    def _candidates(self, max_batch: int | None, may_build: bool) -> list[Path]:
        """Return the stored engines that may be used, with the best first.

        An engine for any batch gives the right maps, but a smaller batch is slower, and a larger one takes more memory.
        """
        wanted = max_batch or default_batch(self.bundle.manifest.size)
        found = []
        for place, folder in enumerate((self.bundle.folder, cache.root())):
            for path in (folder / ENGINES).glob(f"{self._stem}-b*.engine"):
                if (digits := path.stem.rpartition("-b")[2]).isdecimal():
                    suits = int(digits) == wanted or (max_batch is None and (place == 0 or int(digits) > wanted))
                    found.append((not suits, place, abs(int(digits) - wanted), path))
        return [path for unsuited, _, _, path in sorted(found) if not (unsuited and may_build)]

    def reuse(self, path: Path, loader: Loader[Loaded], trust: bool = False) -> Loaded | None:
        """Load the engine at `path`. Return None if someone else built it, or if it is damaged or stale."""
        plan = path.read_bytes()
        digest = trust_store.digest(plan)
        if not trust and not trust_store.holds(digest, "built"):
            logger.warning("Passing over %s: you did not build it, or it has changed. See --trust-engines.", path)
            return None
        try:
            loaded = loader.load(plan)
        except EngineError as error:
            logger.warning("Passing over %s, which is stale. %s", path, error)
            return None
        if loader.check and not trust_store.holds(digest, "checked-in-every-profile"):
            try:
                loader.check(loaded)
            except NumericalError as error:
                logger.warning("Passing over %s. %s", path, error)
                return None
            with suppress(OSError):  # In a read-only cache, the engine is checked again on each run.
                trust_store.record(digest, "checked-in-every-profile")
        return loaded

    def build(self, folder: Path, settings: BuildSettings, loader: Loader[Loaded]) -> Loaded:
        """Build an engine, check it, and store it under `folder`."""
        path, network = self.path(folder, settings.max_batch), self.bundle.network(self.network)
        trust_store.check_writable()  # If the build could not be recorded, fail before the long work.
        logger.info("Building the %s engine with %s into %s", self.network, self.target.library.name, path.parent)
        exact = self.bundle.manifest.precision == "fp32"
        plan = build_plan(self.bundle.path(network.file), network, self.target, settings, exact)
        loaded, digest = loader.load(plan), trust_store.digest(plan)
        if loader.check:
            loader.check(loaded)
            trust_store.record(digest, "checked-in-every-profile")
        trust_store.record(digest, "built")
        write_atomically(path, plan)
        return loaded

    def obtain(
        self, loader: Loader[Loaded], max_batch: int | None, settings: BuildSettings | None, trust: bool
    ) -> Loaded:
        """Load an engine from the bundle or the cache, for `max_batch` if possible, or build one with `settings`."""
        with cache.lock(self._stem):
            for path in self._candidates(max_batch, settings is not None):
                if (loaded := self.reuse(path, loader, trust)) is not None:
                    return loaded
            if settings is None:
                raise EngineError(
                    f"There is no usable {self.network} engine for {self.target.key}, and --no-build forbids "
                    f"building one. Run: cosodrt build-engine {self.bundle.folder}"
                )
            return self.build(cache.root(), settings, loader)

    def install(self, settings: BuildSettings, loader: Loader[Loaded]) -> Path:
        """Make this the bundle's one engine for the target, building it unless it is there and usable."""
        path = self.path(self.bundle.folder, settings.max_batch)
        with cache.lock(self._stem):
            if path.exists() and self.reuse(path, loader) is not None:
                logger.info("The %s engine is up to date.", self.network)
            else:
                self.build(self.bundle.folder, settings, loader)
            for other in path.parent.glob(f"{self.network}-*.engine"):
                if other != path and (other.name.startswith(self._stem) or not other.name.startswith(self._graph)):
                    other.unlink()
        return path
