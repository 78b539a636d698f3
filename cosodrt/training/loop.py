"""The loop that trains every model."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from cosodrt.errors import NumericalError
from cosodrt.masks import indented_list
from cosodrt.training.hardware import Batch
from cosodrt.training.task import EpochScores, Task
from cosodrt.training.views import ViewKey
from cosodrt.training.workspace import Workspace

logger = logging.getLogger(__name__)
SAVE_SECONDS = 180
"""The time after which the state is saved again within an epoch."""
# These numbers seed the loop's random draws. No view has so high a number, so the draws are independent of the views.
_ORDER_STREAM, _STEP_STREAM = 2**32, 2**32 + 1

Update = list[list[ViewKey]]
"""The batches whose gradients are accumulated for one step of the optimiser."""


def plan_epoch(count: int, batch: int, accumulate: int, view: Callable[[int], int], seed: list[int]) -> list[Update]:
    """Shuffle the samples into batches of nearly equal length, so that the last batch is not tiny.

    Args:
        count: The number of samples, each of which is used once.
        batch: The most samples in a batch.
        accumulate: The number of batches in one step.
        view: Gives the number of the view to use for a sample's index.
        seed: Determines the order.

    Returns:
        The batches of each step.
    """
    order = np.random.default_rng(seed).permutation(count)
    parts = np.array_split(order, math.ceil(count / batch))
    batches = [[(view(index), index) for index in part.tolist()] for part in parts]
    return [batches[start : start + accumulate] for start in range(0, len(batches), accumulate)]


class Loop:
    """Trains a task's network, and saves it in a workspace.

    Every random draw follows from the seed and the step, so a resumed run gives the same result as an unbroken one.
    """

    def __init__(self, task: Task, workspace: Workspace) -> None:
        self.task, self.workspace, settings = task, workspace, task.job.settings
        self.seed = settings.seed
        self.epochs = settings.epochs or settings.defaults.epochs
        self.accumulate = settings.accumulate or settings.defaults.accumulate
        self.epoch_steps = len(self._plan(0))
        self.optimiser = task.optimiser()
        self.rates = [group["lr"] for group in self.optimiser.param_groups]
        self.scaler = torch.amp.GradScaler(task.hardware.device.type, enabled=task.hardware.precision == "fp16")
        self.step = 0
        self.losses: list[float] = []
        """The loss of each step that the current epoch has made."""
        self.history: list[EpochScores] = []

    def _stateful_parts(self) -> dict[str, Any]:
        return {"network": self.task.network, "optimiser": self.optimiser, "scaler": self.scaler}

    def run(self) -> list[EpochScores]:
        """Train to the end, from the saved state if there is one. Return each epoch's loss and validation scores."""
        if saved := self.workspace.take_saved():
            for name, part in self._stateful_parts().items():
                # The scaler's state is empty if the run was not in FP16.
                if state := saved.pop(name):
                    part.load_state_dict(state)
            self.step, self.losses, self.history = saved["step"], saved["losses"], saved["history"]
            logger.info("Resuming after step %d of %d.", self.step, self.epochs * self.epoch_steps)
            if len(self.history) == self.epochs:
                self.workspace.publish(self.task.network, self.history)
        for epoch in range(len(self.history), self.epochs):
            self._train(epoch)
            self.history.append({"loss": float(np.mean(self.losses)), **self._validate()})
            self.losses = []
            self._save()
            self.workspace.publish(self.task.network, self.history)
            scores = ", ".join(f"{name} {value:.4f}" for name, value in self.history[-1].items())
            logger.info("Epoch %d of %d: %s", epoch + 1, self.epochs, scores)
        return self.history

    def _plan(self, epoch: int) -> list[Update]:
        task = self.task

        def view(index: int) -> int:
            return (epoch + index) % task.cached_views if task.cached_views else epoch + index

        return plan_epoch(len(task.views), task.batch, self.accumulate, view, [self.seed, _ORDER_STREAM, epoch])

    def _train(self, epoch: int) -> None:
        task, saved_at = self.task, time.monotonic()
        updates = self._plan(epoch)[len(self.losses) :]
        batches = task.hardware.batches(task.views, [keys for update in updates for keys in update])
        task.set_training_mode()
        with task.job.progress(f"Epoch {epoch + 1} of {self.epochs}", len(updates)) as advance:
            for update in updates:
                self.losses.append(self._update(update, islice(batches, len(update))))
                self.step += 1
                advance(1)
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
                    steps = self.epochs * self.epoch_steps
                    logger.info("Step %d of %d: loss %.4f", self.step, steps, np.mean(self.losses))

    def _update(self, update: Update, batches: Iterator[Batch]) -> float:
        """Make one step of the optimiser, and return the mean loss of its images."""
        task, steps = self.task, self.epochs * self.epoch_steps
        if task.resets_optimiser(self.step, steps):
            self.optimiser.state.clear()
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * task.rate_factor(self.step, steps)
        random = np.random.default_rng([self.seed, _STEP_STREAM, self.step])
        parts = []
        for batch in batches:
            with task.hardware.autocast():
                parts.append(task.loss(batch, random))
            self.scaler.scale(parts[-1].sum() / sum(map(len, update))).backward()
        self.scaler.unscale_(self.optimiser)
        norm = torch.nn.utils.clip_grad_norm_(task.network.parameters(), task.max_gradient_norm)
        losses = torch.cat(parts).detach().cpu()
        if not losses.isfinite().all():
            indices = [index for keys in update for _, index in keys]
            files = [task.job.training.pairs[indices[at]].image for at in np.flatnonzero(~losses.isfinite())]
            raise self._diverged("The loss is", f" It came from:{indented_list(files)}")
        # In FP16, a gradient may overflow safely, because the scaler then skips the step.
        if not self.scaler.is_enabled() and not norm.isfinite():
            raise self._diverged("The gradient is")
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return float(losses.mean())

    def _diverged(self, what: str, detail: str = "") -> NumericalError:
        return NumericalError(
            f"{what} not finite at step {self.step + 1}, in epoch {self.step // self.epoch_steps + 1}. "
            f"What was saved before is untouched. Lower --rate, or use --precision fp32.{detail}"
        )

    @torch.no_grad()
    def _validate(self) -> EpochScores:
        self.task.network.eval()
        with self.task.hardware.autocast():
            return self.task.validate() if self.task.job.validation.pairs else {}

    @torch.no_grad()
    def _save(self) -> None:
        """Save the state, but first check that the last step's weights are usable, so that good ones are not lost."""
        task = self.task
        task.network.eval()
        batch = next(task.hardware.batches(task.views, [[(0, 0)]]))
        with task.hardware.autocast():
            tensors = [task.loss(batch, np.random.default_rng(0)), *task.network.state_dict().values()]
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise self._diverged("The network's output is")
        task.set_training_mode()
        counters = {"step": self.step, "losses": self.losses, "history": self.history}
        self.workspace.save({name: part.state_dict() for name, part in self._stateful_parts().items()} | counters)
