"""Requests done batch by batch, here or on a pool. A stopped command goes on where it was."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from cloud_agents.engine.replica import Replica
from cloud_agents.engine.tree_sum import TreeSum
from cloud_agents.inference.model import InferenceModel
from cloud_agents.jobs import Run, Workload
from cloud_agents.objectives import loss_of
from cloud_agents.system import machine
from cloud_agents.system.locks import idle, waiting_for
from cloud_agents.tensor_ops import TensorOps
from cloud_agents.training.local_model import LocalModel, local_replica, local_teacher
from cloud_agents.training.plan import run_document
from cloud_agents.transport.codecs import CODECS
from cloud_agents.work.request import Output, Request
from cloud_agents.work.saved import SavedOutputs

FOLDER = "batches"
# These settings are of training, and would only change how the weights reach the agents.
PLAIN = {"compression": "none", "mode": "sync", "overlap": False, "audit_fraction": 0}

OnProgress = Callable[[int, int], None]

log = logging.getLogger(__name__)


class BatchQueue:
    """These are `total` requests of one leaf each. `take` gets each one's output once, in order."""

    def __init__(
        self,
        total: int,
        request: Callable[[int], Request],
        take: Callable[[Output], None],
        saved: SavedOutputs,
        on_progress: OnProgress,
    ) -> None:
        self.total, self.done = total, 0
        self._request, self._take, self._tell = request, take, on_progress
        self._saved = saved
        while self.done < total and (output := self._saved.get(request(self.done))):
            self._take(output)
            self.done += 1
        if self.done:
            log.info("Resuming after %d of %d batches.", self.done, total)

    def rest(self) -> Iterator[Request]:
        return map(self._request, range(self.done, self.total))

    def finish(self, output: Output) -> None:
        """Take the output of the first request that is not done."""
        self._saved.put(self._request(self.done), output)
        self._take(output)
        self.done += 1
        self._tell(self.done, self.total)


Compute = Callable[[BatchQueue], None]
# It gets the model, what an agent would be told of it, and a folder of its own.
Backend = Callable[[InferenceModel, Run, Path], AbstractContextManager[Compute]]


class Inference:
    """This is a model that computes on a backend, which is started only if there is work left."""

    def __init__(self, folder: Path, start: Callable[[], Compute], on_progress: OnProgress) -> None:
        self._saved = SavedOutputs(folder)
        self._start, self._on_progress = cache(start), on_progress

    def each(
        self, total: int, request: Callable[[int], Request], take: Callable[[Output], None]
    ) -> None:
        batches = BatchQueue(total, request, take, self._saved, self._on_progress)
        if batches.done < total:
            self._start()(batches)

    def run(self, *requests: Request) -> list[Output]:
        """Add up each request's leaves in the order of its tree, as a run does."""
        leaves = [
            request._replace(leaves=[leaf], first=request.first + number)
            for request in requests
            for number, leaf in enumerate(request.leaves)
        ]
        outputs: list[Output] = []
        self.each(len(leaves), leaves.__getitem__, outputs.append)
        tree, found = TreeSum({}, CODECS["none"]), iter(outputs)
        return [
            tree.add_up(request.root, lambda node: None if node[1:] else next(found))
            for request in requests
        ]


@contextmanager
def inference(
    opened: InferenceModel,
    workload: Workload,
    rows: object,
    backend: Backend,
    on_progress: OnProgress,
) -> Iterator[Inference]:
    """Yield the model. Its outputs are kept until the block ends well. `rows` names the work."""
    opened = opened._replace(config=opened.config.model_copy(update=PLAIN))
    source = opened.source.with_quantised_names()
    passes = [each.without_gradient() for each in workload.passes]
    run = run_document(
        opened.config, source, Workload(passes=passes, teacher_pass=workload.teacher_pass)
    )
    weights = TensorOps.sha256(opened.checkpoint.weights) if opened.checkpoint else None
    start = [(each.sha256, str(each.adapter)) for each in source.with_its_teacher]
    key = hashlib.sha256(json.dumps([run.as_json(), weights, start, rows]).encode()).hexdigest()
    folder = machine.cache_folder() / FOLDER / key[:32]
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with waiting_for(folder.with_suffix(".lock"), "does the same work"):
        folder.mkdir(exist_ok=True)
        with ExitStack() as stack:
            started = backend(opened._replace(source=source), run, folder)
            yield Inference(folder, lambda: stack.enter_context(started), on_progress)
        shutil.rmtree(folder)
        with suppress(OSError):  # Windows keeps a file that is open.
            folder.with_suffix(".lock").unlink()


def idle_batches() -> Iterator[Path]:
    """Yield, under its lock, the folder of each command that was stopped."""
    yield from idle(sorted((machine.cache_folder() / FOLDER).glob(f"{'[0-9a-f]' * 32}/")))


def on_device(device: torch.device) -> Backend:
    @contextmanager
    def backend(opened: InferenceModel, run: Run, _: Path) -> Iterator[Compute]:
        config, source, loss = opened.config, opened.source, loss_of(run)
        replica = local_replica(
            config, source, run.workload, device, machine.cores(), loss, trains=False
        )
        tree = TreeSum(source.layout, CODECS["none"])
        first = cache(source.initial_weights)

        def teacher() -> Replica:
            largest = run.workload.teacher_pass
            assert largest
            return local_teacher(config, source, largest, device, machine.cores(), loss)

        model = LocalModel(replica, tree, opened.weights(), first, teacher, is_changing=False)

        def compute(batches: BatchQueue) -> None:
            for request in batches.rest():
                batches.finish(model.compute(request))

        yield compute

    return backend
