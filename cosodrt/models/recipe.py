"""What a bundle is made from: a model, files of weights, a size."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from cosodrt import __version__
from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import FORMAT, MAX_SIDE, MIN_SIDE, Method, Source
from cosodrt.errors import InputError, WeightsError
from cosodrt.images import Size
from cosodrt.io import cache
from cosodrt.io.files import sha256, write_atomically
from cosodrt.io.hub import check_custom_backbone
from cosodrt.models import registry
from cosodrt.system import extras

PathLike = str | os.PathLike[str]
Role = Literal["backbone", "weights"]


def parse_size(size: int | str | Size, least: int = MIN_SIDE, most: int = MAX_SIDE) -> Size:
    """A side, "HxW" or (H, W)."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?", text):
        height, width = int(match[1]), int(match[2] or match[1])
        if min(height, width) >= least and max(height, width) <= most:
            return height, width
    raise InputError(
        f"The size is '{text}'; expected a side or HEIGHTxWIDTH, each from {least} to {most}, such as 256 or 300x400."
    )


@dataclass(frozen=True)
class Recipe:
    model: registry.Model
    weights: Path
    backbone: Path | None = None
    """A local file in place of the hub's."""
    size: Size | None = None
    """None leaves it to the network."""
    custom_backbone: bool = False
    """Whether `backbone` may hold other weights than the published ones."""

    @classmethod
    def choose(
        cls,
        name: str | None = None,
        weights: PathLike | None = None,
        backbone: PathLike | None = None,
        size: int | str | Size | None = None,
        custom_backbone: bool = False,
    ) -> "Recipe":
        """Check a user's options, and fill in the defaults."""
        check_custom_backbone(backbone, custom_backbone)
        given = None if weights is None else Path(weights)
        if given and not given.is_file():
            raise WeightsError(f"The weights {given} are not a file. Check the path.")
        model = registry.find(name) if name else registry.model_for(given)
        if (file := given or model.head) is None:
            raise WeightsError(
                f"{model.name} needs --weights FILE: {model.weights}. "
                f"{registry.DEFAULT} and coegnet-slim come with their weights."
            )
        local = None
        if backbone is not None:
            if model.backbone is None:
                raise InputError(f"{model.name} has its backbone inside its weights. Leave --backbone out.")
            local = model.backbone.local(Path(backbone))
        return cls(model, file, local, None if size is None else parse_size(size), custom_backbone)

    @classmethod
    def behind(cls, bundle: Bundle, weights: PathLike | None = None, backbone: PathLike | None = None) -> "Recipe":
        """The recipe of a bundle, with the very weights that it was exported from."""
        manifest = bundle.manifest
        source = manifest.sources["weights"]
        if weights is None:
            weights = bundle.path(source.copy) if source.copy else _recall(source)
        if weights is None:
            raise WeightsError(
                f"PyTorch needs the weights that {bundle.folder} was exported from. "
                f"Give --weights, the path of {source.name}."
            )
        if backbone is None and "backbone" in manifest.sources:
            backbone = _recall(manifest.sources["backbone"])
        recipe = cls.choose(manifest.model, weights, backbone, manifest.size)
        for role, found in recipe.sources.items():
            expected = manifest.sources[role]
            if role == "backbone" and recipe._is_published(expected):
                if found.sha256 != expected.sha256:
                    recipe.backbone_file()  # This refuses the file unless it holds the published weights.
            elif found.sha256 != expected.sha256:
                raise WeightsError(
                    f"{found.name} has SHA-256 {found.sha256[:12]}…, but {bundle.folder} was exported from "
                    f"{expected.name}, {expected.sha256[:12]}…. Give that file with --{role}."
                )
            elif role == "backbone":  # The bundle itself vouches for this file.
                recipe = replace(recipe, custom_backbone=True)
        return recipe

    def _is_published(self, backbone: Source) -> bool:
        return self.model.backbone is not None and backbone.sha256 == self.model.backbone.sha256

    def refined(self, ranking: bool | None, crf: bool | None) -> "Recipe":
        """With other default switches for the bundle."""
        refinement = registry.refine(self.model.refinement, self.model.grouping, ranking, crf)
        return replace(self, model=replace(self.model, refinement=refinement))

    @cached_property
    def sources(self) -> dict[Role, Source]:
        sources: dict[Role, Source] = {"weights": Source(self.weights.name, sha256(self.weights))}
        if self.backbone:
            sources["backbone"] = Source(self.backbone.name, sha256(self.backbone))
        elif hub := self.model.backbone:
            sources["backbone"] = Source(hub.repository, hub.sha256, hub.revision)
        return sources

    def backbone_file(self) -> Path:
        """Return the backbone's file, after checking it against the published weights."""
        assert self.model.backbone is not None
        backbones = extras.require("cosodrt.models.backbones", "export", "Checking the backbone's weights")
        return backbones.checked_file(self.model.backbone, self.backbone, self.custom_backbone)

    def method(self, size: Size) -> Method:
        model = self.model
        return Method(
            model=model.name,
            size=size,
            grouping=model.grouping,
            refinement=model.refinement,
            sources=self.sources,
        )

    def cache_name(self, precision: str) -> str:
        """Changes with anything that would change the bundle."""
        hashes = [source.sha256 for source in self.sources.values()]
        parts: tuple[object, ...] = (__version__, FORMAT, self.model.grouping, self.model.refinement, self.size, hashes)
        if self.backbone and not self._is_published(self.sources["backbone"]):
            parts += (self.custom_backbone,)  # A bundle made without the check must not answer a request with it.
        return f"{self.model.name}-{precision}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"

    def remember(self) -> None:
        """Note in the cache where the weights lie, so that `verify` finds them. A bundle names no paths."""
        files: dict[Role, Path | None] = {"weights": self.weights, "backbone": self.backbone}
        for role, path in files.items():
            if path:
                with suppress(OSError):  # Without the note, `verify` asks for the file.
                    write_atomically(cache.folder("weights") / self.sources[role].sha256, os.fsencode(path.resolve()))


def _recall(source: Source) -> Path | None:
    note = cache.root() / "weights" / source.sha256
    if note.is_file() and (path := Path(os.fsdecode(note.read_bytes()))).is_file():
        return path
    return None
