"""The child that sends a run's `metrics.jsonl` to Weights & Biases or to MLflow."""

import json
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cloud_agents.checkpoints.folder import SUMMARY, write_state
from cloud_agents.checkpoints.journal import METRICS, Line, Tail, figures
from cloud_agents.system.files import TERMS, VersionedRecord, read_versioned

PROJECT = "cloud-agents"
SEND_SECONDS, RETRY_SECONDS = 2, 30
LINES_AT_ONCE = 50


class TrackerCursor(VersionedRecord):
    """This is the tracker's own id for a run, and the place of the last line that it has."""

    format: int = 1
    run_id: str
    theirs: str | None = None
    place: tuple[int, bool] = (-1, False)


class WandB:
    def __init__(self, order: dict[str, Any], theirs: str | None) -> None:
        import wandb

        self.id: str = order["id"]
        self._run = wandb.init(
            id=self.id,
            resume="allow",
            name=order["name"],
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            config=order["settings"],
            dir=order["root"],
            settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True),
        )
        self._run.define_metric("*", step_metric="step")

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self._run.log({"step": line["step"], **figures(line)})

    def close(self, *, finished: bool) -> None:
        self._run.finish(int(not finished))


class MLflow:
    def __init__(self, order: dict[str, Any], theirs: str | None) -> None:
        from mlflow import MlflowClient

        self._client = client = MlflowClient()
        if theirs is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            theirs = client.create_run(experiment, run_name=order["name"]).info.run_id
            for key, value in order["settings"].items():
                client.log_param(theirs, key, value)
        self.id: str = theirs
        client.update_run(self.id, status="RUNNING")

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [
            Metric(re.sub(r"[^\w-]", "_", name)[:200], value, now, line["step"])
            for line in lines
            for name, value in figures(line).items()
        ]
        self._client.log_batch(self.id, metrics)

    def close(self, *, finished: bool) -> None:
        self._client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


class Sender:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order, self._root = order, Path(order["root"])
        self._file = Path(TERMS, f"{order['tracker']}.json")
        sent = read_versioned(TrackerCursor, self._root / self._file, "is damaged. Delete it.")
        self._sent = (
            sent if sent and sent.run_id == order["id"] else TrackerCursor(run_id=order["id"])
        )
        self._tracker: WandB | MLflow | None = None
        self._waiting: list[Line] = []
        self._tail, self._inode = Tail(self._root / METRICS), 0

    def catch_up(self) -> None:
        with suppress(FileNotFoundError):  # Each term writes the file anew.
            if (inode := (self._root / METRICS).stat().st_ino) != self._inode:
                self._tail, self._inode, self._waiting = Tail(self._root / METRICS), inode, []
        self._waiting += [
            line for line in self._tail.new_lines() if _place(line) > self._sent.place
        ]
        while lines := self._waiting[:LINES_AT_ONCE]:
            if self._tracker is None:
                kind = WandB if self._order["tracker"] == "wandb" else MLflow
                self._tracker = kind(self._order, self._sent.theirs)
                self._note(theirs=self._tracker.id)
            self._tracker.send(lines)
            self._note(place=_place(lines[-1]))
            del self._waiting[:LINES_AT_ONCE]

    def close(self) -> None:
        if self._tracker:
            self._tracker.close(finished=(self._root / SUMMARY).exists())

    def _note(self, **changes: object) -> None:
        self._sent = self._sent.model_copy(update=changes)
        write_state(self._root, self._file, self._sent.model_dump_json().encode())


def _place(line: Line) -> tuple[int, bool]:
    return line["step"], "eval_loss" in line


def main() -> None:
    parent, ended = os.fdopen(os.dup(1), "w"), threading.Event()
    os.dup2(2, 1)  # The libraries print.
    sender = Sender(order := json.loads(sys.stdin.readline()))

    def watch_parent() -> None:
        os.read(0, 1)
        ended.set()
        time.sleep(order["grace"])  # A parent that was killed cannot end us.
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
    pause = SEND_SECONDS
    while not ended.wait(pause):
        try:
            sender.catch_up()
            pause = SEND_SECONDS
        except Exception as error:  # Both libraries raise errors of many kinds.
            traceback.print_exc()
            if pause != RETRY_SECONDS:
                problem = " ".join(str(error).split())[:200].rstrip(".")
                print(json.dumps({"problem": problem}), file=parent, flush=True)
            pause = RETRY_SECONDS
    sender.catch_up()
    sender.close()


if __name__ == "__main__":
    main()
