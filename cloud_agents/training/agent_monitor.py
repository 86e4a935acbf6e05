"""What the user hears about the agents, and what the agents ask of the coordinator."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cloud_agents.checkpoints.term import Term
from cloud_agents.engine.files import model_files
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import JobFailedError
from cloud_agents.jobs import BaseFiles
from cloud_agents.scheduler.roster import Member, Roster
from cloud_agents.training.areas import Areas

LONG_LOAD_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A launch has the mark of this coordinator's own agents, and the command that adds one.

    `serve` sets its own to work, if they are not yet.
    """

    launcher: str | None = None
    command: str = "cloud-agents agent"
    serve: Callable[[], None] = lambda: None


class AgentMonitor:
    """Looks at the roster after each change."""

    def __init__(self, launch: Launch, source: ModelSource, term: Term, areas: Areas) -> None:
        self._launch, self._term, self._areas = launch, term, areas
        self._unsent = {each.base.sha256: each for each in source.with_its_teacher if each.base}
        self._waiting = False
        self._told_of_loading: set[str] = set()
        self._told_of_pause: set[str] = set()
        self._advice: dict[str, str] = {}

    def watch(self, roster: Roster) -> None:
        if roster.liveness.looked_at is None:
            return
        available, loading = roster.available(), roster.in_state("loading")
        for wanted in (each.heartbeat.wants_base for each in loading if each.heartbeat):
            if wanted and (source := self._unsent.pop(wanted, None)):
                offer = partial(self._offer_base, source, BaseFiles.id_for(wanted))
                self._term.clock.spawn("base", self._term.halt.guard(offer))
        if available:
            self._waiting = False
            self._pass_on_advice(available)
        elif loading:
            self._tell_of_long_loads(roster, loading)
        else:
            self._without_agents(roster)

    def _pass_on_advice(self, members: list[Member]) -> None:
        """Show each agent's first advice, unless another has given the same."""
        for member in members:
            if text := member.heartbeat and member.heartbeat.advice:
                if member.id not in self._advice and text not in self._advice.values():
                    log.warning("%s: %s", member.id, text)
                self._advice.setdefault(member.id, text)

    def _tell_of_long_loads(self, roster: Roster, loading: list[Member]) -> None:
        for member in loading:
            is_long = roster.liveness.watched_since(member.known_since) > LONG_LOAD_SECONDS
            if is_long and member.heartbeat and member.id not in self._told_of_loading:
                self._told_of_loading.add(member.id)
                download = member.heartbeat.download
                work = f"download {download.what}" if download else "load the model"
                log.info("Waiting for %s to %s. Any other agent would do too.", member.id, work)

    def _without_agents(self, roster: Roster) -> None:
        if self._launch.launcher and not roster.in_state("idle"):
            self._require_own_agents(roster)
        paused = (each.heartbeat for each in roster.in_state("paused") if each.heartbeat)
        for beat in (each for each in paused if each.id not in self._told_of_pause):
            self._told_of_pause.add(beat.id)
            is_asked = beat.pause and beat.pause.why == "owner"
            how = " `cloud-agents resume` there ends that." if is_asked else ""
            log.info("%s is %s.%s", roster.machine_of(beat.id), beat.pause or "paused", how)
        if not self._waiting:
            self._waiting = True
            wait = "the agents to start. Add more" if self._launch.launcher else "an agent. Add one"
            log.info("Waiting for %s with: %s", wait, self._launch.command)

    def _require_own_agents(self, roster: Roster) -> None:
        """Ray replaces an agent that dies, but not one that is of no use."""
        for member in roster.members.values():
            beat = member.heartbeat
            if beat is None or beat.launcher != self._launch.launcher or member.state == "left":
                continue
            if member.state == "unfit":
                raise JobFailedError(f"no agent can train this model: {beat.reason}")
            if not roster.trusts(member.id):
                raise JobFailedError(f"no agent is left, since {member.id} was set aside")

    def _offer_base(self, source: ModelSource, id: str) -> None:
        """Store the base model's files, for agents that have no other way to get them.

        Then watch that the store keeps them. Agents that cannot load would fail no job to tell us.
        """
        client, _, clock, halt = self._term
        if source.folder is None:
            return
        area, put = self._areas.create(id), client.tensors.put_file
        paths = model_files(source.folder, source.recipe.remote_code)
        files = {path.name: put(area, f"file-{n}", path) for n, path in enumerate(paths)}
        client.add(client.database, [BaseFiles(id=id, files=files)])
        while not halt.reason:
            client.tensors.require_area(area)
            clock.sleep(client.term.lease_seconds)
