"""The recipe of a bundle: a model, its files of weights and a size."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from cosodrt import __version__
from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import FORMAT, Method, WeightsFile, parse_size
from cosodrt.errors import InputError, WeightsError
from cosodrt.images import Size
from cosodrt.io import cache
from cosodrt.io.files import sha256, write_atomically
from cosodrt.io.hub import check_custom_backbone
from cosodrt.models import backbones, registry
from cosodrt.models.spec import ModelSpec
from cosodrt.runtime.assembly import Assembly

PathLike = str | os.PathLike[str]
WeightsOption = Literal["backbone", "weights"]


@dataclass(frozen=True)
class Recipe:
    """Everything that is needed to build a model's networks in PyTorch, and so to export its bundle."""

    model: ModelSpec
    weights: Path
    backbone: Path | None = None
    """A local file that takes the place of the hub's."""
    size: Size | None = None
    """With None, the model or its weights choose the size."""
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
        if given and model.grouping_of:
            model = replace(model, grouping=model.grouping_of(given))
        local = None
        if backbone is not None:
            if model.backbone is None:
                raise InputError(f"{model.name} has its backbone inside its weights. Leave --backbone out.")
            local = model.backbone.local(Path(backbone))
        return cls(model, file, local, None if size is None else parse_size(size), custom_backbone)

    @classmethod
    def of_bundle(cls, bundle: Bundle, weights: PathLike | None = None, backbone: PathLike | None = None) -> "Recipe":
        """Return the recipe of a bundle, with the very weights that it was exported from."""
        manifest = bundle.manifest
        if manifest.takes_whole_group:
            raise InputError(
                f"{manifest.model} is an ONNX file, which holds its own weights and has no form in PyTorch. "
                "Run it with onnxruntime or tensorrt, and without --weights and --backbone."
            )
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
        for option, found in recipe.sources.items():
            expected = manifest.sources[option]
            if option == "backbone" and recipe._is_published(expected):
                if found.sha256 != expected.sha256:
                    recipe.backbone_file()  # This refuses the file unless it holds the published weights.
            elif found.sha256 != expected.sha256:
                raise WeightsError(
                    f"{found.name} has SHA-256 {found.sha256[:12]}…, but {bundle.folder} was exported from "
                    f"{expected.name}, {expected.sha256[:12]}…. Give that file with --{option}."
                )
            elif option == "backbone":  # The bundle itself vouches for this file.
                recipe = replace(recipe, custom_backbone=True)
        return recipe

    def _is_published(self, backbone: WeightsFile) -> bool:
        return self.model.backbone is not None and backbone.sha256 == self.model.backbone.sha256

    def refined(self, ranking: bool | None, crf: bool | None) -> "Recipe":
        """Return the recipe of a bundle that has ranking and the CRF on or off by default."""
        refinement = self.model.refinement.switched(self.model.grouping, ranking, crf)
        return replace(self, model=replace(self.model, refinement=refinement))

    @cached_property
    def sources(self) -> dict[WeightsOption, WeightsFile]:
        """The name and hash of each file of weights, by the option that gives it."""
        sources: dict[WeightsOption, WeightsFile] = {"weights": WeightsFile(self.weights.name, sha256(self.weights))}
        if self.backbone:
            sources["backbone"] = WeightsFile(self.backbone.name, sha256(self.backbone))
        elif hub := self.model.backbone:
            sources["backbone"] = WeightsFile(hub.repository, hub.sha256, hub.revision)
        return sources

    @property
    def fits_template(self) -> bool:
        """Whether the bundle can be made from the model's template, and so without PyTorch."""
        model = self.model
        if model.template is None or self.size not in (None, model.size):
            return False
        # The package's own head counts even if it is damaged, so that the error is about the damage.
        has_own_head = self.weights == model.head or self.sources["weights"].sha256 == model.head_sha256
        return has_own_head and (not self.custom_backbone or self._is_published(self.sources["backbone"]))

    def backbone_file(self) -> Path:
        """Return the backbone's file, after checking it against the published weights."""
        assert self.model.backbone is not None
        return backbones.checked_file(self.model.backbone, self.backbone, self.custom_backbone)

    def assemble(self) -> Assembly:
        """Build the networks in FP32 PyTorch, ready for inference."""
        import torch

        with torch.no_grad():
            assembly = self.model.assemble(self)
        for part in assembly.parts.values():
            part.module.eval().requires_grad_(False)
        return assembly

    def method(self, size: Size) -> Method:
        """Return what the runtime needs to know about the model, at this input size."""
        model = self.model
        return Method(
            model=model.name,
            size=size,
            grouping=model.grouping,
            refinement=model.refinement,
            sources=self.sources,
            earlier_weights=model.earlier_heads if self.sources["weights"].sha256 == model.head_sha256 else (),
        )

    def cache_name(self, precision: str) -> str:
        """Return a name for the cached bundle, which changes with anything that would change the bundle."""
        hashes = [source.sha256 for source in self.sources.values()]
        size = None if self.fits_template else self.size  # Stating the template's own size changes nothing.
        parts: tuple[object, ...] = (__version__, FORMAT, self.model.grouping, self.model.refinement, size, hashes)
        if self.backbone and not self._is_published(self.sources["backbone"]):
            parts += (self.custom_backbone,)  # A bundle made without the check must not answer a request with it.
        return f"{self.model.name}-{precision}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"

    def remember(self) -> None:
        """Note in the cache where the weights lie, so that `verify` finds them. A bundle names no paths."""
        files: dict[WeightsOption, Path | None] = {"weights": self.weights, "backbone": self.backbone}
        for option, path in files.items():
            if path:
                with suppress(OSError):  # Without the note, `verify` asks for the file.
                    write_atomically(cache.folder("weights") / self.sources[option].sha256, os.fsencode(path.resolve()))


def _recall(source: WeightsFile) -> Path | None:
    """Return the path that `Recipe.remember` noted for these weights, if a file is still there."""
    note = cache.root() / "weights" / source.sha256
    if note.is_file() and (path := Path(os.fsdecode(note.read_bytes()))).is_file():
        return path
    return None
