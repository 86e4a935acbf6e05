"""Second opinions on results that look right but may not be."""

import logging
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

from cloud_agents.errors import JobFailedError
from cloud_agents.jobs import Outcome, Profile
from cloud_agents.system.clock import Clock
from cloud_agents.training.checks import CheckedResult

# How far, as a share of the norm, honest agents of different profiles may be apart.
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.15
OUTLIER_FACTOR = 3.0
NORMS_KEPT, NORMS_NEEDED = 32, 4
MAX_OPINIONS = 5

Another = Callable[[str], CheckedResult | None]

log = logging.getLogger(__name__)


def agree(one: CheckedResult, other: CheckedResult) -> bool:
    a, b = one.outcome, other.outcome
    theirs: Any = other.values  # Both are gradients, or both are rows.
    if a.profile == b.profile and not (a.inexact or b.inexact):
        return a.loss == b.loss and one.values.equals(theirs)
    smaller, larger = sorted(each.values.norm() for each in (one, other))
    if _dropped_other_units(a, b) or a.step_losses:
        # Rounding grows over local steps, so there too only the sizes can be compared.
        return larger <= OUTLIER_FACTOR * smaller
    tolerance = max(_tolerance(a.profile), _tolerance(b.profile))
    if abs(a.loss - b.loss) > tolerance * max(abs(a.loss), abs(b.loss), 1.0):
        return False
    allowed = (tolerance + 2 * one.values.coding_error) * larger
    return one.values.distance(theirs) <= allowed


def _dropped_other_units(a: Outcome, b: Outcome) -> bool:
    same_draws = _generator(a.profile) == _generator(b.profile) and not (a.inexact or b.inexact)
    return a.used_dropout and b.used_dropout and not same_draws


def _generator(profile: Profile) -> tuple[str, int, str | None]:
    """Return what decides dropout's draws. All CPUs draw the same numbers from a seed."""
    hardware = "cpu" if profile.hardware.startswith("cpu") else profile.hardware
    return hardware, profile.devices, profile.parallel


def _tolerance(profile: Profile) -> float:
    all_in_fp32 = profile.precision == "fp32" and "fp16" not in (profile.parallel or "")
    return FP32_TOLERANCE if all_in_fp32 else HALF_TOLERANCE


def _norm(opinion: CheckedResult) -> float:
    return opinion.values.norm() / max(1, opinion.outcome.tokens)


def _is_outlying(norm: float, earlier: deque[float]) -> bool:
    if len(earlier) < NORMS_NEEDED:
        return True
    usual = statistics.median(earlier)
    return not usual / OUTLIER_FACTOR <= norm <= usual * OUTLIER_FACTOR


class Auditor:
    """Has a `fraction` of the results computed again, and every one whose size is unusual."""

    def __init__(
        self,
        fraction: float,
        clock: Clock,
        set_aside: Callable[[str, str], None],
        end_exactness: Callable[[str], None],
    ) -> None:
        self._fraction, self._clock = fraction, clock
        self._set_aside, self._end_exactness = set_aside, end_exactness
        self._norms: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=NORMS_KEPT))
        self._unaudited: set[str] = set()
        self._has_skipped = False

    def review(
        self, key: str, sort: Hashable, first: CheckedResult, another: Another
    ) -> CheckedResult:
        """Return the result to count. Its size is compared with those of its own `sort`.

        `another` has the work done by anyone but the agent named, or finds nobody for an audit.
        """
        if not self._fraction:
            return first
        norms, counted = self._norms[sort], None
        if self._clock.chance() < self._fraction or _is_outlying(_norm(first), norms):
            counted = self._confirmed(key, first, another)
        if counted is None:
            self._unaudited.add(first.agent)
        norms.append(_norm(counted or first))
        return counted or first

    def _confirmed(self, key: str, first: CheckedResult, another: Another) -> CheckedResult | None:
        opinions = [first]
        while len(opinions) < MAX_OPINIONS:
            if (latest := another(opinions[-1].agent)) is None:
                if not self._has_skipped:
                    only = first.agent
                    log.warning("Audits are skipped while %s is the only agent. Add another.", only)
                self._has_skipped = True
                return None
            if backed := [opinion for opinion in opinions if agree(opinion, latest)]:
                self._judge(key, opinions, backed)
                return backed[0]
            opinions.append(latest)
        raise JobFailedError(f"no two of {MAX_OPINIONS} computations of {key} agree")

    def _judge(self, key: str, opinions: list[CheckedResult], backed: list[CheckedResult]) -> None:
        if len(backed) > 1:
            self._end_exactness("agents of one numeric profile differed in their last bits")
        for agent in sorted({o.agent for o in opinions} - {o.agent for o in backed}):
            self._set_aside(agent, f"two other computations of {key} contradict it")
            if agent in self._unaudited:
                self._end_exactness(f"results of {agent} counted before an audit failed it")
