"""The training loop of one term, and its round: one step, or several local ones."""

import logging
from typing import Protocol

from cloud_agents import machine
from cloud_agents.checkpoints.journal import Line
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine.local_steps import added
from cloud_agents.errors import CloudAgentsError, DeposedError
from cloud_agents.jobs import Params
from cloud_agents.reporting.link_advice import LinkAdvice
from cloud_agents.reporting.progress_writer import ProgressWriter
from cloud_agents.scheduler.scheduler import Scheduler
from cloud_agents.training.agent_monitor import AgentMonitor, Staffing
from cloud_agents.training.areas import Areas
from cloud_agents.training.inputs import Inputs
from cloud_agents.training.metrics import Summary, Tally, perplexity
from cloud_agents.training.modes import AsyncMode, Flow, SyncMode
from cloud_agents.training.publisher import Publisher
from cloud_agents.training.records import Records, is_over
from cloud_agents.training.workshop import Workshop

log = logging.getLogger(__name__)


class Watcher(Protocol):
    def __call__(self, line: Line, *, steps: int, agents: int) -> None:
        """Hears each line of `metrics.jsonl` as it is written."""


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
        self._model = records.model
        self._areas = Areas(client, len(self._model.weights), self._config)
        self._publisher = Publisher(client, self._model, self._areas)
        attendance = AgentMonitor(client, inputs, self._areas, staffing)
        self._queue = Scheduler(
            client, self._config.job_timeout, self._state, attendance, records.note
        )
        self._bulletin = ProgressWriter(client, self._queue, self._state, self._plan.steps)
        self._workshop = Workshop(client, self._queue, inputs, self._state)
        self._advice = LinkAdvice(self._config)
        self._half_applied = False

    def run(self) -> Summary:
        try:
            self._areas.drop_earlier_terms()
            flow, version = self._begin()
            while True:
                if self._evaluation_is_due():
                    self._evaluate(version)
                if self._records.save_is_due():
                    self._save()
                if is_over(self._inputs, self._state):
                    return self._finish()
                self._train_round(flow, version)
                version = self._publish()
        except Exception:
            self._save_in_emergency()
            raise
        finally:
            self._areas.close()
            self._bulletin.close()

    def _train_round(self, flow: Flow, version: Params) -> None:
        steps, tally = self._plan.round_after(self._state.step), Tally()
        self._bulletin.phase, began = "training", self._records.elapsed
        sums = tally.passing(flow.results(steps, version))
        mean, norm = self._model.direction(sums, steps[-1])

        self._half_applied = True
        self._model.apply(mean, norm, steps[-1])
        flow.note_applied()
        self._count(steps, tally)
        self._log_round(list(tally.lines(steps, norm)), began)
        self._half_applied = False

    def _begin(self) -> tuple[Flow, Params]:
        state, previous = self._state, None
        if self._model.previous is not None and state.step:
            previous = self._publisher.in_full(state.previous_step, self._model.previous)
        version = self._publish()
        if self._config.mode == "async":
            return AsyncMode(self._config, self._plan, self._workshop, self._queue, state), version
        overlap = (previous or version) if self._config.overlaps_rounds else None
        return SyncMode(self._plan, self._workshop, overlap), version

    def _publish(self) -> Params:
        """The last version is the masters themselves, which are also what is exported."""
        if is_over(self._inputs, self._state):
            version = self._publisher.in_full(self._state.step, self._model.weights, alone=True)
            self._client.create_job()
        else:
            version = self._publisher.current(self._state.step)
        self._areas.drop_unused(self._queue.areas_in_use())
        return version

    def _count(self, steps: range, tally: Tally) -> None:
        state, results = self._state, tally.results
        state.previous_step, state.step = state.step, steps[-1]
        for result in results:
            state.examples += len(result.share.rows)
            state.tokens += result.outcome.tokens
            state.note_profile(result.outcome.profile)
            if result.outcome.inexact:
                state.end_exactness(result.outcome.inexact)
        memory = {"coordinator": machine.resident()[0], "agent": self._queue.roster.most_memory()}
        agents = [result.agent for result in results]
        self._records.ledger.append({"step": state.step, "agents": agents, "memory": memory})
        self._advice.hear([result.seconds for result in results])

    def _evaluation_is_due(self) -> bool:
        state = self._state
        if not len(self._inputs.corpus.held_out) or state.evaluated_at == state.step:
            return False
        return state.step in (0, self._plan.steps) or state.has_passed(self._config.eval_steps)

    def _evaluate(self, version: Params) -> None:
        self._bulletin.phase, step = "evaluating", self._state.step
        whole = added(list(self._workshop.evaluations(self._plan.evaluation_jobs(step), version)))
        loss = whole.loss / whole.tokens
        line = {"step": step, "eval_loss": loss, "perplexity": perplexity(loss)}
        self._log(line, self._records.elapsed)
        self._state.note_evaluation(loss, self._config.early_stopping_threshold)

    def _log_round(self, lines: list[Line], began: float) -> None:
        """Local steps are heard of together, so their times are spread over the round."""
        each = (self._records.elapsed - began) / len(lines)
        for done, line in enumerate(lines, 1):
            line["learning_rate"] = self._inputs.fingerprint.schedule.rate_at(line["step"])
            self._log(line, began + done * each)

    def _log(self, line: Line, elapsed: float) -> None:
        line["elapsed"] = round(elapsed, 3)
        self._records.metrics.append(line)
        self._bulletin.hear(line)
        self._watcher(line, steps=self._plan.steps, agents=len(self._queue.roster.available()))

    def _save(self) -> None:
        self._bulletin.phase = "saving"
        self._records.save()

    def _finish(self) -> Summary:
        self._bulletin.phase = "finishing"
        summary = self._records.finish()
        self._bulletin.phase = "finished"
        return summary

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
