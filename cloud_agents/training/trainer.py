"""The training loop of one term, and its step."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Protocol

from torch import Tensor

from cloud_agents.checkpoints.journal import Line
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.errors import CloudAgentsError, DeposedError, JobFailedError
from cloud_agents.jobs import Params
from cloud_agents.model.batch import counted_tokens
from cloud_agents.model.masters import Masters
from cloud_agents.tensor_ops import TensorOps
from cloud_agents.training.areas import Areas
from cloud_agents.training.attendance import Attendance, Staffing
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.metrics import Summary, Tally, perplexity
from cloud_agents.training.plan import Share
from cloud_agents.training.queue import JobQueue
from cloud_agents.training.records import Records, is_over
from cloud_agents.training.workshop import Workshop

log = logging.getLogger(__name__)


class Watcher(Protocol):
    def __call__(self, line: Line, *, steps: int, agents: int) -> None:
        """Hears each line of `metrics.jsonl` as it is written."""


def clipped_mean(
    sums: Iterable[Mapping[str, Tensor]], shares: list[Share], max_norm: float
) -> tuple[dict[str, Tensor], float]:
    """The gradient of the batch's loss per counted token, and its norm before clipping."""
    tokens = sum(counted_tokens(share.rows) for share in shares)
    gradients = TensorOps.average_gradients(sums, tokens)
    norm = TensorOps.norm(gradients)
    return TensorOps.gradient_clipping(gradients, max_norm, norm=norm, in_place=True), norm


class Trainer:
    def __init__(
        self,
        inputs: Inputs,
        client: CouchDBClient,
        records: Records,
        staffing: Staffing,
        watcher: Watcher,
    ) -> None:
        self._inputs, self._client, self._records, self._watcher = inputs, client, records, watcher
        self._config, self._plan, self._state = inputs.config, inputs.plan, records.state
        self._masters: Masters = records.masters
        weights = self._masters.weights
        self._areas = Areas(client, weights.values.nbytes * (1 + self._config.jobs_per_step))
        attendance = Attendance(client, inputs, self._areas, staffing)
        self._queue = JobQueue(client, self._config.job_timeout, self._state, attendance)
        self._workshop = Workshop(client, self._queue, inputs, weights, self._state)
        self._half_applied = False

    def run(self) -> Summary:
        try:
            self._areas.drop_earlier_terms()
            version = self._publish()
            while True:
                if self._evaluation_is_due():
                    self._evaluate(version)
                if self._records.save_is_due():
                    self._records.save()
                if is_over(self._inputs, self._state):
                    return self._records.finish()
                self._train_step(self._state.step + 1, version)
                version = self._publish()
        except Exception:
            self._save_in_emergency()
            raise
        finally:
            self._areas.close()

    def _train_step(self, step: int, version: Params) -> None:
        shares, tally = self._plan.jobs_for(step), Tally()
        sums = tally.passing(self._workshop.gradients(shares, version))
        gradients, norm = clipped_mean(sums, shares, self._config.max_grad_norm)
        if not math.isfinite(norm):
            raise JobFailedError(f"training diverged at step {step}: lower learning_rate")
        rate = self._inputs.course.schedule.rate_at(step)

        self._half_applied = True
        self._masters.apply(gradients, rate)
        self._count(step, shares, tally)
        measured = {"learning_rate": rate, "grad_norm": norm, "tokens": tally.tokens}
        self._log({"step": step, **tally.losses(), **measured})
        self._half_applied = False

    def _publish(self) -> Params:
        step, last = self._state.step, is_over(self._inputs, self._state)
        version = self._client.store_model_state(
            step,
            self._masters.weights,
            self._areas.for_version(alone=last),
            with_next_jobs=not last,
        )
        self._areas.drop_unused(self._queue.areas_in_use())
        return version

    def _count(self, step: int, shares: list[Share], tally: Tally) -> None:
        state = self._state
        state.step = step
        state.examples += sum(len(share.rows) for share in shares)
        state.tokens += tally.tokens
        for outcome in tally.outcomes:
            state.note_profile(outcome.profile)
            if outcome.inexact:
                state.end_exactness(outcome.inexact)
        self._records.ledger.append({"step": step, "agents": tally.agents})

    def _evaluation_is_due(self) -> bool:
        step, every = self._state.step, self._config.eval_steps
        if not len(self._inputs.corpus.held_out) or self._state.evaluated_at == step:
            return False
        return step in (0, self._plan.steps) or (every is not None and step % every == 0)

    def _evaluate(self, version: Params) -> None:
        outcomes = self._workshop.evaluations(self._plan.evaluation_jobs(), version)
        loss = Tally(outcomes=list(outcomes)).losses()["loss"]
        self._log({"step": self._state.step, "eval_loss": loss, "perplexity": perplexity(loss)})
        self._state.note_evaluation(loss, self._config.early_stopping_threshold)

    def _log(self, line: Line) -> None:
        line["elapsed"] = self._records.elapsed
        self._records.metrics.append(line)
        self._watcher(line, steps=self._plan.steps, agents=len(self._queue.roster.available()))

    def _save_in_emergency(self) -> None:
        if self._half_applied:
            return
        try:
            if path := self._records.save():
                log.info("Saved step %d in %s.", self._state.step, path)
        except DeposedError:
            pass  # The successor has the run.
        except (CloudAgentsError, OSError) as error:
            log.warning("The steps since the last checkpoint are not saved: %s", error)
