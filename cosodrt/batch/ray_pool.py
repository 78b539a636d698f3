"""Running groups on Ray actors that each hold one pipeline.

Ray places and monitors the actors, and this module hands out the groups.
"""

import collections
import logging
import os
import socket
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cosodrt import __version__
from cosodrt.batch.planning import Task
from cosodrt.batch.ray_cluster import require_ray
from cosodrt.batch.resume import Outcome, Record, groups_at_once, load_record, run_or_skip, save_record
from cosodrt.batch.running import GroupReport
from cosodrt.errors import CosodrtError, DeviceError, InputError, first_line
from cosodrt.io.files import Drafts
from cosodrt.loading import load
from cosodrt.models import registry
from cosodrt.runtime.backends.registry import candidates
from cosodrt.runtime.devices.selection import parse_device

logger = logging.getLogger(__name__)
ATTEMPTS = 3
"""A group fails once its worker has died this many times."""
_WORKER_CORES = 2
_WAIT_MESSAGE_SECONDS = 60  # While no worker is ready, a message says so at intervals of this many seconds.


class Worker:
    """The Ray actor that holds one pipeline. Several threads call it at once."""

    def load(self, arguments: Mapping[str, Any]) -> tuple[str, dict[str, object]]:
        self._pipeline = load(**arguments)
        return str(self._pipeline), self._pipeline.summary()

    def check(self, version: str, paths: Sequence[Path]) -> None:
        """Raise an error unless this node has the driver's release of cosodrt and can see these paths."""
        node = socket.gethostname()
        if version != __version__:
            raise DeviceError(f"{node} has cosodrt {__version__}, not {version}. Install one release on all nodes.")
        for path in paths:
            if not os.path.lexists(path):
                raise InputError(
                    f"{node} does not see what is in {path.parent}. Every node needs the inputs and the output "
                    "folder at the same paths, on a shared file system."
                )

    def run(self, task: Task, earlier: Record | None) -> Outcome:
        return run_or_skip(self._pipeline, task, earlier)


def _with_absolute_paths(arguments: Mapping[str, Any]) -> dict[str, Any]:
    names = ["weights", "backbone", *["model"] * (arguments.get("model") not in registry.MODELS)]
    return {**arguments, **{name: Path(arguments[name]).absolute() for name in names if arguments.get(name)}}


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}."


def plan_workers(
    nodes: Sequence[Mapping[str, float]], backend: str, device: str, worker_cores: int | None
) -> tuple[int, dict[str, int]]:
    """Return how many workers fit on nodes with these resources, and the resources that each asks Ray for."""
    if device != "auto" and parse_device(device):
        raise InputError(
            f"The device is {device}, but Ray gives each worker its GPU. Use --device cuda, and choose the GPUs with "
            "CUDA_VISIBLE_DEVICES where Ray starts."
        )
    if device != "cpu":
        if gpus := sum(int(node.get("GPU", 0)) for node in nodes):
            return gpus, {"num_gpus": 1, "num_cpus": 0}
        if device != "auto" or not any(one.runs_on_cpu for one in candidates(backend)):
            raise DeviceError("The Ray cluster has no GPU. Check `ray status`, or use --device cpu.")
    cpus = [count for node in nodes if (count := int(node.get("CPU", 0)))]
    each = worker_cores or min([_WORKER_CORES, *cpus])
    if not (count := sum(node // each for node in cpus)):
        raise DeviceError(f"No node of the Ray cluster has {each} CPUs. Check `ray status`, or lower --worker-cores.")
    return count, {"num_cpus": each}


class Pool:
    """Runs groups on the cluster that this process is connected to. `arguments` are those of `cosodrt.load`.

    Ray's own retries would keep a group waiting for a lost node, and fail the groups beside one that kills its
    worker. So a dead worker's groups go back to the queue, and each of them then has a worker to itself.
    """

    def __init__(self, arguments: Mapping[str, Any], most: int | None = None, worker_cores: int | None = None) -> None:
        self._ray, self._arguments = require_ray(), _with_absolute_paths(arguments)
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        backend, device = arguments.get("backend", "auto"), arguments.get("device", "auto")
        fit, resources = plan_workers(nodes, backend, device, worker_cores)
        on_gpu = "num_gpus" in resources
        if not on_gpu:
            self._arguments |= {"device": "cpu", "threads": arguments.get("threads") or resources["num_cpus"]}
        self._count, self._slots = min(fit, most or fit), groups_at_once(on_gpu)
        self._actor_class = self._ray.remote(max_concurrency=self._slots, **resources)(Worker)
        self._summaries: dict[str, dict[str, object]] = {}
        # For each pending call, this holds its actor and its group's index, or None if it loads the model.
        self._calls: dict[Any, tuple[Any, int | None]] = {}
        # For each worker that is ready, this holds the indices of the groups that it is running.
        self._held: dict[Any, set[int]] = {}
        self._deaths = collections.Counter[int | None]()  # Deaths are counted by group, or under None during loading.
        self._problems: set[str] = set()
        self._queue = collections.deque[int]()

    def summary(self) -> dict[str, object]:
        """Return the first worker's `Pipeline.summary`, for the JSON output."""
        return next(iter(self._summaries.values()), {})

    def run(
        self, tasks: Sequence[Task], resume: bool, advance: Callable[[float], None] = lambda _: None
    ) -> Generator[Outcome, None, None]:
        """Yield the outcomes in the order of `tasks`. A pool runs only once. Closing the iterator ends its workers."""
        self._queue.extend(range(len(tasks)))
        outcomes: dict[int, Outcome] = {}
        count = self._count = min(self._count, len(tasks))
        logger.info("Starting %d Ray worker%s.", count, "s" * (count > 1))
        try:
            for _ in range(count):
                self._start_worker()
            for wanted in range(len(tasks)):
                while wanted not in outcomes:
                    self._hand_out(tasks, resume)
                    call, actor, index = self._next_answer()
                    if index is None:
                        self._admit(call, actor, tasks[0])
                    elif outcome := self._collect(call, actor, index, tasks[index]):
                        save_record(tasks[index], outcome)
                        advance(len(tasks[index].group.images))
                        outcomes[index] = outcome
                yield outcomes.pop(wanted)
        finally:
            for actor in {*self._held, *(actor for actor, _ in self._calls.values())}:
                self._ray.kill(actor)

    def _start_worker(self) -> None:
        actor = self._actor_class.remote()
        self._calls[actor.load.remote(self._arguments)] = actor, None

    def _hand_out(self, tasks: Sequence[Task], resume: bool) -> None:
        """Give queued groups to the least busy workers, until none has room."""
        while self._queue:
            index = self._queue[0]
            left = len(self._queue) + sum(map(len, self._held.values()))
            # No worker gets more than its share of the remaining groups.
            room = 1 if self._deaths[index] else min(self._slots, -(-left // self._count))
            free = [
                actor
                for actor, groups in self._held.items()
                if len(groups) < room and not any(self._deaths[other] for other in groups)
            ]
            if not free:
                return
            actor = min(free, key=lambda actor: len(self._held[actor]))
            self._held[actor].add(self._queue.popleft())
            earlier = load_record(tasks[index]) if resume else None
            self._calls[actor.run.remote(tasks[index], earlier)] = actor, index

    def _next_answer(self) -> tuple[Any, Any, int | None]:
        """Wait for any call to finish, and return it with its actor and its group's index."""
        while not (ready := self._ray.wait(list(self._calls), timeout=_WAIT_MESSAGE_SECONDS)[0]):
            if not self._held:
                logger.info("No worker is ready yet: they are loading, or waiting for room (see `ray status`).")
        return ready[0], *self._calls.pop(ready[0])

    def _admit(self, call: Any, actor: Any, sample: Task) -> None:
        """Put a worker that has loaded the model into service, once it has shown that it sees the driver's folders."""
        try:
            running, summary = self._ray.get(call)
            out = sample.folder.parent if sample.group.name else sample.folder
            with Drafts(out) as drafts:  # Its lock file is new, so only a node that shares the folder can see it.
                paths = list(filter(os.path.lexists, (sample.group.images[0], drafts.lock_file)))
                self._ray.get(actor.check.remote(__version__, paths))
        except self._ray.exceptions.RayTaskError as error:
            self._ray.kill(actor)
            self._go_without(str(error.cause) if isinstance(error.cause, CosodrtError) else _describe(error.cause))
        except self._ray.exceptions.RayError as error:
            self._ray.kill(actor)
            self._deaths[None] += 1
            if self._deaths[None] < ATTEMPTS * self._count:
                self._start_worker()
            else:
                said = str(error).strip().splitlines()[-1]
                self._go_without(f"It dies ({said}). Check that every node has cosodrt, and enough memory.")
        else:
            self._held[actor], self._deaths[None] = set(), 0
            if running not in self._summaries:
                self._summaries[running] = summary
                logger.info("Running %s.", running)

    def _go_without(self, problem: str) -> None:
        """Give up on a worker that cannot start, and raise an error if it was the last."""
        self._count -= 1
        if not self._count:
            raise CosodrtError(f"No Ray worker can start. {problem}")
        if problem not in self._problems:
            self._problems.add(problem)
            logger.warning("Going on without a worker that cannot start. %s", problem)

    def _collect(self, call: Any, actor: Any, index: int, task: Task) -> Outcome | None:
        """Return the outcome of a finished call, or None if its worker died and the group is back in the queue."""
        self._held.get(actor, set()).discard(index)
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            problem = _describe(error.cause)
        except self._ray.exceptions.RayError as error:
            if self._held.pop(actor, None) is not None:
                self._ray.kill(actor)  # The worker may only be unreachable, and must not go on writing.
                self._start_worker()
            self._deaths[index] += 1
            if self._deaths[index] < ATTEMPTS:
                logger.warning("A worker died in %s, which will be tried again.", task.group)
                self._queue.appendleft(index)
                return None
            problem = (
                f"Its worker died {ATTEMPTS} times ({first_line(error)}). If memory ran out, lower --max-batch or "
                "--workers; then run again with --resume."
            )
        return Outcome(GroupReport(str(task.group), error=problem))
