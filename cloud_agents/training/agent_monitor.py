"""What the user hears about the agents, and what the agents ask of the coordinator."""

import logging
from dataclasses import dataclass

from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.engine.files import model_files
from cloud_agents.errors import JobFailedError
from cloud_agents.jobs import BASE_ID, BaseFiles
from cloud_agents.scheduler.roster import Roster
from cloud_agents.training.areas import Areas
from cloud_agents.training.inputs import Inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Staffing:
    """The mark of the agents that this coordinator launched, and the command that adds one."""

    launcher: str | None = None
    command: str = "cloud-agents agent"


class AgentMonitor:
    def __init__(
        self, client: CouchDBClient, inputs: Inputs, areas: Areas, staffing: Staffing
    ) -> None:
        self._client, self._inputs, self._areas, self._staffing = client, inputs, areas, staffing
        self._waiting = self._told_of_surplus = self._base_sent = False

    def __call__(self, roster: Roster) -> None:
        if roster.watched is None:
            return
        available, loading = roster.available(), roster.in_state("loading")
        if not self._base_sent and any(m.heartbeat and m.heartbeat.needs_base for m in loading):
            self._base_sent = True
            self._client.clock.spawn("base", self._client.patience.halt.guard(self._send_base))
        jobs = self._inputs.config.jobs_per_step
        if len(available) > jobs and not self._told_of_surplus:
            self._told_of_surplus = True
            log.info(
                "There are more agents than the %d jobs of a step, so some will idle. "
                "To use them all, raise jobs_per_step and lower batch_size to match.",
                jobs,
            )
        if available:
            self._waiting = False
        elif not loading:
            self._without_agents(roster)

    def _without_agents(self, roster: Roster) -> None:
        if self._staffing.launcher and not roster.in_state("idle"):
            self._require_own_agents(roster)
        if not self._waiting:
            self._waiting = True
            wait = (
                "the agents to start. Add more" if self._staffing.launcher else "an agent. Add one"
            )
            log.info("Waiting for %s with: %s", wait, self._staffing.command)

    def _require_own_agents(self, roster: Roster) -> None:
        """Ray replaces an agent that dies, but not one that is of no use."""
        for member in roster.members.values():
            beat = member.heartbeat
            if beat is None or beat.launcher != self._staffing.launcher or member.state == "left":
                continue
            if member.state == "unfit":
                raise JobFailedError(f"no agent can train this model: {beat.reason}")
            if not roster.trusts(member.id):
                raise JobFailedError(f"no agent is left, since {member.id} was set aside")

    def _send_base(self) -> None:
        source = self._inputs.source
        if source.folder is None:
            return
        area, tensors, manifests = self._areas.for_base(), self._client.tensors, {}
        for index, path in enumerate(model_files(source.folder, source.recipe.remote_code)):
            manifests[path.name] = tensors.put_file(area, f"file-{index}", path)
        self._client.add(self._client.database, [BaseFiles(id=BASE_ID, files=manifests)])
