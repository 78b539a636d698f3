"""The files of a run: its weights, and a folder beside them that holds the state from which it can resume."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import nn

from cosodrt.errors import InputError, WeightsError, first_line
from cosodrt.io.files import PARTIAL, atomic_file, remove_if_empty, write_atomically
from cosodrt.models import integrity

_CACHE_FILES = ("samples-*.npy", "features-*.npy", PARTIAL)


class Workspace:
    """Owns the output of one run.

    Args:
        output: The file of weights.
        description: Everything that determines the result. Only a run with the same description is resumed.
        overwrite: Whether to replace existing weights, or the state of a run with another description.
    """

    def __init__(self, output: Path, description: Mapping[str, object], overwrite: bool) -> None:
        self.output, self.description, self.overwrite = output, dict(description), overwrite
        self.folder = output.with_name(f"{output.name}.training")
        self._state = self.folder / "state.pt"
        self._saved: dict[str, Any] | None = None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock out other runs, and read the saved state. The state is deleted if the block ends without an error."""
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
                self._remove(*_CACHE_FILES)
            lock.release()
            self._remove("lock")
            # The folder stays if it holds a saved state, or files that the run did not write.
            remove_if_empty(self.folder)

    def _remove(self, *patterns: str) -> None:
        for pattern in patterns:
            for file in self.folder.glob(pattern):
                file.unlink()

    def _resumable(self) -> dict[str, Any] | None:
        """Return the saved state, or None if the run has to start from the beginning."""
        if not self._state.exists():
            return None
        try:
            integrity.check_torch_file(self._state)
            saved = torch.load(self._state, map_location="cpu", weights_only=True)
            changed = [name for name, value in self.description.items() if saved["run"].get(name) != value]
        except Exception as error:  # On damaged data, torch.load raises errors of many types.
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
        """Return the state to resume from, if there is one, and drop this object's reference to free its memory."""
        saved, self._saved = self._saved, None
        return saved

    def save(self, state: Mapping[str, object]) -> None:
        """Replace the saved state atomically."""
        with atomic_file(self._state) as temporary, temporary.open("wb") as file:
            torch.save({"run": self.description, **state}, file)

    def publish(self, network: nn.Module, history: list[dict[str, float]]) -> None:
        """Replace the file of weights atomically. Its header records the run and the last scores in `history`."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
        record = {**self.description, "epochs_done": len(history), "scores": history[-1]}
        # The header has a single entry, because safetensors orders several at random and equal runs would differ.
        record[integrity.CHECKSUM] = integrity.tensors_sha256(tensors)
        write_atomically(self.output, safetensors.torch.save(tensors, {integrity.RECORD: json.dumps(record)}))
