"""A run's files: its weights, and a folder beside them from which it resumes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import nn

from cosodrt.errors import InputError, WeightsError, first_line
from cosodrt.io.files import PARTIAL, atomic_file, write_atomically
from cosodrt.models import integrity

_CACHED = ("pictures-*.npy", "features-*.npy", PARTIAL)


class Workspace:
    """`run` describes all that decides the result. Only a run with the same description is resumed."""

    def __init__(self, output: Path, run: Mapping[str, object], overwrite: bool) -> None:
        self.output, self.run, self.overwrite = output, dict(run), overwrite
        self.folder = output.with_name(f"{output.name}.training")
        self._state = self.folder / "state.pt"
        self._saved: dict[str, Any] | None = None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. The state is removed if the block ends well, and kept if not."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"Another run is writing {self.output}. Wait for it, or change -o.") from error
        try:
            self._saved = self._resumable()
            if self.output.exists() and not (self._saved or self.overwrite):
                raise InputError(f"{self.output} exists already. Change -o, or replace it with --overwrite.")
            yield
            self._state.unlink()
        finally:
            if not self._state.exists():
                self._remove(*_CACHED)
            lock.release()
            self._remove("lock")
            with suppress(OSError):  # it holds a state, or files that are not ours
                self.folder.rmdir()

    def _remove(self, *patterns: str) -> None:
        for pattern in patterns:
            for file in self.folder.glob(pattern):
                with suppress(PermissionError):  # Windows keeps files that are mapped
                    file.unlink()

    def _resumable(self) -> dict[str, Any] | None:
        if not self._state.exists():
            return None
        try:
            integrity.check_torch_file(self._state)
            saved = torch.load(self._state, map_location="cpu", weights_only=True)
            changed = [name for name, value in self.run.items() if saved["run"].get(name) != value]
        except Exception as error:  # torch.load raises many types on damaged data
            if self.overwrite:
                return None
            raise WeightsError(
                f"Cannot resume from {self._state} ({first_line(error)}). Start again with --overwrite."
            ) from error
        if changed and not self.overwrite:
            raise InputError(
                f"{self.folder} holds an unfinished run that differs in: {', '.join(changed)}. "
                "Repeat its command to resume it, change -o, or start again with --overwrite."
            )
        return None if changed else saved

    def take_saved(self) -> dict[str, Any] | None:
        saved, self._saved = self._saved, None
        return saved

    def save(self, state: Mapping[str, object]) -> None:
        with atomic_file(self._state) as temporary, temporary.open("wb") as file:
            torch.save({"run": self.run, **state}, file)

    def publish(self, network: nn.Module, history: list[dict[str, float]]) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
        record = {**self.run, "epochs_done": len(history), "scores": history[-1]}
        # A second entry of the header would come in a random order, and equal runs would then give different files.
        record[integrity.CHECKSUM] = integrity.tensors_sha256(tensors)
        write_atomically(self.output, safetensors.torch.save(tensors, {integrity.RECORD: json.dumps(record)}))
