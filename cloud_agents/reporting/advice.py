"""Noticing that a machine idles or a link limits the run, and saying once which setting helps."""

import logging
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from cloud_agents.config import Settings
from cloud_agents.scheduler.roster import Roster
from cloud_agents.system.units import as_arguments
from cloud_agents.training.events import Listener
from cloud_agents.training.plan import Plan
from cloud_agents.training.results import Share
from cloud_agents.transport.codecs import CODECS, for_updates

ROUNDS = 4  # Between two looks.
WORTH_SAYING, WORTH_LOCAL_STEPS = 1.15, 1.5
LEAST_SECONDS = 0.5  # Of idling in a round. Less is lost in the noise of a busy machine.
FACTOR = 4  # By which a setting is raised.

Changes = dict[str, object]

log = logging.getLogger(__name__)


class Machine(NamedTuple):
    """These are an agent's seconds: for a whole round alone, and for what each round moves."""

    name: str
    compute: float
    fetch: float
    send: float
    lag: float

    @property
    def transfers(self) -> float:
        return self.fetch + self.send + self.lag

    def seconds(self, share: float, overlap: bool) -> float:
        """Return how long a round takes it. With overlap, two are under way in different stages."""
        compute = self.compute * share
        whole = compute + self.transfers
        return max(compute, self.fetch, self.send, whole / 2) if overlap else whole


class Remedy(NamedTuple):
    """A remedy changes settings, and so multiplies a round's leaves and its examples."""

    changes: Changes
    leaves: int = 1
    examples: int = 1


class Advice(Listener):
    """Looks at the agents' measured speeds now and then, and speaks once of each cause."""

    def __init__(self, plan: Plan, roster: Roster) -> None:
        self._plan, self._roster, self._rounds = plan, roster, 0
        self._said, self._left_out = set[str](), set[str]()

    def on_round(self, step: int, shares: Sequence[Share], seconds: float) -> None:
        self._rounds += 1
        trained = [share for share in shares if share.job_type == "gradient_computation"]
        if self._rounds % ROUNDS or not trained or self._plan.config.mode == "async":
            return
        cost, leaves = sum(share.cost for share in trained), sum(share.leaves for share in trained)
        on_trial, self._left_out = self._left_out, set(self._roster.left_out)
        machines = [
            Machine(member.id, pace * cost, speed.fetch.value, speed.send.value, speed.lag.value)
            for member in self._roster.available()
            if (pace := (speed := member.speed).pace("gradient_computation"))
            and member.id not in self._left_out
        ]
        left_out = sorted(on_trial & self._left_out)
        at_work = {share.agent for share in trained}
        for cause, text in advice(self._plan, machines, leaves, left_out, at_work):
            if cause not in self._said:
                self._said.add(cause)
                log.warning("%s", text)


def advice(
    plan: Plan,
    machines: list[Machine],
    leaves: int,
    left_out: Sequence[str] = (),
    at_work: Set[str] = frozenset(),
) -> Iterator[tuple[str, str]]:
    """Yield a cause and a text for each machine that idles, the one of most lost speed first."""
    config = plan.config
    ends = _ends(machines, leaves, config.overlaps_rounds)
    spare = {each.name for each in machines} - {by.name for _, by in ends}
    if not machines or spare & at_work:  # The round itself shows that a timing was off.
        return
    seconds, gains = ends[-1][0], dict[str, str]()
    for name in left_out:
        help = _gains(config, machines, leaves, _for_links(config), seconds)
        why = "its transfers slow those of the others by more than it helps"
        yield "contention", f"Agent {name} idles, since {why}. {help}".strip()
    busy = {each: sum(by is each for _, by in ends) * each.compute / leaves for each in machines}
    for machine in sorted(machines, key=lambda each: (busy[each] - seconds) / each.compute):
        leaf, idle = machine.compute / leaves, seconds - busy[machine]
        is_link = machine.transfers > max(leaf, LEAST_SECONDS) and machine.transfers > idle / 2
        if (cause := "link" if is_link else "batch") not in gains:
            remedies = _for_links(config) if is_link else _for_batches(plan, leaves)
            gains[cause] = _gains(config, machines, leaves, remedies, seconds)
        if busy[machine] and not (gains[cause] and idle > LEAST_SECONDS):
            continue
        why = (
            f"its link needs {machine.transfers:.2g} s for the weights and a gradient"
            if is_link
            else f"the batch has only {leaves} part(s), and one takes it {leaf:.2g} s"
        )
        help = gains[cause] or "No setting would gain much from it."
        idles = f"idles for {idle / seconds:.0%} of each {seconds:.2g} s"
        yield cause, f"Agent {machine.name} {idles}, since {why}. {help}"


def _ends(machines: list[Machine], leaves: int, overlap: bool) -> list[tuple[float, Machine]]:
    """Return when each leaf is done, and by whom, if each goes to whoever would end it first."""
    counts = range(1, leaves + 1)
    ends = ((each.seconds(n / leaves, overlap), each) for each in machines for n in counts)
    return sorted(ends)[:leaves]


def _gains(
    config: Settings, machines: list[Machine], leaves: int, remedies: list[Remedy], seconds: float
) -> str:
    found = []
    for changes, more_leaves, more_examples in remedies:
        new = config.model_copy(update=changes)
        up = CODECS[new.compression].bits / CODECS[config.compression].bits
        down = for_updates(new.compression).bits / for_updates(config.compression).bits
        changed = [
            Machine(name, compute * more_examples, fetch * down, send * up, lag)
            for name, compute, fetch, send, lag in machines
        ]
        count = new.jobs if new.has_fixed_jobs else leaves * more_leaves
        gain = more_examples * seconds / _ends(changed, count, new.overlaps_rounds)[-1][0]
        if gain >= (WORTH_SAYING if new.mode == config.mode else WORTH_LOCAL_STEPS):
            found.append(f"about {gain:.2g} times as fast with {as_arguments(changes)}")
    return f"In a new output_dir the run would be {', or '.join(found)}." if found else ""


def _for_links(config: Settings) -> list[Remedy]:
    if config.mode == "local":
        longer = Remedy({"local_steps": FACTOR * config.local_steps}, examples=FACTOR)
        return [Remedy({"compression": "int4"}), longer]
    lighter: Changes = {"compression": "int8"} if config.compression in ("none", "fp16") else {}
    hidden: Changes = {} if config.overlap else {"overlap": True}
    local: Changes = {"mode": "local", "compression": "int4"}
    local |= {"overlap": False} if config.overlap else {}
    remedies = [Remedy(lighter), Remedy(hidden | lighter), Remedy(local, 1, config.local_steps)]
    return remedies[not hidden : -1 if config.rewards else None]


def _for_batches(plan: Plan, leaves: int) -> list[Remedy]:
    """Return a finer cut of the same batch, if there is one, and a larger batch."""
    config, batch, size = plan.config, plan.config.global_batch, plan.config.batch_size
    if plan.leaves.are_jobs:
        larger = config.batch_changes(FACTOR * batch, jobs_per_step=FACTOR * leaves)
        return [Remedy(larger, FACTOR, FACTOR)]
    remedies = [Remedy(config.batch_changes(FACTOR * batch), FACTOR, FACTOR)]
    if size and size > 1 and not config.rewards:
        smaller = max(1, size // FACTOR)
        remedies.insert(0, Remedy(config.batch_changes(batch, batch_size=smaller), size // smaller))
    return remedies
