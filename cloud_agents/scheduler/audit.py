"""Second opinions on gradients that look right but may not be."""

import logging
import statistics
from collections import deque
from collections.abc import Callable

import torch

from cloud_agents.checkpoints.state import RunState
from cloud_agents.clock import Clock
from cloud_agents.config import Settings
from cloud_agents.errors import JobFailedError
from cloud_agents.jobs import Outcome, Profile
from cloud_agents.scheduler.roster import Roster
from cloud_agents.scheduler.work import Work
from cloud_agents.tensor_ops import TensorOps
from cloud_agents.training.reducer import Gradient
from cloud_agents.transport.codecs import CODECS

# How far, as a share of the norm, honest agents of different profiles may be apart.
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.15
OUTLIER_FACTOR = 3.0
NORMS_KEPT, NORMS_NEEDED = 32, 4
MAX_OPINIONS = 5

log = logging.getLogger(__name__)


def agree(one: Gradient, other: Gradient, config: Settings) -> bool:
    a, b = one.outcome, other.outcome
    if a.profile == b.profile and not (a.inexact or b.inexact):
        return a.loss == b.loss and torch.equal(one.sums.values, other.sums.values)
    smaller, larger = sorted(TensorOps.norm(each.sums.named) for each in (one, other))
    if _dropped_other_units(a, b) or config.mode == "local":
        # Rounding grows over local steps, so there too only the sizes can be compared.
        return larger <= OUTLIER_FACTOR * smaller
    tolerance = max(_tolerance(a.profile), _tolerance(b.profile))
    if abs(a.loss - b.loss) > tolerance * max(abs(a.loss), abs(b.loss), 1.0):
        return False
    distance = float(torch.dist(one.sums.values, other.sums.values))
    return distance <= (tolerance + 2 * CODECS[config.compression].error) * larger


def _dropped_other_units(a: Outcome, b: Outcome) -> bool:
    same_draws = _generator(a.profile) == _generator(b.profile) and not (a.inexact or b.inexact)
    return a.used_dropout and b.used_dropout and not same_draws


def _generator(profile: Profile) -> tuple[str, int, str | None]:
    """All CPUs draw the same numbers from a seed."""
    hardware = "cpu" if profile.hardware.startswith("cpu") else profile.hardware
    return hardware, profile.devices, profile.parallel


def _tolerance(profile: Profile) -> float:
    all_in_fp32 = profile.precision == "fp32" and "fp16" not in (profile.parallel or "")
    return FP32_TOLERANCE if all_in_fp32 else HALF_TOLERANCE


class Auditor:
    def __init__(self, config: Settings, clock: Clock, roster: Roster, state: RunState) -> None:
        self._config, self._clock, self._roster, self._state = config, clock, roster, state
        self._fraction = config.audit_fraction
        self._norms: deque[float] = deque(maxlen=NORMS_KEPT)
        self._unaudited: set[str] = set()

    def review(self, work: Work, first: Gradient, another: Callable[[], Gradient]) -> Gradient:
        """The gradient to count. `another` has the work done by one who is not barred from it."""
        if not self._fraction:
            return first
        norm = TensorOps.norm(first.sums.named) / first.outcome.tokens
        if self._clock.chance() >= self._fraction and not self._outlying(norm):
            self._unaudited.add(first.agent)
            self._norms.append(norm)
            return first
        opinions = [first]
        while len(opinions) < MAX_OPINIONS:
            work.barred.add(opinions[-1].agent)
            latest = another()
            if backed := [opinion for opinion in opinions if agree(opinion, latest, self._config)]:
                self._judge(work, opinions, backed)
                self._norms.append(TensorOps.norm(backed[0].sums.named) / first.outcome.tokens)
                return backed[0]
            opinions.append(latest)
        raise JobFailedError(f"no two of {MAX_OPINIONS} computations of {work.key} agree")

    def _outlying(self, norm: float) -> bool:
        if len(self._norms) < NORMS_NEEDED:
            return True
        usual = statistics.median(self._norms)
        return not usual / OUTLIER_FACTOR <= norm <= usual * OUTLIER_FACTOR

    def _judge(self, work: Work, opinions: list[Gradient], backed: list[Gradient]) -> None:
        if len(backed) > 1:
            self._state.end_exactness("agents of one numeric profile differed in their last bits")
        for agent in {o.agent for o in opinions} - {o.agent for o in backed}:
            self._roster.set_aside(agent, f"two other computations of {work.key} contradict it")
            if agent in self._unaudited:
                self._state.end_exactness(f"results of {agent} counted before an audit failed it")
